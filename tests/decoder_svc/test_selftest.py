"""The start-up check of a compiled or captured step."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.rig import Rig
from decoder_svc.graphs import GraphRunner
from decoder_svc.rows import BEST, Row
from decoder_svc.selftest import check_steps
from decoder_svc.step import step
from model_runtime.devices import has_avx2
from model_runtime.kernels.selftest import SelfTestError

SIZES = range(1, 41)


@pytest.fixture(scope="module", params=["float32", "int8", "float16"])
def state(request, toy):
    if request.param == "int8" and not has_avx2():
        pytest.skip("needs AVX2")
    return Rig(toy.checkpoint.folder.path, precision=request.param).runner.state


def check(function, state, count):
    check_steps(
        GraphRunner(state, function, SIZES), GraphRunner(state, step, SIZES), state, [count]
    )


def test_a_sound_step_passes_and_no_leased_slot_is_touched(state):
    kv_cache = state.kv_cache
    leased = kv_cache.self_kv[:, :, :24], kv_cache.cross_kv[:, :, :4]
    for slots in leased:
        slots.view(torch.int8).fill_(-1)  # NaN in every float format, and as an int8 slot's scale.
    for count in (1, 3, 40):
        check(step, state, count)
    assert all((slots.view(torch.int8) == -1).all() for slots in leased)


def test_a_sound_step_passes_when_the_suppressed_tokens_are_likely(state):
    """A token's own log-probability is then far from its entry in the list of the best."""
    processors = replace(state.processors, suppressed=state.processors.suppressed.clone())
    processors.suppressed[:, ::2] = -torch.inf
    check(step, replace(state, processors=processors), 3)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("field", ["token", "position", "self_slot", "cross_slot", "cross_length"])
def test_a_step_that_ignores_a_field_of_its_rows_fails(state, field, count):
    """Like a graph that froze the field at the value that it was captured with."""
    kv_cache = state.kv_cache
    frozen = {"self_slot": kv_cache.scratch_self, "cross_slot": kv_cache.scratch_cross}

    def faulty(state, inputs):
        inputs = inputs.clone()
        inputs[Row._fields.index(field)] = frozen.get(field, field == "cross_length")
        return step(state, inputs)

    with pytest.raises(SelfTestError):
        check(faulty, state, count)


@pytest.mark.parametrize("columns", [slice(0, 1), slice(3, 3 + BEST)])
def test_a_step_that_gives_the_right_scores_to_the_wrong_tokens_fails(state, columns):
    def faulty(state, inputs):
        outputs = step(state, inputs)
        outputs[:, columns] += 1
        return outputs

    with pytest.raises(SelfTestError):
        check(faulty, state, 3)


@pytest.mark.parametrize("column", [1, 3 + BEST])
def test_a_step_that_gives_a_wrong_log_probability_fails(state, column):
    def faulty(state, inputs):
        outputs = step(state, inputs)
        outputs[:, column] -= 0.2
        return outputs

    with pytest.raises(SelfTestError):
        check(faulty, state, 3)


def test_the_compiler_may_round_a_norm_its_own_way_only_where_no_int8_layer_follows(state):
    inputs = torch.ones((len(Row._fields), 2), dtype=torch.int64)
    graph = make_fx(lambda inputs: step(state, inputs))(inputs).graph
    norms = graph.find_nodes(op="call_function", target=torch.ops.aten.native_layer_norm.default)
    assert bool(norms) == (state.model.runtime.precision != "int8")
