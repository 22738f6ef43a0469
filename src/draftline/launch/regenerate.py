"""Runs a run's regeneration stage, and `draftline regenerate`, which writes the same rows to a separate file."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from draftline import migrations
from draftline.config import Config
from draftline.config.load import as_argument
from draftline.config.schema import plain_url
from draftline.data.conversation import BadRow, Row
from draftline.data.inputs import Reader
from draftline.data.length import check_room, with_length
from draftline.data.render import Renderer
from draftline.data.sources import Record
from draftline.errors import BadInput
from draftline.extraction.vllm_engine import DEFAULT_TEXT_SEQUENCES
from draftline.hidden_states.client import Client, StateClient, UnfinishedReply
from draftline.hidden_states.pool import Pool
from draftline.hidden_states.sources import StateSource
from draftline.jobs.writer import generation_settings, settings_digest
from draftline.launch.context import TEXT_ONLY, StageContext, on_every_gpu, temporary_context
from draftline.regeneration.counting import TokenCounter
from draftline.regeneration.generators import UNFINISHED, ChatGenerator, TokenGenerator, TurnGenerator
from draftline.regeneration.output import Output
from draftline.regeneration.own_rows import OwnRows
from draftline.regeneration.settings_file import has_settings
from draftline.regeneration.store import RowStore
from draftline.regeneration.work import Regeneration, check_bad_share
from draftline.runs.folder import RunFolder
from draftline.runs.status import StageProgress, State
from draftline.system import node, open_files
from draftline.system.storage import make_folder
from draftline.target.serving import Sampling, model_sampling

_API_CONCURRENCY = 128


@dataclass(frozen=True)
class Options:
    out: Path | None = None
    url: str | None = None  # the URL of an OpenAI-compatible API, ending in /v1
    model: str | None = None  # the target's name at that API
    temperature: float | None = None  # It replaces data.temperature.
    concurrency: int | None = None  # for each server. By default, it is enough to keep the server full.


class Regenerator:
    """Asks servers to write the responses. The servers are started only if a row is missing."""

    def __init__(self, context: StageContext, servers: list[StateSource], run_folder: RunFolder | None = None) -> None:
        """If `draftline regenerate` has written rows into `run_folder`, they are used."""
        self._context, self._servers, self._run_folder = context, servers, run_folder

    def rows_for_training(self, rows: Iterable[Row], is_last: bool = False) -> Iterator[Row]:
        """Yields each row with the target's tokens. They are cached, so no other run asks for them again."""
        job, settings = self._context.job, generation_settings(self._context.job)
        with ExitStack() as stack:
            store, spares = self._open_cache(stack, settings), self._open_spares(stack, settings)
            rows, keep_duplicates = OwnRows(job).mark(rows), not job.data.deduplicate
            work = Regeneration(rows, store, keep_duplicates, spares, self._context.tick, is_shared=True)
            stack.callback(work.close)
            self.complete(work)
            if is_last:
                self.hand_over()
            yield from work.regenerated_rows()

    def complete(
        self, work: Regeneration, generator: TurnGenerator | None = None, concurrency: int | None = None
    ) -> None:
        context, total = self._context, len(work.outcomes)
        if done := work.done:
            context.display.say(f"{done:,} of {total:,} rows are done already.")
        if bad := work.bad_rows:
            check_bad_share(len(bad), total, context.job.data.max_bad_share, bad[0])
        if not work.missing:
            return

        def report(progress: StageProgress) -> None:
            context.report("regenerating", state=State.REGENERATING, stage_progress=progress)

        context.job.folder.status.update(
            stage_progress=StageProgress(done=total - len(work.missing), total=total, unit="rows")
        )
        at_once = self._within_open_files(min(concurrency or self._capacity(), len(work.missing)))
        # An API's counter would include the tokens of all its other users.
        urls = [] if generator else [client.url for client in self._clients if isinstance(client, Client)]
        with nullcontext(generator) if generator else self._start() as writer, TokenCounter(urls) as counter:
            work.run(writer, counter, at_once, context.job.data.max_bad_share, report)
        context.job.folder.status.update(state=State.LOADING, activity="preparing the data")
        if work.tokens_per_second:
            context.job.folder.status.update(generation_rate=work.tokens_per_second)
            context.display.say(f"Regenerated at {work.tokens_per_second:,.0f} tokens/s.")

    def hand_over(self) -> None:
        """In a run, this stops the text-only servers and starts the server of hidden states, which takes their GPUs."""
        self._context.stop_text_servers()
        if self._context.job.folder == self._run_folder:
            self._context.source.start()

    @contextmanager
    def _start(self) -> Iterator[TokenGenerator]:
        context, job = self._context, self._context.job
        data, sampling = job.data, job.serving.sampling
        context.start_text_servers(self._servers)
        renderer = Renderer.of(job.target, job.serving)
        for server in self._servers:
            context.await_server(server)

        def request(prompt: list[int], limit: int, client: StateClient) -> list[int]:
            tokens, states_path = client.generate(prompt, limit, sampling)
            if states_path:  # A server that is not text-only writes them for every request.
                pool.volume.discard(states_path)
            if not tokens:  # Only offline states give this answer.
                raise BadRow(f"{client.url} was extracted from other data, and has no response to it")
            return tokens

        def generate(prompt: list[int], limit: int) -> list[int]:
            try:
                return pool.send(partial(request, prompt, limit), len(prompt) + limit, first_goes_alone=False)
            except UnfinishedReply as error:  # The server passes its probe, and has failed this prompt every time.
                raise BadRow(UNFINISHED, f": {error}") from None

        with closing(Pool(job, self._clients, probe=partial(request, [0], 2))) as pool:
            yield TokenGenerator(renderer, generate, data.max_tokens, data.max_new_tokens)

    @property
    def _clients(self) -> list[StateClient]:
        return [client for server in self._servers for client in server.clients]

    def _within_open_files(self, requests: int) -> int:
        if requests > (most := open_files.most_sockets()):
            self._context.display.say(
                f"WARNING: The limit of open files allows {most:,} requests at once, and the servers could take "
                f"{requests:,}. For full speed, raise the hard limit that `ulimit -Hn` shows."
            )
        return min(requests, most)

    def _capacity(self) -> int:
        """Returns how many requests to keep in flight.

        This is a few more than the servers run at once, so that a request is always waiting when another one ends.
        """
        return sum(
            len(server.clients) * (server.job.server.text_sequences or DEFAULT_TEXT_SEQUENCES) * 9 // 8
            for server in self._servers
        )

    def _open_cache(self, stack: ExitStack, settings: dict[str, Any]) -> RowStore:
        key = settings_digest(settings)
        make_folder(folder := self._context.job.data.cache_dir / "regenerated", "data.cache_dir")
        while True:
            try:
                stack.enter_context(FileLock(folder / f".{key}.lock", timeout=0.5))
                stack.callback(_remove_if_empty, folder / f"{key}.jsonl")
                return stack.enter_context(RowStore.open(folder / f"{key}.jsonl", settings))
            except Timeout:
                self._context.report("waiting for another run that is regenerating with the same settings")

    def _open_spares(self, stack: ExitStack, settings: dict[str, Any]) -> list[RowStore]:
        job = self._context.job
        paths = [job.data.cache_dir / "regenerated" / migrations.earlier_regenerated_cache(job.target.name, settings)]
        if self._run_folder and has_settings(self._run_folder.regenerated, job):
            paths.append(self._run_folder.regenerated)
        stores = (RowStore.open(path, settings, needs_tokens=True) for path in paths if path.exists())
        return list(map(stack.enter_context, stores))


