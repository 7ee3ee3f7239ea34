"""The files in deploy/container. No Docker engine is needed: its script runs in a bare Debian."""

import json
import os
import re
import shlex
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml
from huggingface_hub.constants import HF_HUB_CACHE

from model_runtime.checkpoint import open_checkpoint
from model_runtime.devices import cpu_backends
from slotstream import Client
from slotstream.launcher.preflight import DEFAULT_MODELS
from slotstream.settings import Settings
from tests.support.command import program
from tests.support.media import PHOTO, SPEECH, TEXT_A
from tests.support.processes import READY, ROOT, eventually, free_port

FOLDER = ROOT / "deploy" / "container"
DOCKERFILE = (FOLDER / "Dockerfile").read_text().replace("\\\n", " ")
INSTRUCTIONS = dict(re.findall(r"^([A-Z]+) (.*)", DOCKERFILE, re.MULTILINE))
ENVIRONMENT = dict(word.split("=", 1) for word in shlex.split(INSTRUCTIONS["ENV"]))
DRAIN_SECONDS = Settings().drain_timeout


def test_the_scripts_pass_shellcheck():
    scripts = [*ROOT.glob("deploy/**/*.sh"), FOLDER / "slotstream-ready"]
    run = subprocess.run([program("shellcheck"), "-x", *scripts], cwd=ROOT, capture_output=True)
    assert run.returncode == 0, run.stdout.decode()


def test_every_variable_in_the_files_is_a_setting():
    named = {n for f in FOLDER.iterdir() for n in re.findall(r"SLOTSTREAM_(\w+)", f.read_text())}
    assert {name.lower() for name in named} <= Settings.model_fields.keys()


def test_the_manifest_is_valid_and_leaves_time_to_drain():
    server, service = yaml.safe_load_all((FOLDER / "kubernetes.yaml").read_text())
    for resource in server, service:
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    pod = server["spec"]["template"]["spec"]
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + DRAIN_SECONDS
    # A service of this name would set SLOTSTREAM_PORT, to a URL.
    assert pod["enableServiceLinks"] is False


def test_compose_leaves_time_to_drain():
    for service in yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"].values():
        assert (FOLDER / service["build"]["context"] / service["build"]["dockerfile"]).is_file()
        assert int(service["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS


def inside(root, mounts, *command, user="0:0", read_only=False):
    """Returns a command that runs in the root, with mounts that end with it."""
    steps = [f"mount --bind {root} {root}"]
    for target, source in {"/proc": "/proc", "/dev": "/dev", **mounts}.items():
        steps.append(f"mkdir -p {root}{target} && mount --rbind {source} {root}{target}")
    steps += [f"mount -o remount,ro,bind {root}"] * read_only
    steps.append(f'exec /usr/sbin/chroot --userspec={user} {root} "$@"')
    return [shutil.which("unshare"), "--mount", "sh", "-ec", "\n".join(steps), "-", *command]


@pytest.fixture
def image(tmp_path):
    """The Dockerfile's one step, on what is committed, with this machine's package sources."""
    if os.geteuid():
        pytest.skip("needs root")
    root, source = tmp_path / "root", tmp_path / "source"
    bootstrap = [program("debootstrap"), "--variant=minbase", "--include=ca-certificates"]
    subprocess.run([*bootstrap, "bookworm", root], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["git", "clone", "--quiet", ROOT, source], check=True)
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "trusted.crt")
    variables = {"PATH": "/usr/sbin:/usr/bin", "TORCH_INDEX": "", "PIP_CERT": "/trusted.crt"}
    mounts = {"/source": source}
    if wheels := os.environ.get("PIP_FIND_LINKS"):
        mounts["/wheels"], variables["PIP_FIND_LINKS"] = wheels, "/wheels"
    step = INSTRUCTIONS["RUN"].partition(" ")[2]
    subprocess.run(inside(root, mounts, "sh", "-c", step), env=variables, check=True)
    yield root
    shutil.rmtree(root)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_image_serves_the_samples_on_the_fast_kernels(image, tmp_path):
    """Offline, as an ordinary user, on a read-only root with no home, compiler or /dev/shm."""
    for kind in "speech", "vision":
        open_checkpoint(DEFAULT_MODELS[kind, "cpu"])
    assert not [name for name in ("g++", "c++", "gcc") if (image / "usr/bin" / name).is_symlink()]
    for name in "tmp", "shm":
        (tmp_path / name).mkdir()
    (tmp_path / "tmp").chmod(0o1777)
    mounts = {"/tmp": tmp_path / "tmp", "/dev/shm": tmp_path / "shm"}
    mounts[f"{ENVIRONMENT['HF_HOME']}/hub"] = HF_HUB_CACHE
    given = {"SLOTSTREAM_API_KEYS": "key", "HF_HUB_OFFLINE": "1", "HOME": "/nonexistent"}
    given |= {"SLOTSTREAM_HOST": "127.0.0.1", "SLOTSTREAM_ADMIN_KEY": "admin"}
    given |= {"SLOTSTREAM_PORT": "0", "SLOTSTREAM_HTTP_PORT": str(free_port())}

    def start(command, **options):
        command = inside(image, mounts, *command, user=INSTRUCTIONS["USER"], read_only=True)
        return subprocess.Popen(command, env=ENVIRONMENT | given, **options)

    health = json.loads(INSTRUCTIONS["HEALTHCHECK"].partition("CMD")[2])
    assert start(health).wait() == 1
    command = json.loads(INSTRUCTIONS["ENTRYPOINT"]) + json.loads(INSTRUCTIONS["CMD"])
    with (log := tmp_path / "log").open("w") as file:
        server = start(command, stderr=file)
    try:
        eventually(lambda: READY.search(log.read_text()) or server.poll() is not None, 300)
        assert server.poll() is None, log.read_text()
        assert start(health).wait() == 0
        with Client(READY.search(log.read_text())[1], api_key="admin") as client:
            assert TEXT_A in client.transcribe(SPEECH).text
            assert "cup" in client.caption(PHOTO).text
            replicas = client.stats().replicas
        assert [replica.decoder.kernels for replica in replicas] == [cpu_backends()[0]] * 2
        assert not [warning for replica in replicas for warning in replica.encoder.warnings]
    finally:
        server.terminate()
    assert server.wait(60) == 0
    print(log.read_text())
