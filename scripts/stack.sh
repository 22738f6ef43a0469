#!/usr/bin/env bash
# Puts the steps of the Makefile's run targets in order, on a host that may have no Python.
# Every question about a config or a run goes to src/draftline/stack/, and every question about a container to Docker.
#
# stack/docker.sh and stack/local.sh each define the steps:
# check_host, build, ask, is_live, take_down, run_once, start, follow, take_down_own_start and show.
# shellcheck disable=SC2154  # `resolve` assigns the variables that src/draftline/stack/targets.py names
set -euo pipefail
cd -P "$(dirname "$0")/.."

readonly STATE=.draftline
readonly STOPPED=75 # the exit status of a run that was asked to stop
# The steps come from this checkout's source, so they also work in an image or an environment that is older than it.
readonly PYTHON_STEPS='import sys; sys.path[0] = "src"; from draftline.stack.steps import main; main()'

say() { printf 'draftline: %s\n' "$*" >&2 || true; }
refuse() {
    say "$@"
    exit 2
}

# Runs a long command with its output in a log, and shows the end of that log if it fails.
quietly() {
    local doing=$1 log=$STATE/build.log
    shift
    mkdir -p "$STATE"
    say "$doing The output is in $log."
    "$@" &>"$log" || {
        tail -n 25 "$log" >&2
        say "That failed. All of its output is in $log."
        exit 1
    }
}

# Docker can't check, build and start in one step, so the make commands in one checkout take turns.
lock() { mkdir -p "$STATE" && exec 9>"$STATE/lock" && flock "$@" 9; }

lock_or_refuse() {
    lock --nonblock || refuse "Another start is under way in this folder, or" \
        "make regenerate, extract, evaluate, bench or serve is using the GPUs. Wait for it, or stop it first."
}

use_mode() {
    # shellcheck source=scripts/stack/docker.sh
    if [[ $mode == docker ]]; then source scripts/stack/docker.sh; else source scripts/stack/local.sh; fi
}

# Switches to the installation that made the last start. src/draftline/stack/last_start.py writes this file.
use_last_start() {
    run_dir=
    if [[ -f $STATE/last ]]; then
        for name in mode device run_dir DRAFTLINE COMPOSE_PROJECT_NAME; do IFS= read -r "${name?}"; done <"$STATE/last"
        export DRAFTLINE COMPOSE_PROJECT_NAME
        [[ -n $COMPOSE_PROJECT_NAME ]] || unset COMPOSE_PROJECT_NAME
    fi
    use_mode
}

need_last_start() {
    [[ -f $STATE/last ]] || refuse "No run has begun from this folder: there was no start, or the last start was refused."
}

any_is_live() { (use_last_start && is_live) || { [[ $mode == docker ]] && is_live; }; }

need_force() {
    [[ ${FORCE:-} == 1 ]] || refuse "A run is live. \`make logs\` follows it and \`make down\` stops it." \
        "FORCE=1 stops it, with a checkpoint, and then starts this one."
}

resolve() {
    local assignments
    assignments=$(ask resolve "$command" "$(date +%Y%m%d-%H%M%S)" "$@") || exit
    eval "$assignments" # Python has quoted every value.
}

# Only the package can read the config. So it is built for a guessed device, and again if the config wants the other.
prepare() {
    local guess=$device
    build
    resolve "$@"
    [[ $device != "$guess" ]] || return 0
    [[ $command == build ]] || check_host
    build
}

begin() {
    lock_or_refuse
    if any_is_live; then
        need_force
        prepare # A bad config ends here, so it never costs a live run.
    fi
    (use_last_start && take_down)
    rm -f "$STATE/last"
    prepare --record "$mode" "$device"
    start 9>&-
    exec 9>&-
}

# The terminal may have closed by now, and that must not interrupt the stop.
end() {
    trap '' HUP
    lock
    take_down_own_start 2>&1 | { cat >&2 || cat >/dev/null; }
}

plan_after_test_run() {
    local test_run=$run_dir command=plan
    CONFIG=$full_config
    resolve
    run_once --from "$test_run"
}

command=$1 monitor_port=${MONITOR_PORT:-8600}
[[ $monitor_port =~ ^[0-9]+$ ]] || refuse "MONITOR_PORT is \`$monitor_port\`. Give a number."
if [[ -n ${HOST:-} || $command == deploy ]]; then
    # shellcheck source=scripts/stack/remote.sh
    source scripts/stack/remote.sh
    # shellcheck source=scripts/stack/deploy.sh
    source scripts/stack/deploy.sh
    if [[ $command == deploy ]]; then deploy; else run_remotely "$command"; fi
    exit
fi
# shellcheck source=scripts/stack/settings.sh
source scripts/stack/settings.sh

if [[ ! $command =~ ^(down|logs|status|monitor)$ ]]; then
    [[ -f $CONFIG ]] || refuse "Can't read the config $CONFIG: no such file."
    use_mode
    guess_device
    [[ $command == build ]] || check_host
fi

case $command in
build)
    prepare
    ;;
doctor | plan | export | compare)
    prepare
    run_once
    ;;
regenerate | extract | evaluate | bench | serve)
    lock_or_refuse
    if any_is_live; then refuse "A run is live, and this needs its GPUs. \`make down\` stops it."; fi
    flock --shared 9 # This still keeps a start out, and lets `make down` in.
    prepare
    run_once
    ;;
tune) # It takes no lock, so the server can be restarted while it repeats. It leaves GPUs that are in use alone.
    prepare
    run_once
    ;;
test-run)
    begin
    trap end EXIT
    trap 'exit $STOPPED' INT TERM HUP PIPE
    follow
    echo
    (plan_after_test_run) || say "The test run has passed all the same."
    ;;
train)
    begin
    say "Started. It goes on if you press Ctrl-C or close the terminal; \`make down\` stops it."
    trap 'say "The run goes on. \`make logs\` follows it again."; exit 130' INT
    status=0
    follow || status=$?
    is_live || end
    exit "$status"
    ;;
down)
    lock --nonblock || lock --shared --nonblock || { say "Waiting for a start or a stop that is under way." && lock --shared; }
    use_last_start
    [[ $mode != docker || ! -f $STATE/last ]] || check_docker
    take_down
    ;;
logs | status | monitor)
    use_last_start
    show
    ;;
esac
