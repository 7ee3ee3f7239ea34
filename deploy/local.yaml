# Slotstream on machines of your own, which you can reach by SSH. Fill in the addresses, the user
# and the key. Then, from the root of the checkout:
#
#   ray up deploy/local.yaml
cluster_name: slotstream

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: []

auth:
  ssh_user: ubuntu
  # The head node gets a copy, with which it sets up the workers.
  ssh_private_key: ~/.ssh/id_ed25519

# Listed one by one: Ray reads every file under a mount, and the checkout holds .venv.
file_mounts:
  ~/slotstream/cache_daemon: cache_daemon
  ~/slotstream/decoder_svc: decoder_svc
  ~/slotstream/deploy: deploy
  ~/slotstream/encoder_svc: encoder_svc
  ~/slotstream/model_runtime: model_runtime
  ~/slotstream/protos: protos
  ~/slotstream/slotstream: slotstream
  ~/slotstream/LICENSE: LICENSE
  ~/slotstream/README.md: README.md
  ~/slotstream/constraints.txt: constraints.txt
  ~/slotstream/pyproject.toml: pyproject.toml
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - bash ~/slotstream/deploy/setup.sh
head_setup_commands: []
worker_setup_commands: []

# Debian's Redis package takes port 6379, which is also Ray's default.
head_start_ray_commands:
  # Ray's newer autoscaler counts the head as one of the workers, and so leaves a machine out.
  - RAY_enable_autoscaler_v2=0
    bash ~/slotstream/deploy/start-ray.sh --head --port=6380 --include-dashboard=false
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - bash ~/slotstream/deploy/start-service.sh
worker_start_ray_commands:
  - bash ~/slotstream/deploy/start-ray.sh --address=$RAY_HEAD_IP:6380
