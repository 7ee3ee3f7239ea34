#!/usr/bin/env bash
# Starts Ray on a node, in place of any that runs there. The arguments are those of `ray start`.
set -euo pipefail
# shellcheck source=deploy/env.sh
source "$(dirname "$0")/env.sh"

ray stop
ulimit -n "$(ulimit -Hn)"
# The autoscaler's shell sets this to 1, which every process on the node would inherit.
unset OMP_NUM_THREADS
# Keys and values never pass through Ray, so its object store can be small.
ray start --disable-usage-stats --object-store-memory=$((100 << 20)) "$@"
