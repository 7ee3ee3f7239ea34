"""The files in deploy/. The one for AWS is only read."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest
import redis
import yaml
from huggingface_hub.constants import HF_HUB_CACHE

from slotstream import Client, SlotstreamError
from slotstream.settings import load_settings
from tests.support.processes import (
    MODEL,
    ROOT,
    SPEECH,
    assert_sound,
    eventually,
    living,
    transcribe,
)

SSHD = "/usr/sbin/sshd"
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
    for key in (
        "file_mounts",
        "setup_commands",
        "head_start_ray_commands",
        "worker_start_ray_commands",
    ):
        assert aws[key] == local[key]
    # The schema lets any key through here.
    assert set(aws["provider"]) == {"type", "region", "cache_stopped_nodes"}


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


@pytest.fixture
def node():
    """An sshd on loopback, and the cluster file that names it."""
    if os.geteuid() or not all(map(shutil.which, (SSHD, "ssh", "rsync", "redis-server"))):
        pytest.skip("needs root, sshd, ssh, rsync and redis-server")
    folder = Path(tempfile.mkdtemp())
    home = folder / "home"
    make_node_home(home)
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True)
    variables = {
        "HOME": home,
        "RAY_TMPDIR": folder,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "HF_HUB_OFFLINE": 1,
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "PIP_NO_INDEX": 1,
        "PIP_NO_BUILD_ISOLATION": 0,  # Which, to pip, means yes.
        "SLOTSTREAM_MODEL": MODEL,
        "SLOTSTREAM_COMPILE": 0,
    }
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1\nHostKey {folder}/host_key\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user_key.pub\nPasswordAuthentication no\nUsePAM no\n"
        f"SetEnv {' '.join(f'{name}={value}' for name, value in variables.items())}\n"
    )
    # In this mount namespace only.
    subprocess.run("mount -t tmpfs run /run && mkdir /run/sshd", shell=True, check=True)
    sshd = subprocess.Popen([SSHD, "-D", "-e", "-f", folder / "sshd_config"])
    config = read("local.yaml")
    config["provider"]["head_ip"] = "127.0.0.1"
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

    yield ray, home / ".slotstream"
    sshd.kill()


@pytest.mark.isolated
def test_ray_up_ends_with_a_transcript_and_ray_down_cleans_up(node):
    ray, state = node
    output = ray("up", "--yes")
    keys = {name: (state / name).read_text().strip() for name in ("api-key", "admin-key")}
    client, admin = (Client("127.0.0.1:50051", api_key=key) for key in keys.values())
    assert "morning train" in client.transcribe(SPEECH).text
    assert_sound(client, admin, transcribe(client))
    assert "whisper-tiny/0" in ray("exec", "slotstream status")
    assert list(state.glob("venv/lib/python*/site-packages/slotstream/cli/serve.py"))

    with pytest.raises(SlotstreamError, match="key"):
        Client("127.0.0.1:50051").transcribe(SPEECH)
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", 6381).ping()
    secrets = [*keys.values(), (state / "redis-password").read_text().strip()]
    visible = output + " ".join(word for process in living() for word in process.cmdline())
    assert not [secret for secret in secrets if secret in visible]
    assert not [path for path in state.iterdir() if path.is_file() and path.stat().st_mode & 0o077]

    ray("down", "--yes")
    eventually(lambda: all("ssh" in process.name() for process in living()), 30)
    assert not list(Path("/dev/shm").iterdir())
