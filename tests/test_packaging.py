"""What a user gets from pip, in a new environment outside the checkout."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests.support import media


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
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
