"""Swaps drafters in vLLM's own model classes, with no engine, because its CPU build can serve only DFlash.

Its argument is a JSON list of cases. Each has a target, a speculative method, and the folders of two drafters.
"""

import json
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import utils
from vllm.model_executor.model_loader import get_model

from draftline.serving.plugin.worker import draftline_load


def load(target, method, drafter):
    speculation = {"method": method, "model": drafter, "num_speculative_tokens": 3}
    arguments = EngineArgs(model=target, speculative_config=speculation, dtype="float32", enforce_eager=True)
    with patch.object(VllmConfig, "use_v2_model_runner", True), patch.object(VllmConfig, "_validate_v2_model_runner"):
        config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        return get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)


def tensors_of(drafter):
    """Returns the parameters, and every plain tensor that a module holds, such as those that vLLM has derived."""
    modules = drafter.named_modules()
    plain = {f"{name}.{key}": v for name, module in modules for key, v in vars(module).items() if torch.is_tensor(v)}
    return dict(drafter.named_parameters()) | plain


def compare(target, method, old, new):
    """Returns the names of the tensors that the swap has changed, has moved, and has left unlike a fresh load's."""
    served, fresh = load(target, method, old), tensors_of(load(target, method, new))
    before = {name: (tensor.data_ptr(), tensor.clone()) for name, tensor in tensors_of(served).items()}
    draftline_load(SimpleNamespace(get_draft_model=lambda: served), new)
    after = tensors_of(served)

    def differ(first, second):
        return not torch.equal(first.nan_to_num(), second.nan_to_num())

    return {
        "changed": [name for name, tensor in after.items() if differ(tensor, before[name][1])],
        "moved": [name for name, tensor in after.items() if tensor.data_ptr() != before[name][0]],
        "wrong": [name for name, tensor in after.items() if differ(tensor, fresh[name])],
    }


if __name__ == "__main__":
    # As on a GPU, the matrices are not packed.
    with patch.object(utils, "dispatch_cpu_unquantized_gemm"), patch.object(torch.accelerator, "empty_cache"):
        print(json.dumps([compare(*case) for case in json.loads(sys.argv[1])]))
