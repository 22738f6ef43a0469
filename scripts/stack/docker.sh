# shellcheck shell=bash disable=SC2154
# The steps of stack.sh in containers. Docker's own state and Compose's labels say what is running.

project=${COMPOSE_PROJECT_NAME:-draftline}
RUN_AS=$(id -u):$(id -g)
read -ra groups <<<"$(id -G)"
service_options="group_add: [$(IFS=, && echo "${groups[*]}")]"
monitor_network=(--network host) monitor_host=127.0.0.1
engine=$(docker info --format '{{.SecurityOptions}} {{.Runtimes}}' 2>/dev/null) || engine= # empty if none answers
# In rootless Docker, a container's root is the calling user, it can't raise a limit, and its host is not the machine.
if [[ $engine == *rootless* ]]; then
    RUN_AS=0:0 groups=(0) service_options='ulimits: !reset {}'
    monitor_network=(--publish "127.0.0.1:$monitor_port:$monitor_port") monitor_host=0.0.0.0
fi
export RUN_AS
network=(--network none) compose_files=()

compose() {
    local files=(docker-compose.yml "${compose_files[@]}")
    [[ $device == cuda ]] || files+=(docker/compose.cpu.yml)
    [[ ! -f docker-compose.override.yml ]] || files+=(docker-compose.override.yml)
    SET=${service_overrides:-} docker compose "${files[@]/#/--file=}" --ansi never "$@"
}

containers() { docker ps --quiet --filter "label=com.docker.compose.project=$project" "$@" 2>/dev/null; }
trainers() { containers --filter label=com.docker.compose.service=trainer --filter label=com.docker.compose.oneoff=False "$@"; }
project_label() { docker inspect --format "{{index .Config.Labels \"com.docker.compose.project.$2\"}}" "$1"; }
is_live() { [[ -n $(trainers) ]]; }

# A plain `docker compose up` does not use the file of mounts.
started_by_make() { [[ $(project_label "$1" config_files) == *"$STATE/mounts.yml"* ]]; }

has_toolkit() { command -v nvidia-container-runtime-hook nvidia-ctk >/dev/null || [[ $engine == *nvidia* ]]; }
can_use_gpus() { has_gpu && has_toolkit; }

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
    [[ $device == cpu ]] || has_toolkit ||
        refuse "Docker can't reach the GPUs: install the NVIDIA Container Toolkit. Or use \`make $command DOCKER=0\`."
}

build() {
    local flags base=${BASE:-}
    [[ $command != build ]] || check_docker
    # From version 23 on, Docker's client needs its buildx plugin for any build with BuildKit, even to show this help.
    DOCKER_BUILDKIT=1 docker build --help &>/dev/null ||
        refuse "Docker's buildx plugin is missing or broken. Install docker-buildx-plugin, or Ubuntu's docker-buildx." \
            "Or use \`make $command DOCKER=0\`."
    read -ra flags <<<"${BUILD_FLAGS:-}"
    if [[ $device == cpu ]]; then
        [[ ${PIP_EXTRA_INDEX_URL:-} != *@* ]] || refuse "PIP_EXTRA_INDEX_URL has a password, which the image would keep."
        flags+=(--build-arg PIP_EXTRA_INDEX_URL)
        base=${base:-ubuntu:24.04}
    fi
    flags+=(--tag "$project:$device" --build-arg "DEVICE=$device" ${base:+--build-arg "BASE=$base"})
    DOCKER_BUILDKIT=1 quietly "Building $project:$device: minutes the first time, and seconds after that." \
        docker build --progress plain "${flags[@]}" .
}

# Runs a container with no GPU and no secret, to read a config or a run's folder.
reader() {
    docker run --rm --init --pull never "${network[@]}" --user "$RUN_AS" "${groups[@]/#/--group-add=}" \
        --workdir "$PWD" --env DRAFTLINE_RUNS_DIR "$@"
}

