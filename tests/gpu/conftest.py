import pytest
import torch

from benchmarks import random_models


@pytest.fixture(scope="session", autouse=True)
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.backends.cudnn.allow_tf32 = False  # For the convolutions of transformers' float32.


@pytest.fixture(scope="session", params=["whisper_turbo", "canary_large", "blip_large"])
def folder(request, cuda, tmp_path_factory):
    return getattr(random_models, request.param)(tmp_path_factory.mktemp(request.param))
