# shellcheck shell=bash disable=SC2154
# The steps of stack.sh, in containers.

project=${COMPOSE_PROJECT_NAME:-draftline}
image=$project:$device
RUN_AS=$(id -u):$(id -g)
read -ra groups <<<"$(id -G)"
extras="group_add: [$(IFS=, && echo "${groups[*]}")]"
monitor_network=(--network host) monitor_host=127.0.0.1
engine=$(docker info --format '{{.SecurityOptions}} {{.Runtimes}}' 2>/dev/null) || engine=  # empty if none answers
# In rootless Docker, a container's root is the calling user, it can't raise a limit, and its host is not the machine.
if [[ $engine == *rootless* ]]; then
    RUN_AS=0:0 groups=(0) extras='ulimits: !reset {}'
    monitor_network=(--publish "127.0.0.1:$monitor_port:$monitor_port") monitor_host=0.0.0.0
fi
export RUN_AS

# The image alone, with no network, to read a config or a run's folder.
reader() {
    docker run --rm --init "${network[@]}" --user "$RUN_AS" "${groups[@]/#/--group-add=}" --env DRAFTLINE_RUNS_DIR "$@"
}
network=(--network none)

compose() {
    local files=(docker-compose.yml "${more_files[@]}") quoted=("${overrides[@]//\'/\'\\\'\'}")
    [[ $device == cuda ]] || files+=(docker/compose.cpu.yml)
    [[ ! -f docker-compose.override.yml ]] || files+=(docker-compose.override.yml)
    SET=$(printf "'%s' " "${quoted[@]}") docker compose "${files[@]/#/--file=}" --ansi never "$@"
}
more_files=()

containers() { docker ps --quiet --filter "label=com.docker.compose.project=$project" "$@"; }
trainers() { containers --filter label=com.docker.compose.service=trainer --filter label=com.docker.compose.oneoff=False "$@"; }

check_docker() {
    local instead="With no Docker, \`make $command DOCKER=0\` does the same job with local processes." version
    command -v docker >/dev/null || refuse "Docker is not installed. $instead"
    [[ -n $engine ]] || refuse "Docker's engine is not running, or you may not use it: see \`docker info\`. $instead"
    version=$(docker compose version --short 2>/dev/null) || refuse "Docker's compose plugin is missing. $instead"
    printf '%s\n' 2.24.4 "${version#v}" | sort -VC || refuse "Compose $version is too old: 2.24.4 is needed. $instead"
}

check_host() {
    need_gpu
    check_docker
    [[ $device == cpu ]] || command -v nvidia-container-runtime-hook nvidia-ctk >/dev/null ||
        [[ $engine == *nvidia* ]] ||
        refuse "Docker can't reach the GPUs: install the NVIDIA Container Toolkit. Or use \`make $command DOCKER=0\`."
}

build() {
    local flags
    check_docker
    read -ra flags <<<"${BUILD_FLAGS:-}"
    if [[ $device == cpu ]]; then
        [[ ${PIP_EXTRA_INDEX_URL:-} != *@* ]] || refuse "PIP_EXTRA_INDEX_URL has a password, which the image would keep."
        flags+=(--build-arg PIP_EXTRA_INDEX_URL)
        BASE=${BASE:-ubuntu:24.04}
    fi
    flags+=(--tag "$image" --build-arg "DEVICE=$device" ${BASE:+--build-arg "BASE=$BASE"})
    DOCKER_BUILDKIT=1 quietly "Building $image: minutes the first time, and seconds after that." \
        docker build --progress plain "${flags[@]}" .
}

ask_needs() {
    reader --workdir "$PWD" --volume "$CONFIG:$CONFIG:ro" \
        --env DRAFTLINE_DATA_DIR --env DRAFTLINE_SERVER_GPUS --env DRAFTLINE_TRAINER_GPUS \
        --env "DRAFTLINE_HOST_HOME=$HOME" --env DRAFTLINE_VOLUME=/states "$image" needs "$CONFIG" "${overrides[@]}"
}

