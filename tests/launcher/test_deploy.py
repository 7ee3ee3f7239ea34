"""The files in deploy/. The one for AWS is only read."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import redis
import yaml
from huggingface_hub.constants import HF_HUB_CACHE

from model_runtime.machine import cache_folder
from slotstream import Client, SlotstreamError
from slotstream.settings_loader import load_settings
from tests.support.processes import (
    MODEL,
    ROOT,
    SPEECH,
    assert_sound,
    eventually,
    living,
    long_recording,
    transcribe,
)

SSHD = "/usr/sbin/sshd"
BRIDGE, HEAD, WORKER = "10.77.0.1", "10.77.0.10", "10.77.0.11"
RAY = Path(sysconfig.get_path("scripts"), "ray")
CHECK_SCHEMA = """
import sys, yaml
from ray.autoscaler._private import util
for path in sys.argv[1:]:
    util.validate_config(util.prepare_config(yaml.safe_load(open(path))))
"""


def read(name):
    return yaml.safe_load((ROOT / "deploy" / name).read_text())


def test_both_files_pass_rays_schema_check():
    files = ["deploy/cluster.yaml", "deploy/local.yaml"]
    subprocess.run([sys.executable, "-c", CHECK_SCHEMA, *files], cwd=ROOT, check=True)


def test_aws_runs_the_commands_that_the_local_file_is_tested_with():
    aws, local = read("cluster.yaml"), read("local.yaml")
    for key in "file_mounts", "setup_commands", "worker_start_ray_commands":
        assert aws[key] == local[key]
    (start_ray, start_service), tested = (each["head_start_ray_commands"] for each in (aws, local))
    assert tested[0].endswith(start_ray)
    assert start_service == f"{tested[1]} --device cuda"  # Its GPU nodes may be still to come.


def test_on_aws_clients_reach_both_ports_and_the_head_can_launch_workers():
    aws = read("cluster.yaml")
    # The schema lets any key through here.
    assert set(aws["provider"]) == {"type", "region", "cache_stopped_nodes", "security_group"}
    rules = aws["provider"]["security_group"]["IpPermissions"]
    assert [(rule["FromPort"], rule["ToPort"]) for rule in rules] == [(50051,) * 2, (8000,) * 2]
    assert "0.0.0.0/0" not in str(rules)
    # The role that Ray gives the head may not read SSM's parameters.
    for kind in aws["available_node_types"].values():
        assert kind["node_config"]["ImageId"].startswith("ami-")


def test_the_deployed_settings_cannot_be_served_without_keys():
    path = ROOT / "deploy" / "slotstream.yaml"
    assert load_settings(path, api_keys="key").host == "0.0.0.0"
    with pytest.raises(Exception, match="would let anyone in"):
        load_settings(path)


def make_node_home(home):
    """Its environment already has the dependencies, since no package index is in reach."""
    environment = home / ".slotstream" / "venv"
    venv.create(environment, symlinks=True)
    [packages] = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    for name, module in (("pip", "pip._internal.cli.main"), ("ray", "ray.scripts.scripts")):
        script = environment / "bin" / name
        script.write_text(f"#!{environment}/bin/python\nfrom {module} import main\nexit(main())\n")
        script.chmod(0o755)


def start_node(folder, address, variables):
    """An sshd with a home, processes and a network of its own, joined to the test's bridge."""
    number = address.rpartition(".")[2]
    make_node_home(home := folder / f"home{number}")
    (home / "tmp").mkdir()
    users = Path("/etc/passwd").read_text()  # ssh looks there for `~`.
    (home / "passwd").write_text(users.replace(":/root:", f":{home}:"))
    given = " ".join(f"{name}={value}" for name, value in (variables | {"HOME": home}).items())
    (config := folder / f"sshd{number}").write_text(
        f"ListenAddress {address}\nHostKey {folder}/host_key\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user_key.pub\nPasswordAuthentication no\nUsePAM no\n"
        f"SetEnv {given}\n"
    )
    # Ray finds a node's address by its default route, which ends at the bridge.
    script = f"""
        ip netns add node{number}
        ip link add out{number} type veth peer name eth0 netns node{number}
        ip link set out{number} master lan up
        ip -n node{number} address add {address}/24 dev eth0
        for link in lo eth0; do ip -n node{number} link set $link up; done
        ip -n node{number} route add default via {BRIDGE}
        exec ip netns exec node{number} unshare --pid --fork --kill-child --mount-proc bash -c \\
            'mount --bind {home}/tmp {folder}/tmp && mount --bind {home}/passwd /etc/passwd &&
            {SSHD} -D -e -f {config}; exit'
    """
    return subprocess.Popen(["bash", "-ec", script])


