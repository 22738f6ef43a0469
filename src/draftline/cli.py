"""Defines the command line. Each command imports what it needs when it runs, so that help and errors are quick."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from draftline import __version__
from draftline.errors import BadInput, Stopped
from draftline.runs.folder import RunFolder
from draftline.runs.status import State
from draftline.system import node
from draftline.system.command import run_command
from draftline.system.printable import printable
from draftline.system.stopping import until_stopped

if TYPE_CHECKING:
    from draftline.config import Config

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file, or a name from `draftline configs`.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="YAML values, such as train.lr=1e-3.")
]
TargetOption = Annotated[str, typer.Option("--target", metavar="MODEL", help="A Hub name or a folder.")]
RunDir = Annotated[Path | None, typer.Argument(help="A run's folder. Default: the live or the last one in runs/.")]
Detach = Annotated[bool, typer.Option("--detach", help="Return once the run has started.")]
Paired = Annotated[bool, typer.Option("--paired", help="Run as part of the stack, and end with the other service.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
DtypeOption = Annotated[Literal["bfloat16", "float32"] | None, typer.Option(help="Default: bfloat16 on a GPU.")]
ServerOption = Annotated[str | None, typer.Option("--url", help="Show a vLLM server that has the plugin, not a run.")]
TrustOption = Annotated[bool, typer.Option("--trust-remote-code", help="Run the target's own Python code.")]

_RESUMES = "The same command resumes the run."
_CONTINUES = "The same command goes on from there."


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    _local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # DeepSpeed's launcher adds this.
) -> None:
    """Trains DFlash drafters for speculative decoding, ready for vllm serve."""


@app.command()
def run(config: ConfigFile, overrides: Overrides = None, detached: Detach = False) -> None:
    """Run the server and the trainer as local processes, until training ends."""
    _run(_load(config, overrides), detached)


@app.command("continue")
def continue_run(
    run_dir: Annotated[Path, typer.Argument(help="The run to go on from. It is not changed.")],
    new_dir: Annotated[Path, typer.Argument(help="The new run's folder.")],
    overrides: Overrides = None,
    steps: Annotated[int | None, typer.Option(min=1, help="How many steps. Default: as the data gives.")] = None,
    detached: Detach = False,
) -> None:
    """Train a run's best drafter further in a new run, with more steps or on new data."""
    from draftline.launch.continuation import continued_config

    _run(continued_config(run_dir, new_dir, steps, overrides or ()), detached)


def _run(config: "Config", detached: bool) -> None:
    from draftline.data.inputs import Reader
    from draftline.launch.admission import admit, keep_kernels
    from draftline.launch.doctor.run import doctor
    from draftline.launch.pipeline import launch
    from draftline.launch.supervisor import detach, supervise

    with _stoppable(_RESUMES):
        keep_kernels(config)
        job, placement = admit(config, "own", reader := Reader(config))
        doctor(job, placement, verbose=job.run.device == "cuda", starts_next=True)
        if detached:
            detach(job.folder)
        supervise(job.folder)
        launch(reader.read(job), placement, "own")


@app.command()
def stop(run_dir: RunDir = None) -> None:
    """Stop a run with a checkpoint, and wait until it has ended."""
    from draftline.launch.stop import stop

    stop(RunFolder.find(run_dir))


@app.command()
def status(
    run_dir: RunDir = None,
    as_json: JsonOption = False,
    wait: Annotated[
        State | None, typer.Option(case_sensitive=False, metavar="STATE", help="Wait for this state.")
    ] = None,
    timeout: Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="The limit for --wait.")] = None,
    url: ServerOption = None,
) -> None:
    """Show a run's progress or why it failed, or a served model's live acceptance."""
    # Looking for pydantic's plugins is slow, because it reads the metadata of every installed package.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
    if url is not None:
        from draftline.monitor.served import show_server

        _check_only_a_server(run_dir or wait)
        show_server(url, as_json)
        return
    from draftline.monitor.status import show_status, wait_for

    show_status(wait_for(run_dir, wait, timeout) if wait else RunFolder.find(run_dir), as_json)


