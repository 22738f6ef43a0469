#!/bin/sh
# `make` starts a container as the calling user. Plain `docker compose` can't tell who that is, and starts it as
# root: it then becomes the owner of the config, and hands over the empty folders that Docker has just made.
set -eu
if [ -z "${RUN_AS:-}" ] && [ "$(id -u)" = 0 ] && [ -e /etc/draftline/job.yaml ]; then
    owner=$(stat -c %u:%g /etc/draftline/job.yaml)
    find "$HOME" "$HF_HOME" "$DRAFTLINE_RUNS_DIR" -maxdepth 0 -empty -user root -exec chown "$owner" {} +
    exec setpriv --reuid "${owner%:*}" --regid "${owner#*:}" --clear-groups "$@"
fi
exec "$@"
