import numpy as np
import pytest
import torch

from decoder_svc.alignment import _cheapest_path
from decoder_svc.sampling.sampler import best_tokens
from model_runtime.config import CANDIDATES
from model_runtime.devices import Runtime
from model_runtime.kernels.backends import REFERENCE, choose_backend
from tests.support.attention import assert_attends_by_slot

CPU = Runtime(torch.device("cpu"), "float32")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("name", "head_dim"), [("reference", 64), ("sdpa", 80)])
def test_attention_by_slot(name, head_dim, dtype):
    attention = REFERENCE if name == "reference" else choose_backend(CPU, head_dim)
    assert attention.attention == name
    sizes = {"rows": 5, "heads": 3, "length": 77, "head_dim": head_dim}
    assert_attends_by_slot(attention, **sizes, dtype=dtype, query_dtype=torch.float32)


def test_the_two_stage_search_finds_the_best_tokens_also_when_they_are_neighbours():
    scores = torch.randn(3, 8192, generator=torch.Generator().manual_seed(0))
    scores[1, 100:200] += 10
    best, tokens = best_tokens(scores)
    expected = scores.topk(CANDIDATES)
    assert torch.equal(best, expected.values) and torch.equal(tokens, expected.indices)


def test_time_warping_follows_the_attention():
    cost = np.random.default_rng(0).uniform(0.5, 1, (4, 30))
    for token, (start, end) in enumerate([(0, 3), (3, 4), (4, 20), (20, 30)]):
        cost[token, start:end] = -1
    assert _cheapest_path(cost) == [0, 3, 4, 20]
    assert _cheapest_path(np.zeros((5, 1))) == [0] * 5
