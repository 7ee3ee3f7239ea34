"""What a user gets from pip, in a new environment outside the checkout."""

import json
import os
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.support import media

ALONE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, env=ALONE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def clone(pytestconfig, tmp_path_factory):
    """Only what is committed: a build in the checkout could pick up stray files."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", pytestconfig.rootpath, folder, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", clone, cwd=folder)
    return next(folder.glob("slotstream-*.whl"))


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(clone, wheel):
    packages = ["slotstream", "model_runtime", "cache_daemon", "encoder_svc", "decoder_svc"]
    tracked = run("git", "ls-files", *packages, "protos/slotstream_protos", cwd=clone).split()
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert shipped == {name.removeprefix("protos/") for name in tracked}


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("versions", ["pinned", "newest"])
def test_a_new_environment_transcribes_and_captions(clone, wheel, versions, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip, slotstream = tmp_path / "env/bin/pip", tmp_path / "env/bin/slotstream"
    pins = ["--constraint", clone / "constraints.txt"] if versions == "pinned" else []
    for source in (wheel, f"git+file://{clone}"):
        run(pip, "install", *pins, source, cwd=tmp_path)
        heard = run(slotstream, "transcribe", media.SPEECH, "--format", "json", cwd=tmp_path)
        assert media.TEXT_A in json.loads(heard)["text"]
        assert "cup" in run(slotstream, "caption", media.PHOTO, cwd=tmp_path)
        run(pip, "uninstall", "--yes", "slotstream", cwd=tmp_path)


@pytest.fixture(scope="module")
def client_wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", clone / "packaging/client", cwd=folder)
    return next(folder.glob("slotstream_client-*.whl"))


def pip_in(folder):
    """Returns pip for a new environment that holds nothing, not even pip."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    pip = sys.executable, "-m", "pip", "--python", folder / "env/bin/python"
    return lambda *arguments: run(*pip, *arguments, cwd=folder)


def test_the_client_has_the_version_and_the_bounds_of_the_whole(pytestconfig):
    whole, client = (
        tomllib.loads((pytestconfig.rootpath / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "packaging/client")
    )
    assert client["version"] == whole["version"]
    assert set(client["dependencies"]) < set(whole["dependencies"])


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_client_is_light_and_transcribes_through_a_server(
    source, clone, client_wheel, wheel, speech_server, tmp_path
):
    pip, programs = pip_in(tmp_path), tmp_path / "env/bin"
    url = f"git+file://{clone}#subdirectory=packaging/client"
    pip("install", client_wheel if source == "wheel" else url)
    size = sum(file.stat().st_size for file in (tmp_path / "env/lib").rglob("*") if file.is_file())
    print(f"slotstream-client and its dependencies take {size / 1e6:.1f} MB")
    assert size < 60e6
    assert not {"torch", "ray", "numpy"} & set(pip("list").split())

    def slotstream(*arguments):
        command = [programs / "python", "-m", "slotstream", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=ALONE, capture_output=True, text=True)

    at = "--server", speech_server.address
    subtitles = ["transcribe", media.SPEECH, "--format", "srt", *at]
    assert "morning train" in run(programs / "slotstream", *subtitles, cwd=tmp_path)
    assert "tiny" in slotstream("models", *at).stdout
    assert "give --server" in slotstream("transcribe", media.SPEECH).stderr
    assert "only calls a server" in slotstream("serve", "--port", "1").stderr

    # Neither distribution takes a file of the other's with it.
    pip("install", "--no-deps", wheel)
    where = programs / "python", "-c", "import slotstream.distribution as d; print(d.DISTRIBUTION)"
    assert run(*where, cwd=tmp_path) == "slotstream\n"
    pip("uninstall", "--yes", "slotstream")
    assert "morning train" in run(programs / "slotstream-client", *subtitles, cwd=tmp_path)
    ours, theirs = (set(zipfile.ZipFile(each).namelist()) for each in (client_wheel, wheel))
    assert not ours & theirs
