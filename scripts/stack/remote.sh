# shellcheck shell=bash
# With HOST=user@host, a target runs in the copy of the project that `make deploy` has put there.

[[ -n ${HOST:-} ]] || refuse "Name the host: make deploy HOST=user@host. Add PORT=2222 if ssh is not on port 22."
[[ $HOST != -* ]] || refuse "HOST is \`$HOST\`. Give user@host, or a name from your ssh config."
[[ ${PORT:-22} =~ ^[0-9]+$ ]] || refuse "PORT is \`$PORT\`. Give ssh's port as a number."
read -ra options <<<"${SSH_FLAGS:-}"
options+=(-o ConnectTimeout=15 -o ServerAliveInterval=30 ${PORT:+-p "$PORT"})

quote() { printf "'%s'" "${1//\'/\'\\\'\'}"; }
folder=${REMOTE_DIR:-draftline}
there=$(quote "${folder#\~/}")

# shellcheck disable=SC2029
run_remotely() {
    local name words=$1
    for name in ${GIVEN:-}; do # GIVEN names the variables on make's command line.
        case $name in
        HOST | PORT | SSH_FLAGS | REMOTE_DIR) ;;
        HF_TOKEN | *_API_KEY) refuse "$name would show in the host's list of processes. Put it in .env there." ;;
        *) words+=" $(quote "$name=${!name}")" ;;
        esac
    done
    [[ $1 != monitor ]] || options+=(-L "127.0.0.1:$monitor_port:127.0.0.1:$monitor_port")
    [[ ! -t 0 || ! -t 1 ]] || options+=(-t) # With a terminal, Ctrl-C reaches the host.
    ssh "${options[@]}" "$HOST" "cd -- $there 2>/dev/null || { echo 'draftline: The project is not there. Run make deploy first.' >&2; exit 2; }
        exec make --no-print-directory $words"
}
