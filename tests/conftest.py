import importlib.util
import os
from pathlib import Path

from model_runtime.config import PROCESS_ENVIRONMENT

os.environ.update(PROCESS_ENVIRONMENT)  # The tests host services too.

GPU_TESTS = Path(__file__).parent / "gpu"

# `pytest -m gpu` runs where there is no PyAV, Ray or Redis, which the other tests import.
pytest_plugins = ["tests.support.fixtures"] if importlib.util.find_spec("av") else []


def pytest_ignore_collect(collection_path, config):
    if config.option.markexpr == "gpu" and collection_path.is_file():
        return GPU_TESTS not in collection_path.parents
    return None