def _remove_if_empty(path: Path) -> None:
    if path.exists() and not path.stat().st_size:
        path.unlink()


def regenerate(config: Config, options: Options) -> None:
    try:
        if options.url:
            plain_url(options.url)
    except ValueError as error:
        raise BadInput(f"--url {error}. Put the key in OPENAI_API_KEY.") from None
    default_out = RunFolder(config.run_dir).regenerated
    out = node.place(options.out or default_out)
    (reader := Reader(config, resumes=False)).check()
    in_a_run = config.data.regenerate
    free = set() if config.data.max_tokens else {"data.max_tokens"}  # The default follows the data, which may grow.
    config = with_length(config.with_values({"data.regenerate": True}), reader).with_values(
        TEXT_ONLY | ({} if options.temperature is None else {"data.temperature": options.temperature})
    )
    with temporary_context(config if options.url else on_every_gpu(config), needs_server=not options.url) as context:
        job, data = context.job, context.job.data
        snapshot = reader.own_rows(job).with_sources(regenerate=not options.url)  # An API has its own limit.
        check_room(job, snapshot)
        rows = map(Record.parse, snapshot.records())
        with (
            Output.open(out, generation_settings(job, options.model), job.target.name, free) as output,
            closing(Regeneration(rows, output.rows, keep_duplicates=True, spares=[output.unused])) as work,
        ):
            regenerator = Regenerator(context, [context.source])
            if options.url:
                regenerator.complete(
                    work, _chat_generator(context, options.url, options.model), options.concurrency or _API_CONCURRENCY
                )
            else:
                regenerator.complete(work, None, options.concurrency and options.concurrency * len(job.server_urls))
            summary = output.finish(work)
            if refusals := [refusal for refusal in work.refusals if refusal.is_bad]:
                check_bad_share(len(refusals), len(work.outcomes), data.max_bad_share, refusals[0])
        advice = f"Train on it with {as_argument('data.files', [str(out)])}"
        advice += "" if options.temperature is None else f" data.temperature={options.temperature:g}"
        if in_a_run and out == default_out and not options.url and options.temperature is None:
            advice = "A run with this config uses these rows, and regenerates only what is missing."
        context.display.say(f"{summary}\n{advice}")


def _chat_generator(context: StageContext, url: str, model: str | None) -> ChatGenerator:
    job, serving = context.job, context.job.serving
    sampling, own = serving.sampling, model_sampling(job.target.locator).at(serving.sampling.temperature)
    settings: dict[str, Any] = {"temperature": sampling.temperature, "max_tokens": job.data.max_new_tokens}
    # An API may refuse a key that it does not know. So a key is left out if neither we nor the target's files set it.
    for key, value, default, neutral in zip(Sampling._fields, sampling, own, Sampling(), strict=True):
        settings |= {} if value == default == neutral else {key: value}
    if serving.template_arguments:
        settings["chat_template_kwargs"] = serving.template_arguments
    return ChatGenerator(url, model or job.target.name, settings, 6 * job.handoff.timeout_seconds)