@app.command()
def monitor(
    run_dir: RunDir = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8600,
    host: Annotated[str, typer.Option(help="The page has no login, and shows the logs.")] = "127.0.0.1",
    others: Annotated[list[Path] | None, typer.Argument(help="More runs, whose curves are drawn too.")] = None,
    url: ServerOption = None,
) -> None:
    """Serve a live page about a run or a served model, and its metrics for Prometheus."""
    from draftline.monitor.web import monitor, serve_page

    with until_stopped():
        if url is None:
            monitor(RunFolder.find(run_dir), host, port, list(map(RunFolder.find, others or ())))
        else:
            from draftline.monitor.served import ServedModel

            _check_only_a_server(run_dir)
            serve_page(ServedModel(url), host, port)


def _check_only_a_server(of_a_run: object) -> None:
    if of_a_run:
        raise BadInput("--url shows a server, so it takes no run's folder and no --wait.")


@app.command()
def configs(name: Annotated[str | None, typer.Argument(help="Print this config, to copy and edit.")] = None) -> None:
    """List the shipped configs. Any command takes one by its name."""
    from draftline.config.load import shipped_configs

    shipped = {name: path.read_text() for name, path in shipped_configs().items()}
    if name and name not in shipped:
        raise BadInput(f"No shipped config is called {name}. There are {', '.join(shipped)}.")
    print(
        shipped[name] if name else "\n".join(f"{name:18} {text.splitlines()[0][2:]}" for name, text in shipped.items())
    )


@app.command()
def logs(
    run_dir: RunDir = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Follow the run, and exit with its status.")] = False,
) -> None:
    """Print a run's log since its last start."""
    from draftline.monitor.status import show_logs

    show_logs(RunFolder.find(run_dir), follow)


@app.command()
def doctor(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check that this machine can run the job, without loading a model."""
    from draftline.jobs.preflight import check_logits
    from draftline.launch.admission import admit
    from draftline.launch.doctor.run import doctor

    job, placement = admit(_load(config, overrides), "own")
    doctor(job, placement, verbose=True)
    check_logits(job)


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    run_dir: Annotated[
        Path | None, typer.Option("--from", help="A run to plan from. Default: the job's own, or the target's latest.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="Plan for this card, such as H100, with no GPU and no run.")] = None,
    gpus: Annotated[int | None, typer.Option(help="How many such cards the node has.")] = None,
    price: Annotated[float | None, typer.Option(help="The price of one GPU for one hour.")] = None,
    bandwidth: Annotated[float | None, typer.Option(help="GB/s between the GPUs, as the doctor reports.")] = None,
    row_tokens: Annotated[int | None, typer.Option(help="A row's mean length, with its response.")] = None,
    acceptance: Annotated[
        float | None, typer.Option(help="The acceptance length to assume for the drafter's whole block.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate the job's hours and the served speed that it would give, from a test run or for a named GPU."""
    from draftline.planning.plan import plan

    with redirect_stdout(sys.stderr):
        advice = plan(
            _load(config, overrides),
            run_dir,
            gpu=gpu,
            gpus=gpus,
            price=price,
            bandwidth=bandwidth,
            row_tokens=row_tokens,
            acceptance=acceptance,
        )
    print(json.dumps(advice.as_json()) if as_json else advice)


@app.command()
def serve(config: ConfigFile, overrides: Overrides = None, paired: Paired = False) -> None:
    """Serve the target's hidden states, until stopped."""
    from draftline.extraction.paired import serve_paired
    from draftline.extraction.serve import serve
    from draftline.jobs.defaults import volume_dir
    from draftline.launch.stop import clean_up_killed_run

    with until_stopped():
        if not paired:
            serve(_load(config, overrides))
        elif folder := serve_paired(volume_dir(_load(config, overrides))):
            clean_up_killed_run(folder)


@app.command()
def train(config: ConfigFile, overrides: Overrides = None, paired: Paired = False) -> None:
    """Train against servers that `draftline serve` runs. For several nodes, start it with torchrun or deepspeed."""
    from draftline.launch.supervisor import supervise
    from draftline.launch.trainer import train

    loaded = _load(config, overrides)
    with _stoppable(_RESUMES):
        supervise(RunFolder(loaded.run_dir))
        train(loaded, paired)


@app.command()
def prepare(config: ConfigFile, overrides: Overrides = None, as_json: JsonOption = False) -> None:
    """Turn the data into tokens and loss masks, and cache them for a later run."""
    from draftline.launch.pipeline import prepare_only

    with (
        _stoppable("Any responses that were regenerated are kept."),
        redirect_stdout(sys.stderr if as_json else sys.stdout),
    ):
        job, data = prepare_only(_load(config, overrides))
    if as_json:
        more = {name: str(folder) for name, folder in data.corpus.more.items()}
        folders = {"folder": str(data.corpus.folder), "more": more}
        print(json.dumps(folders | {"fingerprint": data.fingerprint, "settings": job.data.model_dump(mode="json")}))


@app.command()
def regenerate(
    config: ConfigFile,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: regenerated.jsonl in run.dir.")] = None,
    url: Annotated[str | None, typer.Option(help="An OpenAI-compatible API, such as http://host:8000/v1.")] = None,
    model: Annotated[str | None, typer.Option(help="The target's name at --url. Default: target.model.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: data.temperature.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=4096, help="Conversations at once, for each server.")
    ] = None,
) -> None:
    """Rewrite the data with the target's own responses, on every GPU or through an API."""
    from draftline.launch.regenerate import Options, regenerate

    with _stoppable(_CONTINUES):
        regenerate(_load(config, overrides), Options(out, url, model, temperature, concurrency))


@app.command()
def extract(config: ConfigFile, overrides: Overrides = None) -> None:
    """Write every document's hidden states to handoff.offline, for training without a server."""
    from draftline.jobs import preflight

    loaded = _load(config, overrides)
    preflight.require("train", "torch", "datasets")
    from draftline.launch.extract import extract

    with _stoppable(_CONTINUES):
        extract(loaded)


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(help="A data file, folder or glob.")],
    target: TargetOption,
    limit: Annotated[int | None, typer.Option(min=1, help="Rows to show. Default: 5, or all with --json.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Like data.max_tokens.")] = 4096,
    thinking: Annotated[bool | None, typer.Option(help="Like data.thinking. Default: the template's.")] = None,
    column: Annotated[list[str] | None, typer.Option(metavar="OURS=THEIRS", help="Such as prompt=ask.")] = None,
    as_json: JsonOption = False,
    trust_remote_code: TrustOption = False,
) -> None:
    """Show a data file as the trainer sees it, with the supervised tokens marked."""
    from draftline.data.inspect import inspect

    columns = dict(pair.partition("=")[::2] for pair in column or ())
    limit = limit or (None if as_json else 5)
    inspect(node.data_path(str(file)), target, max_tokens, limit, as_json, thinking, columns, trust_remote_code)


