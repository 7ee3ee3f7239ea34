import collections

import pytest
import torch

from decoder_svc.jobs import Probe, SamplingParams
from tests.support.decoding import assert_logprobs_match, expected_tokens, make_jobs, mixed_requests


def test_every_rule_gives_transformers_tokens_alone_and_in_a_changing_batch(toy):
    requests = mixed_requests(toy.spec, windows=4)
    expected = [expected_tokens(toy.oracle, toy.encoded[slot], *rest) for slot, *rest in requests]
    assert [toy.run(job)[0] for job in make_jobs(toy, requests)] == expected
    assert toy.run(*make_jobs(toy, requests), gap=2) == expected
    assert toy.run(*make_jobs(toy, requests[::-1])) == expected[::-1]


def test_the_text_depends_on_the_window(toy):
    options = {"max_new_tokens": 12, "no_repeat_ngram_size": 1}
    texts = toy.run(*make_jobs(toy, [(slot, toy.prompt, options) for slot in range(4)]))
    assert len({tuple(text) for text in texts}) > 1


def test_logprobs_are_transformers(toy):
    job = toy.job(toy.lease(1, [0]), toy.prompt, max_new_tokens=10)
    toy.run(job)
    assert_logprobs_match(job, toy.oracle, toy.encoded[1], tolerance=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_suppressed_phrases_are_never_completed(toy, beams):
    options = {"max_new_tokens": 12, "no_repeat_ngram_size": 1, "num_beams": beams}
    (free,) = toy.run(*make_jobs(toy, [(0, toy.prompt, options)]))
    options["suppressed"] = (tuple(free[:3]), (free[5],), tuple(free[7:9]))
    plain = toy.job(toy.lease(0, range(8, 8 + beams)), toy.prompt, **options | {"suppressed": ()})
    ours, neighbour = toy.run(*make_jobs(toy, [(0, toy.prompt, options)]), plain)
    assert ours == expected_tokens(toy.oracle, toy.encoded[0], toy.prompt, options) != free
    assert neighbour == free


@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
def test_beams_that_end_early_are_ranked_as_in_transformers(toy, length_penalty):
    allowed = (toy.spec.eos_token_id, 120, 121, 122, 123, 124, 125, 126)
    options = {"max_new_tokens": 12, "num_beams": 4, "length_penalty": length_penalty}
    requests = [(slot, toy.prompt, options | {"allowed_tokens": allowed}) for slot in range(4)]
    options["suppress_tokens"] = sorted(set(range(toy.spec.vocab_size)) - set(allowed))
    expected = [expected_tokens(toy.oracle, one, toy.prompt, options) for one in toy.encoded]
    assert toy.run(*make_jobs(toy, requests)) == expected


def test_a_seed_gives_the_same_sample_in_any_slot_and_batch(toy):
    def sample(seed, slot):
        options = {"temperature": 1.0, "seed": seed, "max_new_tokens": 15}
        return toy.job(toy.lease(2, [slot]), toy.prompt, **options)

    (alone,) = toy.run(sample(2**40 + 5, 0))
    other, again = toy.run(sample(6, 0), sample(2**40 + 5, 9), gap=3)
    assert again == alone != other


def test_samples_follow_the_tempered_distribution_within_top_k_and_top_p(toy):
    logits = toy.oracle.logits(toy.encoded[0], toy.prompt)[-1]
    logits[list(toy.spec.begin_suppress_tokens)] = -torch.inf
    best = (logits / 0.5).topk(6)
    probabilities = best.values.softmax(dim=0)
    top_p = probabilities[:4].sum().item() - 0.01
    options = {"temperature": 0.5, "top_k": 6, "top_p": top_p, "max_new_tokens": 1}
    counts = collections.Counter()
    for batch in range(25):
        jobs = make_jobs(
            toy, [(0, toy.prompt, options | {"seed": 24 * batch + i}) for i in range(24)]
        )
        toy.run(*jobs)
        counts.update(job.search.result.tokens[0] for job in jobs)
    assert set(counts) == set(best.indices[:4].tolist())
    shares = [counts[token] / 600 for token in best.indices[:4].tolist()]
    assert shares == pytest.approx(best.values[:4].softmax(dim=0).tolist(), abs=0.06)


def test_a_probe_reads_the_probability_before_any_rule_and_is_remembered(toy):
    lease, probe = toy.lease(3, [4]), Probe(position=0, token=150)
    expected = toy.oracle.logits(toy.encoded[3], toy.prompt)[0].softmax(dim=0)[150].item()
    first = toy.job(lease, toy.prompt[:1], probe=probe, allowed_tokens=(7, 8), max_new_tokens=1)
    assert toy.run(first)[0][0] in (7, 8)
    before = toy.engine.scheduler.positions
    second = toy.job(lease, [toy.prompt[0], 9, 10], probe=probe, max_new_tokens=1)
    toy.run(second)
    assert first.probe_probability == second.probe_probability == pytest.approx(expected, rel=1e-3)
    assert toy.engine.scheduler.positions - before == 2


def test_a_prompt_that_spells_its_neighbours_text_copies_only_what_is_computed(toy):
    lease, options = toy.lease(0, [0, 1]), {"min_new_tokens": 4, "max_new_tokens": 4}
    (text,) = toy.run(toy.job(toy.lease(0, [2]), toy.prompt, **options))
    toy.kv_cache.self_kv[:, :, :2] = torch.nan
    shorter = toy.job(lease, toy.prompt, **options)
    longer = toy.job(lease, toy.prompt + text[:2], 1, min_new_tokens=2, max_new_tokens=2)
    assert toy.run(shorter, longer) == [text, text[2:]]


def test_text_ends_where_the_slot_does(toy):
    prompt = toy.prompt + [110] * (toy.spec.max_target_positions - len(toy.prompt) - 3)
    (tokens,) = toy.run(toy.job(toy.lease(0, [0]), prompt, min_new_tokens=50, max_new_tokens=50))
    assert len(tokens) == 3


@pytest.mark.parametrize("beams", [1, 2])
def test_a_job_with_no_token_left_fails_alone(toy, beams):
    options = {"allowed_tokens": (7,), "no_repeat_ngram_size": 1, "num_beams": beams}
    stuck, fine = make_jobs(toy, [(0, toy.prompt, options), (0, toy.prompt, {"max_new_tokens": 5})])
    toy.run(stuck, fine)
    assert "no usable token" in str(stuck.error)
    assert fine.complete and not fine.error


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 17},
        {"top_k": 65},
        {"top_p": float("nan")},
        {"temperature": -1.0},
        {"max_new_tokens": 0},
        {"no_repeat_ngram_size": 9},
    ],
)
def test_an_option_out_of_range_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SamplingParams(**options)


def test_a_token_beyond_the_vocabulary_never_reaches_the_device(toy):
    with pytest.raises(ValueError, match="token ids"):
        toy.job(toy.lease(0, [0]), [toy.spec.vocab_size])


def test_a_window_that_overflows_fails_alone_and_is_not_blamed_on_the_options(toy):
    toy.kv_cache.cross_kv[:, :, 3] = torch.inf
    broken, fine = make_jobs(toy, [(slot, toy.prompt, {"max_new_tokens": 4}) for slot in (3, 0)])
    toy.run(broken, fine)
    toy.encode(toy.windows[3], 3)
    assert isinstance(broken.error, ArithmeticError)
    assert fine.complete and not fine.error