@pytest.fixture
def machines():
    """A head and a worker, and the cluster file that names them."""
    if os.geteuid() or not all(map(shutil.which, (SSHD, "ssh", "rsync", "redis-server"))):
        pytest.skip("needs root, sshd, ssh, rsync and redis-server")
    folder = Path(tempfile.mkdtemp())
    (folder / "tmp").mkdir()
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True)
    variables = {
        "RAY_TMPDIR": folder / "tmp",
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_gcs_rpc_server_reconnect_timeout_s": 10,
        "HF_HUB_OFFLINE": 1,
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "XDG_CACHE_HOME": cache_folder().parent,
        "PIP_NO_INDEX": 1,
        "PIP_NO_BUILD_ISOLATION": 0,  # Which, to pip, means yes.
        "SLOTSTREAM_MODEL": MODEL,
        "SLOTSTREAM_REPLICAS": 2,
        "SLOTSTREAM_COMPILE": 0,
        "SLOTSTREAM_NODE_TIMEOUT": 180,
    }
    # In the test's own namespaces only.
    network = f"ip link add lan type bridge && ip address add {BRIDGE}/24 dev lan"
    set_up = f"mount -t tmpfs run /run && mkdir /run/sshd && {network} && ip link set lan up"
    subprocess.run(set_up, shell=True, check=True)
    nodes = [start_node(folder, address, variables) for address in (HEAD, WORKER)]
    config = read("local.yaml")
    config["provider"] |= {"head_ip": HEAD, "worker_ips": [WORKER]}
    config["auth"] = {"ssh_user": "root", "ssh_private_key": str(folder / "user_key")}
    (folder / "local.yaml").write_text(yaml.safe_dump(config))
    (folder / "operator").mkdir()
    environment = os.environ | {name: str(value) for name, value in variables.items()}

    def ray(command, *arguments):
        run = subprocess.run(
            [RAY, command, folder / "local.yaml", *arguments],
            cwd=ROOT,
            env=environment | {"HOME": str(folder / "operator")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert run.returncode == 0, run.stdout
        return run.stdout

    yield ray, folder / "home10" / ".slotstream"
    for node in nodes:
        node.kill()


@pytest.mark.slow
@pytest.mark.isolated
def test_ray_up_puts_a_replica_on_each_machine_and_ray_down_cleans_up(machines):
    ray, state = machines
    output = ray("up", "--yes")
    keys = {name: (state / name).read_text().strip() for name in ("api-key", "admin-key")}
    client, admin = (Client(f"{HEAD}:50051", api_key=key) for key in keys.values())
    assert "morning train" in client.transcribe(SPEECH).text
    assert_sound(client, admin, transcribe(client))
    logs = state.parent.glob("tmp/ray/session_2*/logs/monitor.*")
    assert "nodes have joined; going on" not in output, [log.read_text()[-3000:] for log in logs]
    status = ray("exec", "slotstream status")
    assert set(re.findall(r"whisper-tiny/\d +ready +(\S+)", status)) == {HEAD, WORKER}, status
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client.transcribe, map(long_recording, [1, 2] * 4)))
    assert all(replica.decoder.steps for replica in admin.stats().replicas)
    assert list(state.glob("venv/lib/python*/site-packages/slotstream/cli/serve.py"))

    with pytest.raises(SlotstreamError, match="key"):
        Client(f"{HEAD}:50051").transcribe(SPEECH)
    with pytest.raises(redis.AuthenticationError):
        redis.Redis(HEAD, 6381).ping()
    secrets = [*keys.values(), (state / "redis-password").read_text().strip()]
    visible = output + " ".join(word for process in living() for word in process.cmdline())
    assert not [secret for secret in secrets if secret in visible]
    assert not [path for path in state.iterdir() if path.is_file() and path.stat().st_mode & 0o077]

    ray("down", "--yes")
    key = state.parents[1] / "user_key"  # `ray down` does not visit a listed worker.
    ssh = ["ssh", "-i", key, "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", WORKER]
    subprocess.run([*ssh, "~/.slotstream/venv/bin/ray stop --force"], check=True)
    eventually(lambda: all("sshd" in " ".join(process.cmdline()) for process in living()), 30)
    assert not list(Path("/dev/shm").iterdir())
