# shellcheck shell=bash disable=SC2154
# The steps of stack.sh, with local processes: DOCKER=0.

venv=$STATE/venv-$device
program=${DRAFTLINE:-$venv/bin/draftline}
export HF_HOME=$MODEL_CACHE TORCHINDUCTOR_CACHE_DIR=$WORK_CACHE/inductor
[[ -n ${DRAFTLINE:-} ]] || PATH=$PWD/$venv/bin:$PATH  # the run-time compilers look for ninja there

check_host() { need_gpu; }

build() {
    local wanted
    wanted=$(cat "docker/requirements-$device.txt" pyproject.toml constraints.txt | cksum)
    [[ -z ${DRAFTLINE:-} && $wanted != "$(cat "$venv/installed" 2>/dev/null)" ]] || return 0
    ! (use_last_start && is_live) || refuse "The lock has changed, and a live run may be using the old one: \`make down\`."
    quietly "Installing the lock in $venv, which takes minutes." install_lock
    echo "$wanted" >"$venv/installed"
}

install_lock() { docker/install.sh "$venv" "$device" && "$venv/bin/pip" install --no-deps --no-build-isolation --editable .; }

ask_needs() { "$program" needs "$CONFIG" "${overrides[@]}"; }

# A run holds a lock on its folder for as long as it lives.
is_live() { [[ -d ${run_dir:-} ]] && ! flock --shared --nonblock "$run_dir" true; }

# Only the run that was started from here: another that uses the same folder is refused, not stopped.
take_down() {
    [[ -f $STATE/last && -f ${run_dir:-}/status.json ]] || return 0
    if is_live; then
        "$program" stop "$run_dir"
    elif command -v "$program" >/dev/null; then
        "$program" stop "$run_dir" >/dev/null  # frees what a killed run left
    fi
}

# `draftline run` calls the doctor itself.
doctor() { [[ $command != doctor ]] || "$program" doctor "$CONFIG" "${overrides[@]}"; }

plan() { "$program" plan "$CONFIG" "${overrides[@]}" "$@"; }
on_every_gpu() { "$program" "$1" "$CONFIG" "${overrides[@]}"; }
with_arguments() { "$program" "$command" "${arguments[@]}"; }
start() { "$program" run --detach "$CONFIG" "${overrides[@]}"; }
follow() { "$program" logs --follow "$run_dir"; }
show_logs() { need_begun && if is_live; then follow; else "$program" logs "$run_dir"; fi; }
show_status() { need_begun && "$program" status "$run_dir"; }
show_monitor() { need_begun && "$program" monitor "$run_dir" --port "$monitor_port"; }
