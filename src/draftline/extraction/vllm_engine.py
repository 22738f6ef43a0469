"""Runs unmodified vLLM as the server, in its `extract_hidden_states` mode."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from draftline.jobs.job import Job
from draftline.jobs.kv_cache import max_model_len
from draftline.jobs.memory import VLLM_SHARE, chosen_share
from draftline.system.processes import Child
from draftline.target.taps import to_state_ids

DEFAULT_TEXT_SEQUENCES = 128
# vLLM has all-reduces of its own. They use peer-to-peer paths that NCCL may avoid, so the doctor never tries them, and
# they ignore NCCL_P2P_DISABLE. On some PCIe nodes they hang. These settings leave every all-reduce to NCCL.
_NCCL_ONLY_FLAGS = ("--disable-custom-all-reduce", '--compilation-config={"pass_config":{"fuse_allreduce_rms":false}}')
_NCCL_ONLY_VARIABLES = {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}


def start_vllm(arguments: Sequence[str], environment: Mapping[str, str], log: Path | None = None) -> Child:
    return Child("vLLM", ["vllm.entrypoints.cli.main", "serve", *arguments], environment, log)


def serve_vllm(job: Job) -> None:
    child = start_vllm(arguments(job), environment(job, os.environ))
    try:
        child.process.wait()
        advice = "Its own output is above; server.engine=transformers needs no vLLM."
        raise child.failure().with_parts(cause=f"{child.ending} {advice}")
    finally:
        child.stop(grace_seconds=15)


def arguments(job: Job) -> list[str]:
    """Returns the arguments for `vllm serve`. The user's own come last, so they override the others."""
    server = job.server
    speculative = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": to_state_ids(job.served_layers)}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(job.handoff.dir)},
    }
    # A hybrid needs a cache block for each sequence, and blocks that hold hidden states are few and large.
    sequences = (server.text_sequences or DEFAULT_TEXT_SEQUENCES) if server.text_only else 64
    # A cached prefix would have no hidden states. For a hybrid, caching needs Triton, which the CPU build lacks.
    caches_prefixes = server.text_only and not (job.target.hybrid and job.run.device == "cpu")
    flags = [
        *machine_flags(job),
        *device_flags(job),
        *["--language-model-only"] * job.target.multimodal,
        f"--dtype={server.dtype}",
        f"--tensor-parallel-size={server.tensor_parallel}",
        f"--max-model-len={max_model_len(job)}",
        f"--max-num-batched-tokens={server.batch_tokens}",
        f"--max-num-seqs={min(sequences, server.batch_tokens)}",
        "--generation-config=vllm",  # A checkpoint's own penalties would change the text.
        "--enable-prefix-caching" if caches_prefixes else "--no-enable-prefix-caching",
    ]
    if job.target.trust_remote_code:
        flags.append("--trust-remote-code")
    if job.target.revision:
        flags.append(f"--revision={job.target.revision}")
    # Left to itself, vLLM fills the GPU with its cache, and leaves the connector no room to copy the states.
    if share := chosen_share(job) or (VLLM_SHARE if job.run.device == "cuda" and not server.text_only else None):
        flags.append(f"--gpu-memory-utilization={share}")
    if job.run.device == "cpu":
        transfer |= {
            "kv_connector": "CpuStatesConnector",
            "kv_connector_module_path": "draftline.extraction.cpu_connector",
        }
    if not server.text_only:
        flags += ["--speculative-config", json.dumps(speculative), "--kv-transfer-config", json.dumps(transfer)]
    return [job.target.name, *flags, *server.vllm_args]


def machine_flags(job: Job) -> list[str]:
    """Returns the flags that draftline adds whenever it starts vLLM on this machine."""
    server = job.server
    return [
        f"--host={server.host}",
        f"--port={job.server.port}",
        "--disable-uvicorn-access-log",
        "--load-format=safetensors",  # By default, vLLM would fall back on pickle files.
    ]


def device_flags(job: Job) -> list[str]:
    """Returns the flags with which vLLM runs on the job's device."""
    flags = []
    if job.run.device == "cpu":
        flags += ["--enforce-eager", "--kv-cache-memory-bytes=2G"]
        if job.target.hybrid:  # vLLM forces this on some processors, so the cache is given that layout on all of them.
            flags.append("--mamba-ssm-cache-dtype=float32")
    elif job.server.tensor_parallel > 1:
        flags += _NCCL_ONLY_FLAGS
    return flags


def device_variables(job: Job) -> dict[str, str]:
    """Returns the variables with which vLLM runs on the job's device."""
    if job.run.device == "cpu":
        return {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    return dict(_NCCL_ONLY_VARIABLES) if job.server.tensor_parallel > 1 else {}


def environment(job: Job, inherited: Mapping[str, str]) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"} | device_variables(job)
    # vLLM refuses expandable segments when any connector is in use.
    kept = {k: v for k, v in inherited.items() if not (k.endswith("_ALLOC_CONF") and "expandable_segments:True" in v)}
    # The user's own server may have these. One of ours must neither record, nor load that server's last drafter.
    return defaults | {k: v for k, v in kept.items() if k not in ("DRAFTLINE_RECORD", "DRAFTLINE_DRAFTERS")}