ask() {
    local input=$CONFIG
    [[ $1 == resolve ]] || input=$run_dir
    [[ -e $input ]] || input= # Docker would make it, and root would own it.
    reader --volume "$PWD/src:$PWD/src:ro" --volume "$PWD/$STATE:$PWD/$STATE" ${input:+--volume "$input:$input:ro"} \
        --env={CONFIG,SET,ARGS,COMPOSE_PROJECT_NAME,DRAFTLINE_{DATA_DIR,RECORD,SERVER_GPUS,TRAINER_GPUS}} \
        --env "DRAFTLINE_HOST_HOME=$HOME" --env DRAFTLINE_VOLUME=/states \
        --entrypoint python3 "$project:$device" -c "$PYTHON_STEPS" "$@"
}

take_down() {
    local compose_files=() live folder ours=
    [[ -n $engine ]] && docker compose version &>/dev/null || return 0
    if live=$(trainers) && [[ -n $live ]]; then
        folder=$(project_label "$live" working_dir)
        [[ $folder -ef . || ! -d $folder ]] || refuse "The live run was started from $folder, and is stopped there." \
            "To run beside it, set another COMPOSE_PROJECT_NAME in .env."
        if started_by_make "$live" && [[ -f $STATE/last ]]; then ours=yes; fi
        say "Stopping the run. If it is training, it saves a checkpoint first."
    fi
    compose --progress quiet down --volumes --remove-orphans || return
    [[ -z $ours ]] || ask stopped
}

# If `make down` or another start has removed our container, whatever runs now is not ours to stop.
take_down_own_start() { if docker container inspect "$trainer" &>/dev/null; then take_down; fi; }

# shellcheck source=scripts/stack/mounts.sh
source scripts/stack/mounts.sh

run_in_container() {
    local compose_files=("$STATE/mounts.yml") ports=() service_options=$service_options
    [[ $command != tune ]] || service_options+=", network_mode: host" # The served model is on the host's loopback.
    write_mounts
    [[ $device == cpu || $command =~ ^(plan|compare)$ ]] || compose_files+=(docker/compose.doctor.yml) # It shows every GPU.
    [[ $command != serve ]] || ports=(--publish "127.0.0.1:$port:$port")
    compose --progress quiet run --rm --no-deps -T "${ports[@]}" trainer "${arguments[@]}" "$@" </dev/null
}

# The volume and the network are removed afterwards, unless another container still runs.
run_once() {
    local status=0
    run_in_container "$@" || status=$?
    [[ -n $(containers) ]] || take_down
    return "$status"
}

start() {
    local status=0
    ! is_live || need_force # A plain `docker compose up` may have started one during the build.
    take_down
    compose_files=("$STATE/mounts.yml")
    run_in_container && compose --progress quiet up --detach --no-build || status=$?
    if ((status != 0)); then
        take_down
        exit "$status"
    fi
    trainer=$(trainers --all)
}

# Compose announces an exit with a terminal's codes, even into a file, so they are removed.
follow_logs() { compose logs --follow | sed -u 's/^\r\x1b\[K//' || true; }

follow() {
    local status
    exec 8< <(docker wait "$trainer" 2>/dev/null) # It asks now, as `make down` may remove the container later.
    follow_logs
    read -r status <&8 || status=1
    if ((status == STOPPED)); then
        say "The run was stopped before the end."
    elif ((status != 0)); then
        say "The run ended with status $status. Its cause:"
        ask cause "$run_dir" "$start_time" || show_early_failure "$status"
    fi
    return "$status"
}

# A trainer that ends before its run has begun leaves only its exit status and its standard error.
show_early_failure() {
    if (($1 > 128)); then
        say "The trainer's container was killed. If no one did that, the kernel did, for want of RAM: see \`dmesg\`."
    else
        docker logs --tail 40 "$trainer" >/dev/null || true
    fi
}

show() {
    local existing look=("$command")
    [[ $command != monitor ]] || network=("${monitor_network[@]}") look+=(--host "$monitor_host" --port "$monitor_port")
    existing=$(trainers --all) || existing=
    if [[ -n $existing && $command == logs ]]; then
        follow_logs
    elif [[ -n $existing ]] && ! { started_by_make "$existing" && [[ -f $STATE/last ]]; }; then
        reader --volume "$RUNS_DIR:$RUNS_DIR:ro" "$(docker inspect --format '{{.Config.Image}}' "$existing")" "${look[@]}"
    else
        need_last_start
        ask "${look[@]}"
    fi
}
