"""Reads hidden states from disk, in speculators' layout, in place of a server.

The folder holds a saved `datasets` table, and `hidden_states/hs_ROW.safetensors` for each of its rows. A file is copied
to the volume when it is requested, so the disk is read once in each epoch, however many passes there are.
"""

import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel, Field, ValidationError

from draftline import migrations
from draftline.config.load import as_argument
from draftline.drafter.excerpt import Excerpt
from draftline.errors import BadInput, RetryableError
from draftline.hidden_states.files import read_unchecked, write_states
from draftline.jobs.job import Job
from draftline.jobs.writer import generation_settings, settings_digest, writer_of
from draftline.system.private import open_private
from draftline.target.identity import sampled_identity
from draftline.target.serving import Sampling
from draftline.target.shared import Tensors

FORMAT = 2


class Provenance(BaseModel, frozen=True):
    """The contents of `draftline.json`. A folder that speculators has written does not have this file."""

    format: int = Field(default=FORMAT, le=FORMAT)
    target: str
    weights: str | None  # their identity
    sampled_weights: str | None = None  # the identity of a folder with the same weights, if the target is on the Hub
    layers: tuple[int, ...]  # the tapped layers
    data_fingerprint: str
    writer: str | None = None  # as in a regenerated row, if the responses are known to be the target's own
    regenerated: str | None = None  # With data.regenerate, this is a digest of all the settings that they followed.

    @classmethod
    def of(cls, job: Job, data_fingerprint: str, is_own_text: bool) -> Self:
        settings = generation_settings(job)
        return cls(
            target=job.target.name,
            weights=job.target.weights,
            sampled_weights=sampled_identity(job.target.locator),
            layers=job.taps,
            data_fingerprint=data_fingerprint,
            writer=writer_of(settings) if is_own_text else None,
            regenerated=settings_digest(settings) if job.data.regenerate else None,
        )

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            return cls.model_validate_json((folder / "draftline.json").read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError) as error:
            raise BadInput(f"{folder}/draftline.json is damaged, or from a later version of draftline.") from error

    def check(self, job: Job, folder: Path) -> None:
        if self.layers != (taps := job.taps):
            raise BadInput(
                f"{folder} holds the states of layers {list(self.layers)}, and target.layers is {list(taps)}."
            )
        if self.format < FORMAT:
            ours: set[str | None] = {migrations.offline_weights(Tensors(job.target).read)}
        else:
            ours = {job.target.weights, sampled_identity(job.target.locator)} - {None}
        if ours.isdisjoint([self.weights, self.sampled_weights]):
            cause = "have changed since" if self.target == job.target.name else f"are not {job.target.name}'s"
            raise BadInput(
                f"{folder} holds the states of {self.target}, whose weights {cause}. "
                "Run `draftline extract` with another handoff.offline."
            )


def states_file(folder: Path, row: int) -> Path:
    return folder / "hidden_states" / f"hs_{row}.safetensors"


class OfflineStore:
    """Finds a document by its tokens, so it does not matter if rows were reordered or dropped."""

    def __init__(self, job: Job, folder: Path) -> None:
        self.folder, self.url, self._job = folder, str(folder), job
        self._as_data = as_argument("data.files", [str(folder)])
        self._parts, self._provenance = sorted(folder.glob("data-*.arrow")), Provenance.read(folder)
        self._lock = threading.Lock()
        if not self._parts:
            raise BadInput(f"handoff.offline is {folder}, which holds no extracted data. Run `draftline extract`.")
        self._rows: dict[bytes, int] = {}
        for row, stored in enumerate(self._column("input_ids")):
            for ids in migrations.offline_documents(stored, self._provenance.format if self._provenance else None):
                self._rows.setdefault(_key(ids[: job.data.max_tokens]), row)

    def _column(self, name: str) -> Iterator[np.ndarray]:
        try:
            batches = (batch for part in self._parts for batch in pa.ipc.open_stream(pa.memory_map(str(part))))
            yield from (values.values.to_numpy() for batch in batches for values in batch[name])
        except (OSError, KeyError, pa.ArrowException) as error:
            raise BadInput(f"Can't read the documents in {self.folder}: {error}") from error

    def check_holds(self, documents: Iterable[np.ndarray]) -> None:
        rows = [self._rows.get(_key(ids)) for ids in documents]
        if unknown := rows.count(None):
            raise BadInput(
                f"{self.folder} was extracted from other data: {unknown:,} of this job's {len(rows):,} documents are "
                f"not in it. Give the data settings that it was made with, or {self._as_data}."
            )
        if missing := sum(not states_file(self.folder, row).is_file() for row in rows if row is not None):
            raise BadInput(f"{self.folder} lacks the states of {missing:,} documents. Run `draftline extract` again.")

    def is_ready(self) -> bool:
        return self.folder.is_dir()

    def request_states(self, input_ids: Sequence[int], excerpt: Excerpt | None = None) -> str:
        stored = states_file(self.folder, self._rows[_key(np.array(input_ids))])
        copy, dtype = self._job.handoff.dir / f"cmpl-{uuid.uuid4().hex}.safetensors", self._job.server.dtype
        token_ids, states = read_unchecked(stored)
        if len(states) < len(input_ids) or token_ids[: len(input_ids)].tolist() != list(input_ids):
            raise RetryableError(f"{stored} holds the states of other tokens than those in its row.")
        rows = excerpt.positions if excerpt else np.arange(len(input_ids))
        if len(token_ids) == len(rows) and states.dtype == getattr(torch, dtype):
            open_private(copy, "x").close()
            shutil.copyfile(stored, copy)
        else:
            write_states(copy, token_ids[rows].tolist(), states[rows].to(getattr(torch, dtype)))
        return str(copy)

    def generate(self, prompt: Sequence[int], limit: int, sampling: Sampling) -> tuple[list[int], str | None]:
        """Gives the response that the target wrote for `extract`, if any, so a run needs no cache of those."""
        with self._lock:
            return self._responses.get(_key(np.array(prompt)), np.zeros(0)).tolist(), None

    @cached_property
    def _responses(self) -> dict[bytes, np.ndarray]:
        if self._provenance:
            self._provenance.check(self._job, self.folder)
        if not self._provenance or self._provenance.regenerated != settings_digest(generation_settings(self._job)):
            raise BadInput(
                f"The responses in {self.folder} were not regenerated with this job's settings, and there is no server "
                f"to write others. Give the settings that it was made with, or {self._as_data} data.regenerate=false."
            )
        return {
            _key(ids[:start]): ids[start:end]
            for ids, mask in zip(self._column("input_ids"), self._column("loss_mask"), strict=True)
            for start, end in np.flatnonzero(np.diff(mask > 0, prepend=False, append=False)).reshape(-1, 2)
        }


def _key(input_ids: np.ndarray) -> bytes:
    return sha256(input_ids.astype(np.int32).tobytes()).digest()[:16]
