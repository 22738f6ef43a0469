# shellcheck shell=bash disable=SC2154
# The steps of stack.sh for DOCKER=0. This file installs the lock, and hands every other step to Python.

export HF_HOME=$MODEL_CACHE TORCHINDUCTOR_CACHE_DIR=$WORK_CACHE/inductor

venv() { echo "$PWD/$STATE/venv-$device"; }
program() { command -v -- "${DRAFTLINE:-$(venv)/bin/draftline}"; }

# Runs a command with the program's own folder first on the PATH. Its Python is there, and ninja for the compilers.
in_environment() { PATH=$(dirname "$(realpath "$(program)")"):$PATH "$@"; }

can_use_gpus() { has_gpu; }
check_host() { need_gpu; }

build() {
    local venv wanted
    if [[ -n ${DRAFTLINE:-} ]]; then
        program >/dev/null || refuse "DRAFTLINE is \`$DRAFTLINE\`, and there is no such program."
        return
    fi
    venv=$(venv) wanted=$(cat "docker/requirements-$device.txt" docker/install.sh pyproject.toml | cksum)
    [[ $wanted != "$(cat "$venv/installed" 2>/dev/null)" ]] || return 0
    ! any_is_live || refuse "The lock has changed, and a live run may be using the old one. Run \`make down\` first."
    quietly "Installing the lock in $venv, which takes minutes." install_lock
    echo "$wanted" >"$venv/installed"
}

install_lock() { docker/install.sh "$venv" "$device" && "$venv/bin/pip" install --no-deps --no-build-isolation --editable .; }

ask() { in_environment python3 -c "$PYTHON_STEPS" "$@"; }
has_last_start() { [[ -f $STATE/last ]] && program >/dev/null; }

is_live() { has_last_start && ask is-live; }
take_down() { if has_last_start; then ask stop; fi; }
take_down_own_start() { ask stop "$start_time"; }
run_once() { in_environment "$(program)" "${arguments[@]}" "$@"; }
start() { in_environment "$(program)" "${arguments[@]}"; }
follow() { "$(program)" logs --follow "$run_dir"; }

show() {
    need_last_start
    program >/dev/null || refuse "The draftline program that made the last start is gone. Install it again."
    if [[ $command == monitor ]]; then ask monitor --port "$monitor_port"; else ask "$command"; fi
}
