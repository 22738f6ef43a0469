"""Measures what long contexts do to a drafter's acceptance, and what they cost the server.

    python benchmarks/long_context.py windows JOB.yaml [KEY=VALUE ...] [--windows 128 256 1024 0]
    python benchmarks/long_context.py warm JOB.yaml [KEY=VALUE ...] [--windows 256 0] [--steps 160]
    python benchmarks/long_context.py excerpts JOB.yaml [KEY=VALUE ...] [--histories 0 6000]
    python benchmarks/long_context.py server [--tiny]

`windows` trains the job from scratch with each window, where 0 is full attention. `warm` starts from the drafter with
full attention, and scores it with each window, before and after some more steps. middle.yaml suits both. `excerpts`
puts the longest history before each of the job's prompts, and trains once on the excerpts and once on the whole
documents, in as many steps. They all score by vLLM's counters, after each length of history: on the questions in
bench.prompts, and on copying code that lies before the history. The histories and the code are the shipped samples,
which a model wrote. The target imitates a history's style, so a short history tells that loss from the loss to length.
A run that has finished is not repeated.

`server` runs the transformers engine on a Qwen3.6-27B with random weights, within 80 GB. It gives the rate on short
documents, on one long document, and on an agent's log of random tokens, whose turns drop their reasoning as Qwen's do.
`--tiny` rehearses that on a CPU.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import torch
from counters import STREAMS, counted, plan_of
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

from draftline import api
from draftline.config import Config, load_config, parse_config
from draftline.data.conversation import Conversation, Document, Message
from draftline.data.corpus import Corpus, write_corpus
from draftline.data.render import Renderer
from draftline.data.signature import Signature
from draftline.data.sources import locate, source_at
from draftline.drafter.excerpt import Excerpt
from draftline.drafter.store import Contents, write_drafter
from draftline.extraction.transformers_engine import Engine
from draftline.hidden_states.pool import Pool
from draftline.hidden_states.prefetch import Prefetcher
from draftline.jobs import memory
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.launch.fitting import fit_to_data
from draftline.runs.drafters import drafter_in, read_spec
from draftline.runs.folder import RunFolder
from draftline.serving.arms import Setup
from draftline.system import node
from draftline.system.tables import table
from draftline.target.decoding import ATTENTION
from draftline.target.model import TargetModel
from reference import TARGET, card, save_tokenizer

COPY_REQUEST = "Write the code from my first message again, with a comment above it. Change nothing else."
RESULT, REASONING, ANSWER = 600, 150, 100  # the tokens of an agent's turn
LONG_EXCERPT = 8192  # the tokens near a long document's responses
SERVER_BYTES = 80 * 10**9


def conversations(name: str) -> Iterator[Conversation]:
    rows = (record.parse() for record in locate(source_at(node.data_path(name))).records())
    return (row for row in rows if isinstance(row, Conversation))


def question(row: Conversation) -> Message:
    return next(message for message in row.messages if message["role"] == "user")


class Histories:
    """Fills a context with other conversations."""

    def __init__(self, job: Job, source: str) -> None:
        self.renderer = Renderer.of(job.target, job.serving)
        self.rows = rows = [row for row in conversations(source) if row.messages[0]["role"] == "user"]
        last = [{"role": "user", "content": "Thank you."}]
        self.lengths = np.array([len(self.prompt([*row.messages, *last])) - len(self.prompt(last)) for row in rows])

    def turns(self, tokens: int, seed: int) -> list[Message]:
        """Returns as many as fit in so many tokens. A longer history ends with the turns of a shorter one."""
        order = np.resize(np.random.default_rng(seed).permutation(len(self.rows)), tokens)
        fitting = order[self.lengths[order].cumsum() <= tokens]
        return [turn for index in reversed(fitting) for turn in self.rows[index].messages]

    def prompt(self, messages: list[Message]) -> list[int]:
        return self.renderer.next_prompt(Conversation(tuple(messages), None, "a history"))


def prompts_by_history(job: Job, given: argparse.Namespace) -> dict[str, list[list[int]]]:
    histories, prompts = Histories(job, given.history), {}
    questions = list(map(question, islice(conversations(job.bench.prompts[0]), given.prompts)))
    code = [row.messages[-1]["content"] for row in islice(conversations("sample:code"), given.prompts)]
    for tokens in given.histories:
        prompts[f"questions after {tokens:,}"] = [
            histories.prompt([*histories.turns(tokens, seed), asked]) for seed, asked in enumerate(questions)
        ]
    for tokens in given.histories:
        openings = ([{"role": "user", "content": text}, {"role": "assistant", "content": "I see."}] for text in code)
        prompts[f"copying over {tokens:,}"] = [
            histories.prompt([*opening, *histories.turns(tokens, seed), {"role": "user", "content": COPY_REQUEST}])
            for seed, opening in enumerate(openings)
        ]
    for name, rows in prompts.items():
        print(f"{name}: {np.mean(list(map(len, rows))):,.0f} tokens a prompt")
    return prompts


def configured(given: argparse.Namespace, name: str, *overrides: str) -> Config:
    return load_config(given.config, [*given.overrides, f"run.dir={given.runs / name}", *overrides])


def with_window(given: argparse.Namespace, window: int) -> str:
    return f"drafter.windows={json.dumps([window or None] * configured(given, '').drafter.layers)}"


def score(given: argparse.Namespace, names: list[str]) -> None:
    """Starts a vLLM for each drafter side by side, and prints a row for each."""
    runs = json.dumps([str(given.runs / name) for name in names])
    setup = Setup.of(configured(given, "scores", f"bench.drafters={runs}", f"bench.concurrency={STREAMS}"))
    prompts = prompts_by_history(setup.job, given)
    lengths = counted(setup, prompts, argparse.Namespace(held_out=False, drafts=None, repeats=1, temperatures=[None]))
    rows = [[f"{lengths[drafter, kind, None]:.3f}" for kind in prompts] for drafter in setup.drafters]
    print(table([["", *prompts], *([name, *row] for name, row in zip(names, rows, strict=True))]))


def trained(given: argparse.Namespace, window: int) -> str:
    """A window that holds every document changes nothing in training, so that drafter is the one with none."""
    name = f"window-{window or 'none'}"
    if window >= (config := configured(given, name, with_window(given, window))).data.max_tokens:
        return served_with(given, trained(given, 0), window)
    if not RunFolder(config.run_dir).trained_drafter():
        api.run(config)
    return name


def served_with(given: argparse.Namespace, name: str, window: int) -> str:
    """Copies a run's drafter, and gives every layer of the copy a window."""
    target = resolve(configured(given, ""), Placement((), ())).target
    spec = read_spec(drafter := drafter_in(str(given.runs / name)), target)
    spec = replace(spec, layers=tuple(replace(layer, window=window) for layer in spec.layers))
    copy = given.runs / f"{name}-served-with-{window}"
    write_drafter(copy, Contents(spec, load_file(Path(drafter, "model.safetensors"))), target)
    return copy.name


