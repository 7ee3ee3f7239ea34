# Slotstream on AWS GPU nodes. From the root of the checkout:
#
#   ray up deploy/cluster.yaml
#
# This file passes Ray's schema check, but has never been launched. See docs/deployment.md.
cluster_name: slotstream
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# Each node has one L4 GPU with 24 GB.
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &gpu_node
      InstanceType: g6.2xlarge
      # Ray's default image is too old. Any will do that has apt, Python 3.11 or later and an
      # NVIDIA driver. To look this one up, you and the head's role need ssm:GetParameters.
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs:
            VolumeSize: 256
  worker:
    # Ray adds a worker for each replica that waits for a GPU.
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config: *gpu_node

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
head_setup_commands:
  - ~/.slotstream/venv/bin/pip install --quiet boto3
worker_setup_commands: []

# Debian's Redis package takes port 6379, which is also Ray's default.
head_start_ray_commands:
  - bash ~/slotstream/deploy/start-ray.sh --head --port=6380 --include-dashboard=false
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - bash ~/slotstream/deploy/start-service.sh
worker_start_ray_commands:
  - bash ~/slotstream/deploy/start-ray.sh --address=$RAY_HEAD_IP:6380
