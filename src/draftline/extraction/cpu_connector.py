"""This is vLLM's hidden-state connector without its CUDA streams. vLLM loads it, and only on a CPU."""

import os
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
    extract_from_kv_cache,
)

from draftline.hidden_states.files import write_states


class _Finished:
    """Replaces the CUDA event that vLLM waits for before it frees a request's blocks."""

    def query(self) -> bool:
        return True


class CpuStatesConnector(ExampleHiddenStatesConnector):
    def _submit_async_write(self, pending: Any) -> None:
        if not self._is_tp_rank_zero:
            return
        slots = torch.tensor(pending.block_ids)[:, None] * self._block_size + torch.arange(self._block_size)
        tokens = len(pending.token_ids)
        try:
            states = extract_from_kv_cache(self._kv_cache, slots.flatten()[:tokens], tokens)
            write_states(Path(pending.filename), pending.token_ids.tolist(), states)
        finally:
            self._req_copy_events[pending.req_id] = _Finished()
            if (lock := self._lock_fds.pop(pending.req_id, None)) is not None:
                os.close(lock)