def continued(given: argparse.Namespace, start: str, window: int) -> str:
    if not RunFolder(folder := given.runs / f"warm-{window or 'none'}").trained_drafter():
        api.continue_run(given.runs / start, folder, [with_window(given, window)], steps=given.steps)
    return folder.name


def windows(given: argparse.Namespace) -> None:
    score(given, [trained(given, window) for window in given.windows])


def warm(given: argparse.Namespace) -> None:
    start = trained(given, 0)
    before = [served_with(given, start, window) if window else start for window in given.windows]
    score(given, [*before, *(continued(given, start, window) for window in given.windows)])


def excerpts(given: argparse.Namespace) -> None:
    job = resolve(configured(given, ""), Placement((), ()))
    histories, file = Histories(job, given.history), given.runs / "long-prompts.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w") as lines:
        for seed, row in enumerate(islice(conversations(job.data.files[0].path), job.data.max_samples)):
            earlier = "\n".join(f"{m['role']}: {m['content']}" for m in histories.turns(max(given.histories), seed))
            print(json.dumps({"messages": [{"role": "system", "content": earlier}, question(row)]}), file=lines)
    long = [
        f"data.files=[{file}]",
        f"data.max_tokens={min(8192, job.target.max_positions) - 1}",
        "drafter.windows=null",
    ]
    print(f"excerpts: {api.run(config := configured(given, 'excerpts', *long)).steps:,} steps", flush=True)
    plan = plan_of(config)
    whole, kept = plan.corpus.lengths.sum(), plan.excerpts.lengths.sum()
    print(f"The documents have {whole:,} tokens, and their excerpts {kept:,}.")
    long.append(f"train.batch_tokens={plan.job.train.batch_tokens * whole // kept}")
    # These are the settings of a run that an earlier release began, which keeps its documents whole.
    long.append(f"recorded.settings={json.dumps({'data.short_tokens': None})}")
    print(f"whole: {api.run(configured(given, 'whole', *long)).steps:,} steps", flush=True)
    score(given, ["excerpts", "whole"])