# One entry of a Compose file's `volumes`, unless the path is mounted already.
bind() {
    local source=$1 target=$2 read_only=$3 folder
    for folder in "$RUNS_DIR" "$([[ $read_only == false ]] || echo "$DATA_DIR")"; do
        [[ -z $folder || $target/ != "$folder"/* ]] || return 0
    done
    source=${source//\'/\'\'} target=${target//\'/\'\'}
    printf "  - {type: bind, source: '%s', target: '%s', read_only: %s}\n" \
        "${source//\$/\$\$}" "${target//\$/\$\$}" "$read_only"
}

# A path is mounted under its own name, and so is what it links to: a Hub snapshot is a folder of links.
binds() {
    local kind path real read_only link
    while IFS= read -r path; do
        kind=${path%% *} path=${path#* }
        [[ $kind == write || ($kind == read && -e $path) ]] || continue
        [[ $kind == read ]] || mkdir -p -- "$path" || refuse "Can't make $path."
        read_only=$([[ $kind == read ]] && echo true || echo false)
        real=$(realpath -- "$path")
        bind "$real" "$real" "$read_only"
        bind "$real" "$(realpath --no-symlinks -- "$path")" "$read_only"
        [[ $kind == write ]] || find "$real" -maxdepth 1 -type l -exec realpath -qe {} + | while IFS= read -r link; do
            bind "$link" "$link" true
        done
    done <<<"$needs"
    if [[ -L $MODEL_CACHE/hub ]]; then real=$(realpath -- "$MODEL_CACHE/hub") && bind "$real" "$real" false; fi
}

mount_needs() {
    local entries
    VOLUME_SIZE=$(sed -n 's/^volume //p' <<<"$needs") && export VOLUME_SIZE
    mkdir -p -- "$RUNS_DIR" "$DATA_DIR" "$MODEL_CACHE" "$WORK_CACHE"
    entries=$(binds | sort -u)
    printf 'x-mounts: &mounts%s\nservices:\n  server: {volumes: *mounts, %s}\n  trainer: {volumes: *mounts, %s}\n' \
        "$([[ -n $entries ]] && printf '\n%s' "$entries" || echo ' []')" "$extras" "$extras" >"$STATE/mounts.yml"
    more_files=("$STATE/mounts.yml")
}

is_live() { [[ -n $(trainers 2>/dev/null) ]]; }

take_down() {
    local more_files=() live folder
    [[ -n $engine ]] && docker compose version &>/dev/null || return 0
    if live=$(trainers) && [[ -n $live ]]; then
        folder=$(docker inspect --format '{{index .Config.Labels "com.docker.compose.project.working_dir"}}' "$live")
        [[ $folder -ef . || ! -d $folder ]] || refuse "The live run was started from $folder, and is stopped there." \
            "To run beside it, set another COMPOSE_PROJECT_NAME in .env."
        say "Stopping the run. If it is training, it saves a checkpoint first."
    fi
    compose --progress quiet down --volumes --remove-orphans || return
    if is_ours "$live" && has_begun; then
        look status
        [[ $(look status --json) != *'"state":"FAILED"'* ]]
    fi
}

# Whether make started this container, and not a plain `docker compose up`.
is_ours() { [[ -n $1 && $1 == "$(cat "$STATE/trainer" 2>/dev/null)" ]]; }

# One command of the package in a container of its own, after which nothing is left unless something else runs.
once() {
    local name=$1 status=0
    shift
    mount_needs
    local more_files=("${more_files[@]}")
    [[ $device == cpu || $name == plan ]] || more_files+=(docker/compose.doctor.yml)  # which shows it every GPU
    compose --progress quiet run --rm --no-deps -T "${published[@]}" trainer "$name" "$@" </dev/null || status=$?
    [[ $status == 0 && $name == doctor && $command != doctor ]] || [[ -n $(containers) ]] || take_down
    return "$status"
}

job=/etc/draftline/job.yaml published=()

doctor() { once doctor "$job" "${overrides[@]}" || exit; }
with_arguments() { once "$command" "${arguments[@]}"; }

on_every_gpu() {
    local port published=()
    [[ $1 == serve-drafter ]] || { once "$1" "$job" "${overrides[@]}"; return; }
    port=$(sed -n 's/^port //p' <<<"$needs")
    published=(--publish "127.0.0.1:$port:$port")
    once "$1" "$job" "${overrides[@]}" server.host=0.0.0.0
}

# It makes no folder, so it needs only those that are there.
plan() {
    needs=$(while IFS= read -r need; do [[ $need == 'write '* && ! -e ${need#* } ]] || printf '%s\n' "$need"; done <<<"$needs")
    once plan "$job" "${overrides[@]}" "$@"
}

start() {
    compose --progress quiet up --detach --no-build && trainer=$(trainers --all) && echo "$trainer" >"$STATE/trainer"
}

# Until both have ended. Compose announces an exit with a terminal's codes, even into a file.
follow_logs() { compose logs --follow | sed -u 's/^\r\x1b\[K//' || true; }

follow() {
    local status
    # The trainer's standard error holds its cause alone, which is the server's if that failed first.
    exec 7< <(docker logs --follow "$trainer" 2>&1 >/dev/null | tail -n 40) 8< <(docker wait "$trainer" 2>/dev/null)
    follow_logs
    read -r status <&8 || status=1
    ((status != 0)) || return 0
    say "The run ended with status $status. Its cause:"
    if ((status > 128)); then
        say "The trainer's container was killed. If no one did that, the kernel did, for want of RAM: see \`dmesg\`."
    else
        cat <&7 >&2
    fi
    return "$status"
}

# With no run_dir, the run is looked for under RUNS_DIR.
look() {
    local folder=${run_dir:-$RUNS_DIR}
    reader --volume "$folder:$folder:ro" "$image" "$@" ${run_dir:+"$run_dir"}
}

show_logs() { if [[ -n $(trainers --all 2>/dev/null) ]]; then follow_logs; else need_begun && look logs; fi; }

look_at_the_last_start() {
    local existing
    if existing=$(trainers --all 2>/dev/null) && [[ -n $existing ]] && ! is_ours "$existing"; then
        run_dir='' image=$(docker inspect --format '{{.Config.Image}}' "$existing")
    else
        need_begun
    fi
    look "$@"
}

show_status() { look_at_the_last_start status; }

show_monitor() {
    local network=("${monitor_network[@]}")
    look_at_the_last_start monitor --host "$monitor_host" --port "$monitor_port"
}
