# shellcheck shell=bash

# Reads .env as Compose does, and never as code. The environment and make's command line override it.
read_env() {
    local line name value
    while IFS= read -r line || [[ -n $line ]]; do
        line=${line#$'\xef\xbb\xbf'}
        [[ $line =~ ^[[:space:]]*(#|$) ]] && continue
        [[ $line =~ ^[[:space:]]*(export[[:space:]]+)?([A-Za-z_][A-Za-z0-9_]*)[[:space:]]*=[[:space:]]*(.*)$ ]] ||
            refuse "$1 has a line that is not NAME=VALUE."
        name=${BASH_REMATCH[2]} value=${BASH_REMATCH[3]}
        if [[ $value =~ ^\"([^\"]*)\" || $value =~ ^\'([^\']*)\' ]]; then
            value=${BASH_REMATCH[1]}
        else
            value=${value%%[[:space:]]#*} && value=${value%"${value##*[![:space:]]}"}
        fi
        [[ -n ${!name:-} || -z $value ]] || export "$name=$value"
    done < <(tr '\r' '\n' <"$1")
}
