"""Turns the data files into a corpus, once: the result is cached under a key made of all that shapes it."""

import fcntl
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from draftline.data import corpus
from draftline.data.corpus import Corpus, write_corpus
from draftline.data.render import Document, Renderer, Turn, join_turns
from draftline.data.rows import Conversation, read_conversations
from draftline.errors import BadInput
from draftline.run.job import Job
from draftline.run.node import data_path
from draftline.run.storage import make_folder, publish

# Has the target continue each prompt, by at most so many tokens.
Generate = Callable[[Sequence[list[int]], Sequence[int]], list[list[int]]]

_BATCH = 1024  # conversations in memory at a time


class Report(BaseModel):
    """What became of the rows."""

    fingerprint: str = ""  # of the documents themselves
    conversations: int = 0
    documents: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    truncated: int = 0
    left_out: list[str] = []  # the origin of each document in which nothing was left to learn from

    def __str__(self) -> str:
        text = (
            f"{self.conversations:,} conversations gave {self.documents:,} documents: {self.tokens:,} tokens, "
            f"{self.supervised_tokens:,} of them supervised."
        )
        if self.truncated:
            text += f" {self.truncated:,} were cut at data.max_tokens."
        if self.left_out:
            text += (
                f" {len(self.left_out):,} were left out, with under two tokens of response within "
                f"data.max_tokens; the first is {self.left_out[0]}."
            )
        return text


def prepare(job: Job, generate: Generate, on_progress: Callable[[int], None]) -> tuple[Corpus, Report]:
    """`generate` is called only for data.regenerate, and `on_progress` with the conversations done."""
    renderer = Renderer(job.target.name)
    cache = job.config.data.cache_dir
    make_folder(cache, "data.cache_dir")
    folder = cache / _cache_key(job, renderer)
    with (cache / f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a second run on the same data waits for the first one's result
        if not folder.exists():
            draft = cache / f".{folder.name}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            report = Report()
            write_corpus(draft / "documents.arrow", _batches(job, renderer, generate, report, on_progress))
            if not report.documents:
                raise BadInput(f"No row is usable. {report} Raise data.max_tokens.")
            report.fingerprint = _digest(draft / "documents.arrow")
            (draft / "report.json").write_text(report.model_dump_json(indent=2))
            publish(draft, folder)
    return Corpus(folder), Report.model_validate_json((folder / "report.json").read_bytes())


def fit(documents: Sequence[Document], max_tokens: int, origin: str, report: Report) -> list[Document]:
    """Cuts documents to length, and leaves out those that then have no anchor. The report counts both."""
    kept = []
    for whole in documents:
        document = Document(whole.input_ids[:max_tokens], whole.loss_mask[:max_tokens])
        if not (document.loss_mask[:-1] & document.loss_mask[1:]).any():
            report.left_out.append(origin)
            continue
        kept.append(document)
        report.documents += 1
        report.tokens += len(document.input_ids)
        report.supervised_tokens += int(document.loss_mask.sum())
        report.truncated += len(whole.input_ids) > max_tokens
    report.conversations += 1
    return kept


def _batches(
    job: Job, renderer: Renderer, generate: Generate, report: Report, on_progress: Callable[[int], None]
) -> Iterator[list[tuple[Document, int]]]:
    data = job.config.data
    rows = read_conversations([data_path(name) for name in data.files], data.max_samples, job.config.run.seed)
    while conversations := list(islice(rows, _BATCH)):
        if data.regenerate:
            turns = _regenerate(conversations, renderer, generate, data.max_tokens, data.max_new_tokens)
        else:
            turns = [renderer.turns(conversation) for conversation in conversations]
        batch = []
        for conversation, its_turns in zip(conversations, turns, strict=True):
            documents = fit(join_turns(its_turns), data.max_tokens, conversation.origin, report)
            batch += [(document, _group(conversation)) for document in documents]
        if batch and (largest := max(d.input_ids.max() for d, _ in batch)) >= job.target.vocab_size:
            raise BadInput(f"The tokenizer gave token {largest}, which the target's vocabulary doesn't have.")
        on_progress(report.conversations)
        yield batch


def _regenerate(
    conversations: Sequence[Conversation], renderer: Renderer, generate: Generate, max_tokens: int, max_new: int
) -> list[list[Turn]]:
    """Each turn is written after the conversation's own history, so that tool results still fit it."""
    turns = [[Turn(prompt, []) for prompt in renderer.prompts(conversation)] for conversation in conversations]
    with_room = [turn for its in turns for turn in its if len(turn.prompt) + 2 <= max_tokens]
    with_room.sort(key=lambda turn: len(turn.prompt))  # neighbours are batched, and like lengths pad least
    limits = [min(max_new, max_tokens - len(turn.prompt)) for turn in with_room]
    for turn, response in zip(with_room, generate([turn.prompt for turn in with_room], limits), strict=True):
        turn.response.extend(response)
    return turns


def _group(conversation: Conversation) -> int:
    """Rows that open alike are one conversation: a repeat, or the same one at another length."""
    opening = next((m["content"] for m in conversation.messages if m["role"] == "user"), "")
    return int.from_bytes(hashlib.sha256(opening.encode()).digest()[:8])


def _cache_key(job: Job, renderer: Renderer) -> str:
    data = job.config.data
    parts: list[object] = [corpus.FORMAT, renderer.identity, data.max_tokens, data.max_samples]
    parts += [_digest(data_path(name)) for name in data.files]
    if data.max_samples:
        parts.append(job.config.run.seed)
    if data.regenerate:
        # A folder's weights can change under the same name.
        weights = [(path.name, path.stat().st_mtime_ns) for path in Path(job.target.name).glob("*.safetensors")]
        parts += [job.target.name, sorted(weights), data.max_new_tokens]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
