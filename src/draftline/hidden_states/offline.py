"""Reads hidden states from disk, in speculators' layout, in place of a server.

The folder holds a saved `datasets` table, and `hidden_states/hs_ROW.safetensors` for each of its rows. A file is copied
to the volume when it is requested, so the disk is read once in each epoch, however many passes there are.
"""

import shutil
import uuid
from collections.abc import Iterable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel, Field, ValidationError

from draftline.config.load import as_argument
from draftline.errors import BadInput, RetryableError
from draftline.hidden_states.files import read_unchecked, write_states
from draftline.jobs.job import Job
from draftline.system.private import open_private
from draftline.target.serving import Sampling
from draftline.target.shared import weights_digest

FORMAT = 1


class Provenance(BaseModel, frozen=True):
    """The contents of `draftline.json`. A folder that speculators has written does not have this file."""

    format: int = Field(default=FORMAT, le=FORMAT)
    target: str
    weights: str  # a digest of some of the weights, which does not depend on where the target is stored
    layers: tuple[int, ...]  # the tapped layers
    data_fingerprint: str
    regenerated: bool = False

    @classmethod
    def of(cls, job: Job, data_fingerprint: str) -> Self:
        weights, taps = weights_digest(job.target), job.taps
        return cls(
            target=job.target.name,
            weights=weights,
            layers=taps,
            data_fingerprint=data_fingerprint,
            regenerated=job.data.regenerate,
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
        if self.weights != weights_digest(job.target):
            raise BadInput(f"{folder} holds the states of {self.target}, whose weights are not {job.target.name}'s.")


def states_file(folder: Path, row: int) -> Path:
    return folder / "hidden_states" / f"hs_{row}.safetensors"


class OfflineStore:
    """Finds a document by its tokens, so it does not matter if rows were reordered or dropped."""

    def __init__(self, job: Job, folder: Path) -> None:
        self.folder, self.url, self._job = folder, str(folder), job
        self._as_data = as_argument("data.files", [str(folder)])
        if not (parts := sorted(folder.glob("data-*.arrow"))):
            raise BadInput(f"handoff.offline is {folder}, which holds no extracted data. Run `draftline extract`.")
        self._rows: dict[bytes, int] = {}
        try:
            batches = (batch for part in parts for batch in pa.ipc.open_stream(pa.OSFile(str(part))))
            for row, ids in enumerate(ids for batch in batches for ids in batch["input_ids"]):
                self._rows.setdefault(_key(ids.values.to_numpy()[: job.data.max_tokens]), row)
        except (OSError, KeyError, pa.ArrowException) as error:
            raise BadInput(f"Can't read the documents in {folder}: {error}") from error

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

    def request_states(self, input_ids: Sequence[int]) -> str:
        stored = states_file(self.folder, self._rows[_key(np.array(input_ids))])
        copy, dtype = self._job.handoff.dir / f"cmpl-{uuid.uuid4().hex}.safetensors", self._job.server.dtype
        token_ids, states = read_unchecked(stored)
        if token_ids[: len(input_ids)].tolist() != list(input_ids):
            raise RetryableError(f"{stored} holds the states of other tokens than those in its row.")
        if len(token_ids) == len(input_ids) and states.dtype == getattr(torch, dtype):
            open_private(copy, "x").close()
            shutil.copyfile(stored, copy)
        else:
            write_states(copy, list(input_ids), states[: len(input_ids)].to(getattr(torch, dtype)))
        return str(copy)

    def generate(self, prompt: Sequence[int], limit: int, sampling: Sampling) -> tuple[list[int], str | None]:
        raise BadInput(f"There is no server to write responses. Set {self._as_data} data.regenerate=false.")


def _key(input_ids: np.ndarray) -> bytes:
    return sha256(input_ids.astype(np.int32).tobytes()).digest()[:16]
