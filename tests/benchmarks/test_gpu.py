import re
import subprocess
import sys

import pytest

from tests.test_families import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("models", [["turbo"], ["large-v3", "canary", "blip"]])
def test_the_gpu_benchmark_runs_on_a_cpu(models):
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--seconds", "1", *models]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr[-3000:]
    assert re.findall(r"^\| (\S+) +\| 1 +\|", ran.stdout, re.MULTILINE) == models
    served = re.findall(r"^\| (\S+), a .*\| 8 +\|", ran.stdout, re.MULTILINE)
    assert {name.lower() for name in served} == set(models)
