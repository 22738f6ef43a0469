#!/usr/bin/env bash
# Rewrites the hashed locks in docker/ from pyproject.toml and constraints.txt. Needs uv.
# Versions that are already locked stay, unless you pass --upgrade.
set -euo pipefail
cd "$(dirname "$0")/.."

compile() {
    local device=$1
    shift
    uv pip compile --quiet --generate-hashes --no-annotate --custom-compile-command 'make lock' \
        --universal --python-version 3.11 --constraints constraints.txt \
        --output-file "docker/requirements-$device.txt" "$@"
    # uv repeats pyproject.toml's `environments` on every line, and on ARM pip would then install nothing.
    sed -i "s/ ; python_full_version < '3.13' and platform_machine == 'x86_64' and sys_platform == 'linux'//" \
        "docker/requirements-$device.txt"
}

compile cuda pyproject.toml --extra vllm --extra boards --group image --group peer "$@"

# On a CPU, any build of torch will do. So torch and its CUDA libraries are left to docker/install.sh.
mapfile -t unlocked < <(grep -oE '^(torch|triton|cuda-[a-z-]+|nvidia-[a-z0-9-]+)==' docker/requirements-cuda.txt |
    tr -d = | grep -v nvidia-ml-py)
compile cpu pyproject.toml --extra train --extra boards --group image "${unlocked[@]/#/--no-emit-package=}" "$@"
