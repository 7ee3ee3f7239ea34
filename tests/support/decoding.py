"""Mixed requests for the decoder, and what transformers makes of them."""

import pytest
import torch
from transformers import WhisperTimeStampLogitsProcessor

from benchmarks.random_models import start_prompt

# (tokens added to the start prompt, options). Every rule appears, and lengths differ, so that
# requests leave the batch at different times.
MIXED = [
    (0, {"max_new_tokens": 30}),
    (2, {"max_new_tokens": 9, "repetition_penalty": 1.7}),
    (0, {"max_new_tokens": 14, "num_beams": 3}),
    (5, {"max_new_tokens": 20, "no_repeat_ngram_size": 2}),
    (70, {"max_new_tokens": 6}),
    (1, {"max_new_tokens": 12, "num_beams": 5, "length_penalty": 0.5, "repetition_penalty": 1.2}),
    (0, {"max_new_tokens": 24, "min_new_tokens": 22, "no_repeat_ngram_size": 1}),
    (0, {"max_new_tokens": 25, "timestamps": True}),
]


def mixed_requests(spec, windows):
    """(cross slot, prompt, options) for eight requests on that many windows."""
    requests = []
    for i, (extra, options) in enumerate(MIXED):
        prompt = start_prompt(spec) + [(37 * i + 11 * k) % 180 + 110 for k in range(extra)]
        if options.get("timestamps"):
            prompt = prompt[:-1] if spec.timestamps else prompt
            options = options | {"timestamps": bool(spec.timestamps)}
        requests.append((i % windows, prompt, options))
    return requests


def make_jobs(rig, requests):
    slots = iter(range(rig.kv_cache.scratch_self))
    return [
        rig.job(
            rig.lease(cross, [next(slots) for _ in range(options.get("num_beams", 1))]),
            prompt,
            **options,
        )
        for cross, prompt, options in requests
    ]


def expected_tokens(oracle, encoded, prompt, options):
    options = dict(options)
    if options.pop("timestamps", False):
        rules = WhisperTimeStampLogitsProcessor(oracle.model.generation_config, len(prompt))
        options["logits_processor"] = [rules]
    if suppressed := options.pop("suppressed", None):
        options["bad_words_ids"] = [list(phrase) for phrase in suppressed]
    return oracle.generate(encoded, prompt, **options)[0]


def assert_logprobs_match(job, oracle, encoded, tolerance):
    """For rounded formats, in which a near tie may go either way: score our text with theirs."""
    result = job.search.result
    logits = oracle.logits(encoded, [*job.prompt, *result.tokens[:-1]])[len(job.prompt) - 1 :]
    logits[:, list(oracle.spec.suppress_tokens)] = -torch.inf
    logits[0, list(oracle.spec.begin_suppress_tokens)] = -torch.inf
    theirs = logits.log_softmax(dim=1)
    assert list(result.logprobs) == pytest.approx(
        theirs[range(len(theirs)), list(result.tokens)].tolist(), abs=tolerance
    )
    assert list(result.logprobs) == pytest.approx(theirs.amax(dim=1).tolist(), abs=tolerance)
