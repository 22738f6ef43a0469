#!/usr/bin/env bash
# What the Makefile's run targets do on the host, which may have no Python. All that needs to understand a
# config or a run is in the package; this only puts the steps in order.
#
# A mode, stack/docker.sh or stack/local.sh, gives the steps: check_host, build, ask_needs, is_live, take_down,
# doctor, plan, on_every_gpu, with_arguments, start, follow, show_logs, show_status and show_monitor.
set -euo pipefail
cd -P "$(dirname "$0")/.."

readonly STATE=.draftline  # `last` there says how and where the last start runs, so that later commands find it
readonly BATCH="make regenerate, extract, evaluate, bench or serve is using the GPUs. Stop it first."

say() { printf 'draftline: %s\n' "$*" >&2 || true; }
refuse() {
    say "$@"
    exit 2
}

# Runs a long command with its output in a log, of which only a failure shows the end.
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

begin() {
    mkdir -p "$STATE"
    exec 9>"$STATE/lock"
    flock -n 9 || refuse "Another start is under way in this folder."
    flock -n "$STATE/batch" true || refuse "$BATCH"
    if ! replaces_a_live_run; then clear_last_start; fi
    build
    read_needs  # a bad config ends here, and so never costs a live run
    replaces_a_live_run || true  # one may have started meanwhile
    clear_last_start
    take_down
    doctor
    record=$(printf '%s\n' "$mode" "$device" "$run_dir" "${DRAFTLINE:-}" "${COMPOSE_PROJECT_NAME:-}" "$$ $(date +%s)")
    printf '%s\n' "$record" >"$STATE/last"
    start 9>&- || {
        local status=$?
        rm "$STATE/last"
        take_down
        exit "$status"
    }
    exec 9>&-
}

any_is_live() { is_live || (use_last_start && is_live); }

replaces_a_live_run() {
    any_is_live || return 1
    [[ ${FORCE:-} == 1 ]] || refuse "A run is live. \`make logs\` follows it and \`make down\` stops it." \
        "FORCE=1 stops it, with a checkpoint, and then starts this one."
}

# Takes our own start down, and not one that has replaced it meanwhile. The terminal may be gone by now.
end() {
    trap '' HUP
    exec 9>"$STATE/lock"
    flock 9
    [[ $(cat "$STATE/last" 2>/dev/null) != "$record" ]] || take_down 2>&1 | { cat >&2 || cat >/dev/null; }
}

# Whether the last start has got as far as its run's folder, which until then tells of an earlier one.
has_begun() { [[ -n ${run_dir:-} && -f $STATE/last && $run_dir/status.json -nt $STATE/last ]]; }

need_begun() {
    has_begun || refuse "No run has begun from this folder: the last start was refused, or is still being checked."
}

read_needs() {
    needs=$(ask_needs)
    run_dir=$(sed -n 's/^run //p' <<<"$needs")
}

use_last_start() {
    run_dir=
    if [[ -f $STATE/last ]]; then
        for name in mode device run_dir DRAFTLINE COMPOSE_PROJECT_NAME; do
            IFS= read -r "${name?}"
        done <"$STATE/last"
        if [[ -n $COMPOSE_PROJECT_NAME ]]; then export COMPOSE_PROJECT_NAME; else unset COMPOSE_PROJECT_NAME; fi
    fi
    use_mode
}

advise() {
    needs=$(ask_needs) && plan "$@"
}

clear_last_start() {
    (use_last_start && take_down)
    rm -f "$STATE/last"
}

use_mode() {
    # shellcheck source=scripts/stack/docker.sh
    if [[ $mode == docker ]]; then source scripts/stack/docker.sh; else source scripts/stack/local.sh; fi
}

command=$1 monitor_port=${MONITOR_PORT:-8600}
[[ $monitor_port =~ ^[0-9]+$ ]] || refuse "MONITOR_PORT is \`$monitor_port\`. Give a number."
if [[ -n ${HOST:-} || $command == deploy ]]; then
    # shellcheck source=scripts/stack/remote.sh
    source scripts/stack/remote.sh
    if [[ $command == deploy ]]; then deploy; else run_remotely "$command"; fi
    exit
fi
# shellcheck source=scripts/stack/settings.sh
source scripts/stack/settings.sh
use_mode

case $command in
build)
    build
    ;;
doctor)
    check_host
    build
    read_needs
    doctor
    ;;
test-run)
    check_host
    # A new folder each time: it starts clean, deletes nothing, and can't be a real run's.
    given=("${overrides[@]}")
    overrides=(data.max_samples=100 train.epochs=1 train.min_steps=24 drafter.init_optional=true "${given[@]}" "run.dir=runs/test/$(date +%Y%m%d-%H%M%S)")
    begin
    trap end EXIT
    trap 'exit 1' INT TERM HUP PIPE
    follow
    overrides=("${given[@]}") CONFIG=$full_config
    echo
    (advise --from "$run_dir") || say "The test run has passed all the same."
    ;;
plan)
    check_host
    build
    advise
    ;;
train)
    check_host
    begin
    say "Started. It goes on if you press Ctrl-C or close the terminal; \`make down\` stops it."
    trap 'say "The run goes on. \`make logs\` follows it again."; exit 130' INT
    status=0
    follow || status=$?
    is_live || end
    exit "$status"
    ;;
export)
    check_host
    build
    read_needs
    with_arguments
    ;;
regenerate | extract | evaluate | bench | serve)
    check_host
    if any_is_live; then refuse "A run is live, and this needs its GPUs. \`make down\` stops it."; fi
    mkdir -p "$STATE"
    exec 8>"$STATE/batch"
    flock -n 8 || refuse "$BATCH"
    build
    read_needs
    if [[ $command == evaluate ]]; then with_arguments; else on_every_gpu "${command/serve/serve-drafter}"; fi
    ;;
down)
    mkdir -p "$STATE"
    exec 9>"$STATE/lock"
    flock -n 9 || { say "Waiting for a start or a stop that is under way." && flock 9; }
    use_last_start
    [[ $mode != docker || ! -f $STATE/last ]] || check_docker
    take_down
    ;;
logs | status | monitor)
    use_last_start
    "show_$command"
    ;;
esac