@app.command()
def evaluate(
    drafters: Annotated[list[str], typer.Argument(metavar="DRAFTER...", help="Folders or Hub names, side by side.")],
    target: TargetOption,
    prompts: Annotated[list[str], typer.Option(metavar="FILE", help="A data file; repeat it for several sources.")],
    max_new_tokens: Annotated[int, typer.Option(min=2, help="The longest response.")] = 128,
    max_samples: Annotated[int | None, typer.Option(min=1, help="Use a seeded sample of the prompts.")] = None,
    as_json: JsonOption = False,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. Default: as in training.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Default: as in training.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Default: as in training.")] = None,
    tree_nodes: Annotated[int | None, typer.Option(min=1, max=4096, help="Also score DDTree with this budget.")] = None,
    decode: Annotated[bool, typer.Option("--decode", help="Decode with the trees, and compare the text.")] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = 0,
    dtype: DtypeOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Measure acceptance lengths on the target's own responses to some prompts."""
    from draftline.evaluation import table
    from draftline.evaluation.evaluate import evaluate
    from draftline.evaluation.results import Options

    options = Options(
        max_new_tokens, max_samples, temperature, tree_nodes, decode, seed, dtype, trust_remote_code, top_p, top_k
    )
    with redirect_stdout(sys.stderr):
        evaluations = evaluate(drafters, target, prompts, options)
    print(json.dumps(table.as_json(evaluations)) if as_json else table.as_text(evaluations))


@app.command()
def export(
    run_dir: Annotated[Path, typer.Argument(help="A run's folder, or one of its checkpoints.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    form: Annotated[
        Literal["speculators", "z-lab"] | None,
        typer.Option("--format", help="Default: the first that can express the drafter."),
    ] = None,
    checkpoint: Annotated[str, typer.Option(metavar="best|last|STEP")] = "best",
    dtype: DtypeOption = None,
    target: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The target, if it has moved since the run.")
    ] = None,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Upload it to the Hub, as owner/name.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let everybody see the upload. Default: private.")] = False,
    licence: Annotated[
        str | None, typer.Option("--license", metavar="ID", help="Such as apache-2.0. Default: the target's.")
    ] = None,
    base_model: Annotated[
        str | None, typer.Option(metavar="REPO", help="The Hub's name for a target that is in a folder.")
    ] = None,
) -> None:
    """Write a checkpoint as a drafter for vLLM, SGLang or transformers, with a model card."""
    from draftline.publishing.export import export

    publishing: dict[str, Any] = {"push": push, "public": public, "licence": licence, "base_model": base_model}
    print(printable(export(run_dir, out, form, checkpoint, dtype, target, **publishing)))


@app.command()
def compare(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR RUN_DIR...", help="The runs' folders.")],
    as_json: JsonOption = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: a PNG beside the first run, or none with --json.")
    ] = None,
) -> None:
    """Show runs side by side: the settings that differ, the scores, the time and the curves."""
    from draftline.monitor.compare import compare

    comparison = compare(run_dirs)
    print(json.dumps(comparison.as_json()) if as_json else comparison, flush=True)
    if plot or not as_json:
        with redirect_stdout(sys.stderr) if as_json else nullcontext():
            try:
                print(printable(f"\nThe curves are in {comparison.plot(plot)}"))
            except BadInput as error:
                if plot:
                    raise
                print(printable(f"\nThe curves were not drawn. {error}"))


