# shellcheck shell=bash disable=SC2154
# Mounts the paths that the package has listed. Only the host can see whether they exist, and where their links lead.
# The same file gives Compose what it can't work out itself: the lists of GPUs, and the names of NCCL's variables.

# bind SOURCE TARGET READ_ONLY prints an entry of Compose's `volumes`, unless docker-compose.yml covers the target.
bind() {
    local source=${1//\'/\'\'} target=${2//\'/\'\'}
    [[ $2/ != "$RUNS_DIR"/* && ($3 == false || $2/ != "$DATA_DIR"/*) ]] || return 0
    printf "  {type: bind, source: '%s', target: '%s', read_only: %s},\n" "${source//\$/\$\$}" "${target//\$/\$\$}" "$3"
}

# A path is mounted under its own name, and so is what it links to. A Hub snapshot is a folder of links.
bind_with_links() {
    local path=$1 read_only=$2 real link
    real=$(realpath -qe -- "$path") || return 0
    bind "$real" "$real" "$read_only"
    bind "$real" "$(realpath --no-symlinks -- "$path")" "$read_only"
    [[ $read_only == true ]] || return 0
    while IFS= read -r link; do bind "$link" "$link" true; done < <(find "$real" -maxdepth 1 -type l -exec realpath -qe {} +)
}

# Prints a service's reservation for a list such as 0,1. Under CDI, each GPU must be an entry of its own.
reservation() {
    [[ $device == cuda ]] || return 0
    [[ $1 =~ ^[0-9]+(,[0-9]+)*$ ]] || refuse "\`$1\` is not a list of GPUs. Give nvidia-smi's numbers, such as 0,1."
    echo "deploy: {resources: {reservations: {devices: !override [" \
        "{driver: nvidia, device_ids: ['${1//,/\', \'}'], capabilities: [gpu]}]}}}"
}

write_mounts() {
    local path entries server_devices trainer_devices variables=("${!NCCL_@}" "${!TORCH_NCCL_@}")
    server_devices=$(reservation "$SERVER_GPUS") && trainer_devices=$(reservation "$TRAINER_GPUS") || exit
    export VOLUME_SIZE=$volume_size
    mkdir -p -- "$RUNS_DIR" "$DATA_DIR" "$MODEL_CACHE" "$WORK_CACHE"
    [[ $command == plan ]] || mkdir -p -- "${write_paths[@]}" || refuse "A folder that the config names can't be made."
    entries=$({
        for path in "${read_paths[@]}"; do bind_with_links "$path" true; done
        for path in "${write_paths[@]}"; do bind_with_links "$path" false; done
        if [[ -L $MODEL_CACHE/hub ]]; then path=$(realpath -- "$MODEL_CACHE/hub") && bind "$path" "$path" false; fi
    } | sort -u)
    cat >"$STATE/mounts.yml" <<YAML
x-mounts: &mounts [
$entries
  ]
x-variables: &variables [$(IFS=, && echo "${variables[*]}")]
services:
  server: {volumes: *mounts, environment: *variables, $service_options, $server_devices}
  trainer: {volumes: *mounts, environment: *variables, $service_options, $trainer_devices}
YAML
}
