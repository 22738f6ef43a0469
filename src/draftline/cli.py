"""The command line. Each command imports what it needs when it runs, so that help and errors are quick."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from draftline import __version__
from draftline.config import load_config
from draftline.errors import DraftlineError, RunFailed
from draftline.run.children import interrupt_on_sigterm

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file, such as those in configs/.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="YAML values, such as train.lr=1e-3.")
]
TargetOption = Annotated[str, typer.Option("--target", metavar="MODEL", help="A Hub name or a folder.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Trains DFlash drafters for speculative decoding, ready for vllm serve."""


@app.command()
def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run the server and the trainer as local processes, to the end."""
    from draftline.train.launch import launch

    with _stoppable("The same command resumes from the last checkpoint."):
        launch(load_config(config, overrides or ()), with_server=True)


@app.command()
def serve(config: ConfigFile, overrides: Overrides = None) -> None:
    """Serve the target's hidden states, until stopped."""
    from draftline.serve import serve

    with suppress(KeyboardInterrupt):
        serve(load_config(config, overrides or ()))


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train against a server that `draftline serve` runs on the same config."""
    from draftline.train.launch import launch

    with _stoppable("The same command resumes from the last checkpoint."):
        launch(load_config(config, overrides or ()), with_server=False)


@app.command()
def prepare(config: ConfigFile, overrides: Overrides = None) -> None:
    """Turn the data into tokens and loss masks, and cache them for a later run."""
    from draftline.train.launch import prepare_only

    with _stoppable("Nothing was cached."):
        prepare_only(load_config(config, overrides or ()))


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(help="A data file.")],
    target: TargetOption,
    limit: Annotated[int | None, typer.Option(min=1, help="Rows to show. Default: 5, or all with --json.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="As data.max_tokens.")] = 4096,
    as_json: JsonOption = False,
) -> None:
    """Show a data file as the trainer sees it, with the supervised tokens marked."""
    from draftline.data.inspect import inspect
    from draftline.run.job import data_path

    inspect(data_path(str(file)), target, max_tokens, limit or (None if as_json else 5), as_json)


@app.command()
def evaluate(
    drafter: Annotated[str, typer.Argument(help="A drafter's folder.")],
    target: TargetOption,
    prompts: Annotated[Path, typer.Option(metavar="FILE", help="A data file. Its last responses are not used.")],
    max_new_tokens: Annotated[int, typer.Option(min=2, help="The longest response.")] = 128,
    max_samples: Annotated[int | None, typer.Option(min=1, help="Use a seeded sample of the prompts.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a drafter's acceptance length under greedy decoding."""
    from draftline.evaluate.command import evaluate
    from draftline.run.job import data_path

    with redirect_stdout(sys.stderr):
        result = evaluate(drafter, target, data_path(str(prompts)), max_new_tokens, max_samples)
    summary = (
        f"Acceptance length {result.acceptance_length:.3f}: {result.tokens:,} tokens in "
        f"{result.rounds:,} verification rounds, over {result.prompts:,} prompts."
    )
    print(json.dumps(asdict(result)) if as_json else summary)


@contextmanager
def _stoppable(advice: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise RunFailed(f"Stopped before the end. {advice}") from None


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    interrupt_on_sigterm()
    try:
        app(prog_name="draftline")
    except DraftlineError as error:
        print(f"draftline: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
