#!/bin/sh
# kernels.sh VENV: installs FlashInfer's precompiled kernels for every GPU, so that vLLM's first start need not compile them.
# `vllm download-kernels` runs this same command, but vLLM's command line fails where there is no GPU, as in a build.
# The kernels are not on PyPI, so no lock has them, and a machine that reaches only a mirror goes on without them.
FLASHINFER_DISABLE_VERSION_CHECK=1 "$1/bin/python" -m flashinfer download-kernels ||
    echo "draftline: WARNING: FlashInfer's kernels were not fetched, so vLLM will compile them in its first start." >&2