@app.command()
def bench(
    config: ConfigFile,
    overrides: Overrides = None,
    url: Annotated[str | None, typer.Option(help="Time this running server instead, such as http://host:8000.")] = None,
) -> None:
    """Replay conversations to vLLM, and time it with no speculation, the target's MTP head, and each drafter."""
    from draftline.serving.bench import bench, bench_server

    with _stoppable("The finished measurements are in the run's bench/."):
        if url is None:
            bench(_load(config, overrides))
        else:
            bench_server(_load(config, overrides), url)


@app.command()
def serve_drafter(
    config: ConfigFile,
    overrides: Overrides = None,
    record: Annotated[
        Path | None, typer.Option(metavar="FOLDER", envvar="DRAFTLINE_RECORD", help="Record the traffic, to train on.")
    ] = None,
) -> None:
    """Serve the target with the trained drafter in vLLM, until stopped."""
    from draftline.serving.serve_drafter import serve_drafter

    with until_stopped():
        serve_drafter(_load(config, overrides), record and node.place(record).resolve())


@app.command()
def swap(
    drafter: Annotated[str, typer.Argument(help="A drafter, a run's folder, or a name in the server's own folder.")],
    url: Annotated[str, typer.Option(help="A vLLM server that has draftline's plugin.")],
) -> None:
    """Replace the drafter of a running server, without losing a request."""
    from draftline.serving.swap import server_status, swap

    before = server_status(url).drafter
    if served := swap(drafter, url).drafter:
        is_same = before and before.swapped_at == served.swapped_at
        pause = " It had it already." if is_same else f" The swap paused it for {served.pause_seconds:.2f} s."
        print(printable(f"The server has {served.source}, under the name {served.name}.{pause}"))


@app.command()
def tune(
    config: ConfigFile,
    url: Annotated[str, typer.Option(help="A vLLM server that has draftline's plugin.")],
    traffic: Annotated[Path, typer.Option(metavar="FOLDER", help="Where that server records its traffic.")],
    overrides: Overrides = None,
    every: Annotated[str | None, typer.Option(metavar="DURATION", help="Repeat it, such as every 6h.")] = None,
) -> None:
    """Train the served drafter on its new traffic, swap it in if it is better, and roll back if it does worse."""
    from draftline.launch.tuning.command import tune

    with until_stopped() if every else _stoppable(_CONTINUES):
        tune(_load(config, overrides), url, traffic, every)


def _load(path: Path, overrides: list[str] | None) -> "Config":
    from draftline.config.load import load_for_node

    return load_for_node(path, overrides or ())


@contextmanager
def _stoppable(advice: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Stopped(f"Stopped before the end. {advice}") from None


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    run_command(lambda: app(prog_name="draftline"))