def random_engine(folder: Path, given: argparse.Namespace) -> Engine:
    sizes = {"hidden_size": TARGET.hidden_size, "intermediate_size": TARGET.ffn_size, "vocab_size": TARGET.vocab_size}
    sizes |= {"num_hidden_layers": TARGET.layers, "num_attention_heads": TARGET.heads, "head_dim": TARGET.head_dim}
    sizes |= {"num_key_value_heads": TARGET.kv_heads, "linear_num_key_heads": 16, "linear_num_value_heads": 48}
    if given.tiny:
        sizes = dict.fromkeys(sizes, 1) | {"num_hidden_layers": 4, "vocab_size": 512, "intermediate_size": 32}
        sizes |= dict.fromkeys(("hidden_size", "head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16)
    config = Qwen3_5TextConfig(**sizes, max_position_embeddings=TARGET.max_positions, mamba_ssm_dtype="float32")
    config.save_pretrained(folder)
    save_tokenizer(folder)
    device, dtype = ("cpu", torch.float32) if given.tiny else ("cuda", torch.bfloat16)
    settings = {
        "run": {"dir": str(folder), "device": device},
        "target": {"model": str(folder)},
        "drafter": {"mask_token_id": 0},
        "data": {"max_tokens": given.tokens},
        "server": {"engine": "transformers"},
        "handoff": {"dir": str(folder)},
    }
    job = resolve(parse_config(settings), Placement((), ()))
    if not given.tiny:
        torch.cuda.set_per_process_memory_fraction(min(1.0, SERVER_BYTES / torch.cuda.mem_get_info()[1]))
        print(card())
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=ATTENTION).eval()
    return Engine(job, TargetModel(job.target, torch.device(device), dtype, model))


def agent_log(given: argparse.Namespace, vocab_size: int, folder: Path) -> Corpus:
    rng, documents = np.random.default_rng(0), []
    prefix = rng.integers(vocab_size, size=given.prefix)
    for conversation in rng.integers(2**63, size=given.conversations).tolist():
        history = prefix
        for _ in range(given.turns):
            result, reasoning, answer = (rng.integers(vocab_size, size=size) for size in (RESULT, REASONING, ANSWER))
            ids = np.concatenate([history, result, reasoning, answer])
            history = np.concatenate([history, result, answer])
            mask = np.arange(len(ids)) >= len(ids) - REASONING - ANSWER
            documents.append((Document(ids, mask), Signature(conversation)))
    write_corpus(folder / "documents.arrow", [documents])
    return Corpus(folder)


def distinct_tokens(corpus: Corpus) -> int:
    """Counts the nodes of the documents' prefix tree."""
    documents = sorted(corpus[index].input_ids.tolist() for index in range(len(corpus)))
    shared = (np.argmin([*np.equal(a[: len(b)], b[: len(a)]), False]) for a, b in pairwise(documents))
    return int(corpus.lengths.sum() - sum(shared))


class EngineClient:
    url = "the engine"

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def request_states(self, input_ids: list[int], excerpt: Excerpt | None) -> str:
        return str(self.engine.submit(input_ids, 1, excerpt=excerpt).result().states_path)


def tokens_a_second(engine: Engine, lengths: list[int], excerpt: Excerpt | None = None) -> float:
    documents = [np.random.default_rng().integers(engine.job.target.vocab_size, size=n).tolist() for n in lengths]
    began = time.perf_counter()
    for reply in [engine.submit(ids, 1, excerpt=excerpt) for ids in documents]:
        reply.result().states_path.unlink()
    return sum(lengths) / (time.perf_counter() - began)


def server(given: argparse.Namespace) -> None:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # as in `draftline serve`
    with tempfile.TemporaryDirectory(dir=given.folder) as scratch:
        engine = random_engine(Path(scratch), given)
        job = engine.job
        tokens_a_second(engine, [1024] * 8 + [job.server.batch_tokens + 1000])  # This compiles the kernels.
        short = tokens_a_second(engine, [1024] * 64)
        print(f"Documents of 1,024 tokens: {short:,.0f} tokens/s", flush=True)

        corpus, before = agent_log(given, job.target.vocab_size, Path(scratch)), engine.chunked.computed_tokens
        plan = fit_to_data(job, corpus)
        plan.check_quota()
        pool, began = Pool(plan.job, [EngineClient(engine)], probe=lambda _: None), time.perf_counter()
        with closing(Prefetcher(pool, plan.state_requests(0), plan.prefetch_quota, None)) as prefetcher:
            for step in range(1, plan.steps + 1):
                for task in plan.training_tasks(step):
                    pool.volume.wait_for(task.key)
                prefetcher.release(step)
        computed, distinct = engine.chunked.computed_tokens - before, distinct_tokens(corpus)
        print(
            f"An agent's log of {corpus.lengths.sum():,} tokens, {distinct:,} of them distinct: {computed:,} computed, "
            f"or {computed / distinct:.2f} times the distinct ones, at {computed / (time.perf_counter() - began):,.0f} "
            f"tokens/s. The states of {plan.excerpts.lengths.sum():,} were stored.",
            flush=True,
        )

        # A document with as many branches as the cache keeps takes the most memory. The first also pays for cuDNN's
        # plans.
        branches = tuple(given.tokens * sixteenths // 16 for sixteenths in range(1, 17))
        for wanted in (given.tokens, min(LONG_EXCERPT, given.tokens)):
            long = tokens_a_second(engine, [given.tokens], Excerpt(((given.tokens - wanted, given.tokens),), branches))
            print(
                f"A document of {given.tokens:,} tokens, with the states of {wanted:,}: {long:,.0f} tokens/s, or "
                f"{long / short:.2f} of the short ones'",
                flush=True,
            )
        if not given.tiny:
            peak, modelled = torch.cuda.max_memory_reserved(), memory.server_needs(job)
            print(f"The server took at most {peak / 2**30:.1f} GiB, and the doctor models {modelled / 2**30:.1f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for function in (windows, warm, excerpts):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        command.add_argument("config")
        command.add_argument("overrides", nargs="*")
        command.add_argument("--runs", type=lambda name: Path(name).resolve(), default="runs/long-context")
        command.add_argument("--windows", type=int, nargs="+", default=[128, 256, 1024, 0])
        command.add_argument("--steps", type=int, default=160, help="of a warm start")
        command.add_argument("--histories", type=int, nargs="+", default=[0, 500, 6000])
        command.add_argument("--history", default="sample:instructions", help="the conversations that fill it")
        command.add_argument("--prompts", type=int, default=120, help="of each kind, after each history")
    command = commands.add_parser("server")
    command.set_defaults(function=server)
    command.add_argument("--tiny", action="store_true")
    command.add_argument("--folder", default="/dev/shm", help="where the states go")
    for name, default in (("tokens", 128_000), ("prefix", 30_000), ("turns", 20), ("conversations", 6)):
        command.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    given.function(given)


if __name__ == "__main__":
    main()
