#!/bin/sh
# install.sh VENV cuda|cpu: installs the hashed lock. The Dockerfile and `make ... DOCKER=0` both use this.
set -eu
venv=$1 device=$2 here=$(dirname "$0") python=${PYTHON:-python3}

"$python" -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' || {
    echo "draftline: The lock is for Python 3.11 and 3.12, and $python is another. Name one with PYTHON=." >&2
    exit 2
}
"$python" -m venv "$venv"
# DeepSpeed is used with torch's own optimizer, so none of its extensions is built.
DS_BUILD_OPS=0 "$venv/bin/pip" install --progress-bar off --require-hashes --no-deps \
    --requirement "$here/requirements-$device.txt"
if [ "$device" = cpu ]; then  # by version and not by hash, so that a small CPU build can be chosen
    "$venv/bin/pip" install --progress-bar off torch==2.13.0
else
    "$here/kernels.sh" "$venv"
fi
