# Slotstream on AWS GPU nodes. Fill in the two marked values. Then, from the root of the checkout:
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
  # Ray writes these rules only when it creates the group. To change them, change its name too.
  security_group:
    GroupName: slotstream
    IpPermissions:
      - IpProtocol: tcp
        FromPort: 50051
        ToPort: 50051
        IpRanges: &clients
          - CidrIp: 192.0.2.0/24 # FILL IN: the addresses of your clients
      - IpProtocol: tcp
        FromPort: 8000
        ToPort: 8000
        IpRanges: *clients

auth:
  ssh_user: ubuntu

# Each node has one L4 GPU with 24 GB.
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &gpu_node
      InstanceType: g6.2xlarge
      # Ray's default image is too old. Any will do that has apt, Python 3.11 or later and NVIDIA's
      # driver 580 or later. It must be a plain id, since the head's role cannot look one up:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text --name \
      #     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: ami-00000000000000000 # FILL IN
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs:
            VolumeSize: 256
  worker:
    # Ray adds a worker for each replica that waits for a GPU, and each gateway that waits for a
    # node. Different models share a GPU unless min_workers gives them more from the start.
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
  - bash ~/slotstream/deploy/start-service.sh --device cuda
worker_start_ray_commands:
  - bash ~/slotstream/deploy/start-ray.sh --address=$RAY_HEAD_IP:6380
