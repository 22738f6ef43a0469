"""`draftline regenerate`: the data again, as JSON Lines, with the responses that the target gives."""

from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from draftline.config import Config
from draftline.config.schema import plain_url
from draftline.data.conversation import BadRow
from draftline.data.forms import read_row
from draftline.data.mixing import choose_rows
from draftline.data.prepare import digest
from draftline.data.render import Renderer
from draftline.data.sources import Located, Row, locate
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.launch.context import TEXT_ONLY, StageContext, on_every_gpu, temporary_context
from draftline.regeneration.generators import ChatGenerator, TokenGenerator, TurnGenerator
from draftline.regeneration.output import Output
from draftline.regeneration.rewriting import rewrite
from draftline.system import node
from draftline.system.threads import in_order

FORMAT = 1


@dataclass(frozen=True)
class Options:
    out: Path | None = None
    url: str | None = None  # an OpenAI-compatible one, up to and with /v1
    model: str | None = None  # the target's name there
    temperature: float = 0
    concurrency: int = 128  # for each server


def regenerate(config: Config, options: Options) -> None:
    try:
        if options.url:
            plain_url(options.url)
    except ValueError as error:
        raise BadInput(f"--url {error}. Its key goes in OPENAI_API_KEY.") from None
    out = node.place(options.out or config.run_dir / "regenerated.jsonl")
    config = config.with_values(TEXT_ONLY)
    with temporary_context(config if options.url else on_every_gpu(config), needs_server=not options.url) as context:
        job, data = context.job, context.job.config.data
        sources = [locate(source, data.cache_dir) for source in data.sources]
        chosen = choose_rows(data.sources, [its.count() for its in sources], data.max_samples, job.config.run.seed)
        rows = chain.from_iterable(map(Located.rows, sources, chosen))
        with Output.open(out, _identity(job, sources, options), sum(int(flags.sum()) for flags in chosen)) as output:
            if output.done:
                context.display.say(f"{output.done:,} of {output.total:,} rows are done already.")
            if output.done < output.total:
                generator = _generator(context, options)
                threads = options.concurrency * (1 if options.url else len(job.server_urls))
                results = in_order(
                    partial(_rewritten, generator),
                    islice(rows, output.done, None),
                    threads,
                    lambda: context.report(f"regenerated {output.done:,} of {output.total:,} rows"),
                )
                for result in results:
                    output.add(result, data.max_bad_share)
        context.display.say(f"{output}\nTrain on it with data.files=[{out}] data.regenerate=false.")


def _rewritten(generator: TurnGenerator, row: Row) -> dict[str, Any] | BadRow:
    origin, fields, columns = row
    try:
        return rewrite(read_row(fields, origin, columns), generator)
    except BadRow as refusal:
        return refusal


def _generator(context: StageContext, options: Options) -> TurnGenerator:
    config, data = context.job.config, context.job.config.data
    if options.url:
        settings: dict[str, Any] = {"temperature": options.temperature, "max_tokens": data.max_new_tokens}
        if data.thinking is not None:
            settings["chat_template_kwargs"] = {"enable_thinking": data.thinking}
        return ChatGenerator(
            options.url, options.model or config.target.model, settings, 6 * config.handoff.timeout_seconds
        )
    if options.temperature and config.server.engine == "transformers" and context.source.is_local:
        raise BadInput("The transformers engine decodes greedily. For --temperature, use vLLM or --url.")
    renderer = Renderer(config.target.model, data.thinking, config.target.trust_remote_code)
    context.await_server()

    def generate(prompt: list[int], limit: int) -> list[int]:
        return context.respond(prompt, limit, options.temperature)

    return TokenGenerator(renderer, generate, data.max_tokens, data.max_new_tokens)


def _identity(job: Job, sources: list[Located], options: Options) -> dict[str, Any]:
    """All that must stay the same for an output to be continued."""
    flat = job.config.flat()
    keys = ("run.seed", "data.max_samples", "data.max_tokens", "data.max_new_tokens", "data.thinking")
    mix = [[s.source.count, s.source.weight, s.source.columns, *map(digest, s.files)] for s in sources]
    model = Path(options.model or job.target.name).name
    return {"format": FORMAT, "the data": mix, "the model": model, "--temperature": options.temperature} | {
        key: flat[key] for key in keys
    }
