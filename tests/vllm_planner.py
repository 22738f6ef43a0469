"""Prints what vLLM's own parser and KV planner make of `vllm serve` lines, with no model loaded and no GPU.

Its argument is a JSON list of cases. Each has the arguments, and the sizes of cache to try.
"""

import json
import sys

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity, get_kv_cache_configs
from vllm.v1.kv_cache_interface import FullAttentionSpec, HiddenStateCacheSpec, MambaSpec, SlidingWindowSpec


class CudaBackend(AttentionBackend):
    """FlashAttention can't be imported here. It takes any block size that is a multiple of 16."""

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]


def layer_specs(config):
    """Returns what each layer's `get_kv_cache_spec` would."""
    model, cache, text = config.model_config, config.cache_config, config.model_config.hf_text_config
    if model.is_hybrid:
        current_platform._align_hybrid_block_size(config, CudaBackend)
    common = {"block_size": cache.block_size, "dtype": torch.bfloat16}
    heads = {"num_kv_heads": model.get_num_kv_heads(config.parallel_config), "head_size": model.get_head_size()}

    def spec(kind):
        if kind == "full_attention":
            return FullAttentionSpec(**common, **heads)
        if kind == "sliding_attention":
            return SlidingWindowSpec(**common, **heads, sliding_window=text.sliding_window)
        model_class, _ = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)
        return MambaSpec(
            shapes=model_class.get_mamba_state_shape_from_config(config),
            dtypes=model_class.get_mamba_state_dtype_from_config(config),
            block_size=cache.mamba_block_size,
            page_size_padded=cache.mamba_page_size_padded,
            num_speculative_blocks=config.speculative_config.num_speculative_tokens,
        )

    specs = {f"layers.{index}": spec(kind) for index, kind in enumerate(text.layer_types)}
    layers = config.speculative_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids
    return specs | {"states": HiddenStateCacheSpec(**common, num_kv_heads=len(layers), head_size=text.hidden_size)}


def capacity(config, specs, size):
    """Returns the tokens that vLLM says a cache of this size holds, or None if it would not start."""
    try:
        return get_kv_cache_capacity(config, get_kv_cache_configs(config, [specs], [size])[0])[0]
    except ValueError as error:
        assert "KV cache is needed" in str(error)
        return None


def read(words, sizes):
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args(["serve", *words])
    arguments.model = arguments.model_tag
    serve.validate(arguments)
    is_nccl_only = (
        arguments.disable_custom_all_reduce and not arguments.compilation_config.pass_config.fuse_allreduce_rms
    )
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    config.cache_config.block_size, config.cache_config.kv_cache_layout = 16, "LBNHC"  # as on CUDA
    specs = layer_specs(config)
    return {
        "layers": config.speculative_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids,
        "tensor_parallel": config.parallel_config.tensor_parallel_size,
        "max_model_len": config.model_config.max_model_len,
        "caches_prefixes": config.cache_config.enable_prefix_caching,
        "is_hybrid_manager_off": bool(config.scheduler_config.disable_hybrid_kv_cache_manager),
        "connector": config.kv_transfer_config.kv_connector,
        "is_nccl_only": is_nccl_only,
        "capacities": [capacity(config, specs, size) for size in sizes],
    }


if __name__ == "__main__":
    print(json.dumps([read(*case) for case in json.loads(sys.argv[1])]))
