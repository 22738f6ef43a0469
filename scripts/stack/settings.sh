# shellcheck shell=bash disable=SC2034,SC2154
# Reads .env and make's variables. It sets `mode`, and exports the settings for Compose and the package.

# shellcheck source=scripts/stack/env.sh
source scripts/stack/env.sh

# shellcheck disable=SC2016
absolute() {
    case $1 in
    \~ | \~/* | '$HOME'/* | '${HOME}'/*) realpath -m -- "$HOME/$([[ $1 == \~ ]] || printf %s "${1#*/}")" ;;
    *) realpath -m -- "$1" ;;
    esac
}

[[ ! -f .env ]] || read_env .env
mode=docker
[[ ${DOCKER:-1} =~ ^[01]$ ]] || refuse "DOCKER is \`$DOCKER\`. Give 0 for local processes, or 1 for containers."
[[ ${DOCKER:-1} == 1 ]] || mode=local

# Local processes reserve no GPUs, so they don't take the default lists in .env.example.
listed=("${SERVER_GPUS:-}" "${TRAINER_GPUS:-}")
: "${MODEL_CACHE:=${HF_HOME:-}}"
read_env .env.example
[[ $mode == local ]] || listed=("$SERVER_GPUS" "$TRAINER_GPUS")
export SERVER_GPUS=${SERVER_GPUS// /} TRAINER_GPUS=${TRAINER_GPUS// /}

full_config=$(absolute "${CONFIG:-configs/qwen3.6-27b.yaml}") # A test run ends with the plan for this job.
[[ $command != test-run ]] || : "${CONFIG:=configs/qwen3.6-27b-test.yaml}"
: "${CONFIG:=$full_config}"
for name in CONFIG DATA_DIR RUNS_DIR MODEL_CACHE WORK_CACHE; do
    export "$name=$(absolute "${!name}")"
done
export DRAFTLINE_DATA_DIR=$DATA_DIR DRAFTLINE_RUNS_DIR=$RUNS_DIR

export DRAFTLINE_SERVER_GPUS=${listed[0]} DRAFTLINE_TRAINER_GPUS=${listed[1]}
device=cuda

has_gpu() { nvidia-smi -L 2>/dev/null | grep -q ^GPU; }

# Chooses what to build first, without reading the config. The package then reads it, and has the last word.
guess_device() {
    case ${SET:-}:$CONFIG in
    *run.device=cpu* | *-cpu.yaml) device=cpu ;;
    *run.device=cuda* | *:"$PWD"/configs/qwen3.6-27b*.yaml) device=cuda ;;
    *) if can_use_gpus; then device=cuda; else device=cpu; fi ;;
    esac
}

need_gpu() {
    [[ $device == cpu ]] || has_gpu || refuse "This job needs GPUs, and nvidia-smi finds none here. What works with no GPU:
  make demo                                                 the whole job on a small model
  make $command CONFIG=configs/smollm2-cpu.yaml$(docker info &>/dev/null || echo ' DOCKER=0')
  make deploy HOST=user@host, then make $command HOST=user@host"
}
