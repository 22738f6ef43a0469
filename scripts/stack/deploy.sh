# shellcheck shell=bash disable=SC2153,SC2154
# `make deploy` copies a list of files to HOST. What is not listed here stays on this machine.

readonly OWN_FILES=(Makefile Dockerfile LICENSE README.md CHANGELOG.md CONTRIBUTING.md pyproject.toml constraints.txt
    docker-compose.yml .dockerignore .env.example .gitignore)
readonly OWN_FOLDERS=(src scripts docker configs docs tests benchmarks .ci .github)
# Where git can't tell which files in those folders are the project's, these patterns do.
readonly OWN_PATTERNS=('*.py' '*.sh' 'docs/*.md' 'docs/*.png' 'src/*.jinja' 'src/draftline/py.typed'
    'src/draftline/data/sample/*.jsonl'
    'src/draftline/monitor/page/*.js' 'src/draftline/monitor/page/*.css' 'src/draftline/monitor/page/*.html'
    'src/draftline/monitor/page/*/LICENSE' 'docker/compose.*.yml' 'docker/requirements-*.txt' 'tests/released/*.tar.xz'
    'configs/qwen3.6-27b.yaml' 'configs/qwen3.6-27b-test.yaml' 'configs/smollm2-cpu.yaml' 'benchmarks/race.yaml'
    'benchmarks/middle.yaml' '.ci/run' '.github/workflows/*.yml')
readonly PARCEL=.draftline-parcel # It holds the list of the project's files, .env and the config, on their way.

is_checkout() { git ls-files --error-unmatch Makefile &>/dev/null; }

files_in_own_folders() {
    local pattern tests=()
    for pattern in "${OWN_PATTERNS[@]}"; do tests+=(-o -path "$pattern"); done
    if is_checkout; then
        git ls-files -z -- "${OWN_FOLDERS[@]}"
    else
        find "${OWN_FOLDERS[@]}" -type f \( "${tests[@]:1}" \) -print0 2>/dev/null || true # A folder may be missing.
    fi
}

own_files() {
    local name
    { printf '%s\0' "${OWN_FILES[@]}" && files_in_own_folders; } | while IFS= read -rd '' name; do
        if [[ -f $name && $name != */.env* ]]; then printf '%s\0' "$name"; fi
    done
}

# Prints the config's place in the project. One from outside the project goes to its top folder.
config_place() {
    local path
    path=$(cd -P -- "$(dirname -- "$1")" && pwd)/${1##*/}
    if [[ $path == "$PWD"/* ]]; then echo "${path#"$PWD"/}"; else echo "${path##*/}"; fi
}

# This runs on the host, in the project's folder, and reads the archive. It removes the files that an earlier deploy
# has copied and this one has not, and any other file in src/, which would become a part of the package.
unpack() {
    set -euo pipefail
    parcel=$1 state=$2 config=$3
    if [[ -n $(ls -A) && ! -d src/draftline ]]; then
        echo "draftline: That folder holds something else. Choose another REMOTE_DIR." >&2
        exit 2
    fi
    trap 'rm -rf -- "$parcel"' EXIT
    tar -xzf - --no-same-owner
    [[ -z $config ]] || install -D -m "$(stat -c %a "$parcel/config")" -- "$parcel/config" "$config"
    if [[ -f $parcel/env && ! -e .env ]]; then
        install -m 600 "$parcel/env" .env
    elif [[ -f $parcel/env ]] && ! cmp -s "$parcel/env" .env; then
        echo "draftline: The .env there differs from yours, and was kept." >&2
    fi
    mkdir -p "$state" && touch "$state/deployed"
    { cat "$state/deployed" && find src -type f ! -name '*.pyc' -print0; } | sort -zu |
        comm -z23 - <(printf '%s\0' "$config" | sort -z - "$parcel/files") | xargs -0r rm -fv --
    mv "$parcel/files" "$state/deployed"
}

# shellcheck disable=SC2029
deploy() {
    local config place='' copied="the project's own files" next="make test-run HOST=$HOST${PORT:+ PORT=$PORT}" untracked
    # shellcheck source=scripts/stack/env.sh
    config=$(source scripts/stack/env.sh && { [[ ! -f .env ]] || read_env .env; } && echo "${CONFIG:-}")
    config=${config/#\~\//$HOME/}
    scratch=$(mktemp -d)
    trap 'rm -rf -- "$scratch"' EXIT
    mkdir -m 700 "$scratch/$PARCEL"
    own_files >"$scratch/$PARCEL/files"
    [[ ! -e data ]] || copied+=", data/"
    [[ ! -f .env ]] || { install -m 600 .env "$scratch/$PARCEL/env" && copied+=", .env"; }
    if [[ -f $config ]]; then
        cp -- "$config" "$scratch/$PARCEL/config"
        place=$(config_place "$config") && copied+=" and $place" next+=" CONFIG=$(printf %q "$place")"
    elif [[ -n $config ]]; then
        say "CONFIG is $config, which is not a file here, so the host needs its own."
    fi
    { cat "$scratch/$PARCEL/files" && { [[ ! -e data ]] || find data -name '.env*' -prune -o -print0; }; } >"$scratch/list"
    (cd "$scratch" && find "$PARCEL" -print0) >"$scratch/parcel"
    COPYFILE_DISABLE=1 tar -cz --no-recursion --null -T "$scratch/list" -C "$scratch" -T "$scratch/parcel" |
        ssh "${options[@]}" "$HOST" "mkdir -p -- $there && cd -- $there &&
            bash -c $(quote "$(declare -f unpack); unpack \"\$@\"") - $PARCEL $STATE $(quote "$place")"
    say "Copied $copied to $HOST:$folder, and nothing else."
    if is_checkout && untracked=$(git ls-files --others --exclude-standard -- "${OWN_FOLDERS[@]}" | grep -vxF -- "$place"); then
        say "These were left out, because git does not track them: ${untracked//$'\n'/, }"
    fi
    say "Next: $next"
}
