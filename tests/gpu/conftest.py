import gc

import pytest
import torch

from benchmarks import random_models


@pytest.fixture(scope="session", autouse=True)
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.backends.cudnn.allow_tf32 = False  # For the convolutions of transformers' float32.


@pytest.fixture(autouse=True)
def shares_the_card():
    yield
    gc.collect()
    torch.cuda.empty_cache()


# With several processes, each model's tests stay together and so share its weights.
MODELS = ("whisper_turbo", "canary_large", "blip_large")


@pytest.fixture(
    scope="session", params=[pytest.param(m, marks=pytest.mark.xdist_group(m)) for m in MODELS]
)
def folder(request, cuda, tmp_path_factory):
    return getattr(random_models, request.param)(tmp_path_factory.mktemp(request.param))
