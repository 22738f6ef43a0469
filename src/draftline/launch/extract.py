"""`draftline extract` writes every document's hidden states to `handoff.offline`."""

import shutil
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch
from pydantic import ByteSize

from draftline.config import Config
from draftline.config.load import as_argument
from draftline.data.authorship import is_known_as_own
from draftline.data.corpus import Corpus, choose_probe
from draftline.data.inputs import EXTRACTED_ROWS, Reader
from draftline.data.length import with_length
from draftline.errors import BadInput
from draftline.hidden_states.fetch import fetch
from draftline.hidden_states.offline import Provenance, states_file
from draftline.hidden_states.parity import ParityCheck
from draftline.hidden_states.provider import StateProvider
from draftline.jobs.defaults import regenerates
from draftline.jobs.job import Job
from draftline.jobs.warm_start import is_local_start
from draftline.launch.context import StageContext, on_every_gpu, temporary_context
from draftline.launch.prepare import PreparedData, prepare_data
from draftline.launch.regenerate import Regenerator
from draftline.system import node
from draftline.system.locks import locked_folder
from draftline.system.private import PRIVATE_FOLDER, make_private, open_private
from draftline.system.storage import atomic, write_atomically
from draftline.system.threads import as_completed
from draftline.target.shared import load_shared

_FILE_OVERHEAD = 4096


def extract(config: Config) -> None:
    if config.handoff.offline is None:
        raise BadInput("Set handoff.offline=FOLDER to say where the states go. Then train with the same setting.")
    folder = node.place(config.handoff.offline).resolve()
    (reader := Reader(config)).check()
    config = with_length(config, reader).with_values({"handoff.offline": None, "data.regenerate": regenerates(config)})
    if config.target.layers and not is_local_start(config):  # A published drafter would decide only the layers.
        config = config.with_values({"drafter.init": None})
    with (
        locked_folder(folder, "handoff.offline", private=True),
        temporary_context(on_every_gpu(config), states=folder / ".incoming") as context,
    ):
        job, stored, inputs = context.job, _check_folder(context.job, folder), reader.read(context.job)
        if inputs.notice:
            context.display.say(inputs.notice)
        data = prepare_data(context, Regenerator(context, [context.source]), inputs)
        if stored and stored.data_fingerprint != data.fingerprint:
            raise BadInput(f"{folder} was begun with other data. Undo that change, or choose another handoff.offline.")
        corpus = data.corpus
        sizes = corpus.lengths * job.bytes_per_token
        missing = [row for row, size in enumerate(sizes) if _size(states_file(folder, row)) < size]
        needed = ByteSize(int((sizes[missing] + _FILE_OVERHEAD).sum()) + 5 * int(corpus.lengths.sum()))
        if needed > (free := ByteSize(psutil.disk_usage(str(folder)).free)):
            raise BadInput(
                f"The states need {needed.human_readable()}, and {folder} has {free.human_readable()} free. "
                "Lower data.max_samples, or train with a server, which stores none."
            )
        if not stored:
            _describe(job, data, folder)
        inputs.keep(folder / EXTRACTED_ROWS)
        if not (folder / "token_freq.pt").exists():
            _save_documents(corpus, folder, job.target.vocab_size)
        states_file(folder, 0).parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        make_private(states_file(folder, 0).parent, folder / "token_freq.pt", *folder.glob("data-*.arrow"))
        done = len(corpus) - len(missing)
        context.display.say(f"{len(missing):,} documents to extract, in {needed.human_readable()}; {done:,} are done.")
        if missing:
            _fetch_rows(context, corpus, missing, folder)
            if not stored or stored.weights == job.target.weights:  # A target from the Hub has been downloaded by now.
                _describe(job, data, folder)
        context.display.say(f"Extracted. Train from it with {as_argument('handoff.offline', str(folder))}")
    shutil.rmtree(folder / ".incoming", ignore_errors=True)


def _fetch_rows(context: StageContext, corpus: Corpus, rows: list[int], folder: Path) -> None:
    context.await_server(tokens=int(corpus.lengths.max()))
    job, probe, done = context.job, choose_probe(corpus, np.arange(len(corpus))), len(corpus) - len(rows)
    cpu = torch.device("cpu")  # The servers have filled the GPUs.
    parity_check = ParityCheck.of(job, probe, cpu, context.report)
    pool = StateProvider(parity_check, load_shared(job.target, cpu, torch.float32)).open_pool()

    def store(row: int, path: Path) -> None:
        shutil.move(path, states_file(folder, row))  # If this has to copy and is interrupted, the size shows that.

    def fetch_row(row: int) -> None:
        fetch(pool, corpus[row].input_ids.tolist(), partial(store, row))

    def show_progress() -> None:
        context.report(f"extracted {done:,} of {len(corpus):,} documents")

    with closing(pool):
        for _ in as_completed(fetch_row, iter(rows), pool.concurrency, show_progress):
            done += 1
    show_progress()  # This also shows the last faults.


def _check_folder(job: Job, folder: Path) -> Provenance | None:
    if stored := Provenance.read(folder):
        stored.check(job, folder)
    elif other := next((path for path in folder.iterdir() if path.name[0] != "." and path.name != "lost+found"), None):
        raise BadInput(f"{folder} holds {other.name}, which extract did not write. Choose another handoff.offline.")
    return stored


def _describe(job: Job, data: PreparedData, folder: Path) -> None:
    provenance = Provenance.of(job, data.fingerprint, is_known_as_own(job, data.corpus.folder))
    write_atomically(folder / "draftline.json", provenance.model_dump_json(indent=2))


def _save_documents(corpus: Corpus, folder: Path, vocab_size: int) -> None:
    """Saves the documents as speculators' `prepare-data` does. The counts of supervised tokens are written last."""
    import datasets

    datasets.disable_progress_bars()
    columns = {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.int8()), "seq_len": pa.int32()}
    table = corpus.table.select(list(columns)).cast(pa.schema(columns))
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:  # Others can't enter it.
        datasets.Dataset(table, fingerprint=corpus.folder.name).with_format("torch").save_to_disk(scratch)
        make_private(Path(scratch))
        for saved in list(Path(scratch).iterdir()):
            saved.replace(folder / saved.name)
    counts = corpus.supervised_counts(np.arange(len(corpus)), vocab_size)
    with atomic(folder / "token_freq.pt") as draft, open_private(draft, "wb") as file:
        torch.save({int(token): int(counts[token]) for token in np.flatnonzero(counts)}, file)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
