#!/usr/bin/env bash
# Starts Redis and Slotstream on the head node, and returns when the service is warm. The
# arguments are further options of `slotstream serve`.
set -euo pipefail
deploy=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=deploy/env.sh
source "$deploy/env.sh"
state=~/.slotstream
redis_port=6381
umask 077

secret() { python -c 'import secrets; print(secrets.token_urlsafe(32))'; }

# Made once, so that clients' keys outlast a restart.
for name in api-key admin-key redis-password; do
  [ -s "$state/$name" ] || secret >"$state/$name"
done

node_ip=$(python -c 'import ray; print(ray.util.get_node_ip_address())')
cat >"$state/redis.conf" <<CONF
bind $node_ip
port $redis_port
requirepass "$(<"$state/redis-password")"
# The directory is rebuilt from the running service, so nothing is saved.
save ""
appendonly no
CONF
setsid --fork bash "$deploy/keep-redis.sh" "$state/redis.conf" \
  </dev/null >>"$state/redis.log" 2>&1
for _ in {1..100}; do
  redis-cli -h "$node_ip" -p "$redis_port" ping &>/dev/null && break
  sleep 0.1
done

# The autoscaler sets the workers up only now. Those that it always keeps are worth waiting for.
nodes=$(
  python - ~/ray_bootstrap_config.yaml <<'PYTHON'
import sys, yaml
kinds = yaml.safe_load(open(sys.argv[1]))["available_node_types"].values()
print(1 + sum(kind.get("min_workers", 0) for kind in kinds))
PYTHON
)

# Secrets go in the environment: other users can read a command line.
SLOTSTREAM_API_KEYS=$(<"$state/api-key") \
  SLOTSTREAM_ADMIN_KEY=$(<"$state/admin-key") \
  SLOTSTREAM_REDIS_URL="redis://:$(<"$state/redis-password")@$node_ip:$redis_port" \
  slotstream serve --config "$deploy/slotstream.yaml" --ray-address auto --detach \
  --min-nodes "$nodes" "$@"
echo "The keys are in $state/api-key and $state/admin-key on the head node."
