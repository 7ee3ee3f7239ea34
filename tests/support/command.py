"""Runs the `slotstream` command, and finds the other programs that tests drive."""

import os
import shutil
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "slotstream"]


def start(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **options)


def in_process(monkeypatch, capfd):
    """The real entry point without an interpreter's start: gives (status, stdout, stderr)."""
    from slotstream.cli import main

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["slotstream", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capfd.readouterr()

    return run


def program(name):
    """Its path. A developer may lack it, but CI may not."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path
