#!/usr/bin/env bash
# Runs Redis with the given config file for as long as this node is Ray's head, and starts it
# again if it ends. `ray down` only stops Ray, so this is what stops Redis.
set -euo pipefail
ray_pid=$(pgrep --newest --uid "$UID" --exact gcs_server)
redis_pid=

while kill -0 "$ray_pid" 2>/dev/null; do
  if ! kill -0 "$redis_pid" 2>/dev/null; then
    redis-server "$1" &
    redis_pid=$!
  fi
  sleep 1
done
kill "$redis_pid"
