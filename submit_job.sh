#!/bin/bash
# Titan-OELLM's launcher, as its users know it. `bash submit_job.sh --help` lists the variables.
root=$(dirname "$(readlink -f "$0")")
for oellm in "$root/.venv/bin/oellm" "$root/.venv-login/bin/oellm" "$(command -v oellm)"; do
    [ -x "$oellm" ] && exec "$oellm" submit_job "$@"
done
make --no-print-directory -C "$root" login >&2 && exec "$root/.venv-login/bin/oellm" submit_job "$@"
