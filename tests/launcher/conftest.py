"""Runs the tests marked `isolated` in network and PID namespaces of their own.

They kill processes and run `ray stop`, which kills by name. Inside, they can reach no other host,
see no other process, and leave none running. A module's isolated tests run together in a second
pytest, with its fixtures, and each test out here reports what became of its twin.
"""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from model_runtime.checkpoint import open_checkpoint
from tests.support.processes import MODEL

INSIDE = "PYTEST_INSIDE_NAMESPACES"
# bash stays as process 1, so that orphans are reaped.
SET_UP = 'ip link set lo up && mount -t tmpfs shm /dev/shm && "$@"; exit $?'


def in_namespaces(*command):
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*unshare, "bash", "-c", SET_UP, "namespaces", *command]


def is_outer_twin(item):
    return item.get_closest_marker("isolated") and INSIDE not in os.environ


@functools.cache
def why_no_namespaces():
    try:
        probe = subprocess.run(in_namespaces("true"), capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return probe.stderr.strip() or "unshare failed" if probe.returncode else None


@functools.cache
def run_inside(root, node_ids):
    open_checkpoint(MODEL)  # The hub is out of reach inside.
    # Short, because Ray puts sockets in it.
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="ns") as folder:
        report = Path(folder, "report.xml")
        pytest_run = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", "isolated"]
        run = subprocess.run(
            in_namespaces(*pytest_run, f"--junit-xml={report}", *node_ids),
            cwd=root,
            env=os.environ | {INSIDE: "1", "HF_HUB_OFFLINE": "1", "TMPDIR": folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    return cases, run.stdout


def pytest_collection_modifyitems(items):
    for item in filter(is_outer_twin, items):
        # The list is shared by a test's parameters, and so is the mark.
        item.fixturenames.clear()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not is_outer_twin(pyfuncitem):
        return None
    if reason := why_no_namespaces():
        give_up(f"needs namespaces: {reason}")
    twins = [item for item in pyfuncitem.session.items if is_outer_twin(item)]
    node_ids = tuple(item.nodeid for item in twins if item.path == pyfuncitem.path)
    cases, output = run_inside(pyfuncitem.config.rootpath, node_ids)
    cases = [case for case in cases if case.get("name") == pyfuncitem.name]
    if not cases:
        pytest.fail(f"did not run:\n{output}", pytrace=False)
    for outcome in (outcome for case in cases for outcome in case):
        if outcome.tag == "skipped":
            give_up(outcome.get("message"))
        if outcome.tag in ("failure", "error"):
            pytest.fail(outcome.text, pytrace=False)
    return True


def give_up(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
