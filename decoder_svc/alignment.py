"""When each token is spoken: dynamic time warping over the alignment heads' cross-attention."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from decoder_svc.jobs import AlignJob
from decoder_svc.rows import PrefillChunk
from decoder_svc.step import StepState, extend


@dataclass(frozen=True)
class Attended:
    """For the positions of one chunk that predict a token of the text, or its end."""

    weights: Tensor  # [alignment heads, positions, frames]
    probabilities: list[float]  # of the tokens that follow them
    median_filter_width: int


def watch_chunk(state: StepState, job: AlignJob, chunk: PrefillChunk) -> Attended:
    spec = state.model.spec
    skip = max(job.first_output - chunk.start, 0)
    weights: list[Tensor] = []
    # What was heard in the job's frames may have been moved to any position.
    positions = chunk.cross_length if spec.time_map_heads else job.frames

    def watch(layer: int, queries: Tensor, keys: Tensor) -> None:
        if heads := [head for its_layer, head in spec.alignment_heads if its_layer == layer]:
            scores = queries[heads, skip:].float() @ keys[heads, :positions].float().mT
            weights.append((scores * spec.decoder.head_dim**-0.5).softmax(dim=2))

    hidden = extend(state, chunk, watch)
    following = job.prompt[chunk.start + skip + 1 : chunk.start + len(chunk.tokens) + 1]
    logits = state.model.compute_logits(hidden[skip : skip + len(following)])
    text = spec.text_token_ids
    targets = torch.tensor(following, dtype=torch.int64, device=logits.device) - text.start
    probabilities = logits[:, text.start : text.stop].softmax(1).gather(1, targets[:, None])[:, 0]
    heard = torch.cat(weights)
    if spec.time_map_heads:
        time_map = state.kv_cache.read_time_map(spec, chunk.cross_slot, positions)
        heard = heard @ time_map[:, : job.frames]
    return Attended(heard.cpu(), probabilities.tolist(), spec.median_filter_width)


def align(chunks: list[Attended]) -> tuple[list[int], list[float]]:
    """The frame at which each token starts and the text ends, and each token's probability."""
    width = chunks[0].median_filter_width
    total = sum(
        _smooth(torch.cat([chunk.weights[head] for chunk in chunks]), width)
        for head in range(len(chunks[0].weights))
    )
    starts = _cheapest_path(-np.asarray(total, dtype=np.float64))
    return starts, [probability for chunk in chunks for probability in chunk.probabilities]


def _smooth(weights: Tensor, width: int) -> Tensor:
    """Standardises each frame over the tokens, then takes a running median along the frames."""
    deviation, mean = torch.std_mean(weights, dim=0, correction=0)
    weights = (weights - mean) / deviation.clamp(min=1e-12)
    reach = width // 2
    if weights.shape[1] <= reach:
        return weights
    padded = F.pad(weights, (reach, reach), mode="reflect")
    return padded.unfold(1, width, 1).median(dim=2).values


def _cheapest_path(cost: NDArray[np.float64]) -> list[int]:
    """The first frame of each token, on a path that goes right, down or both in [token, frame]."""
    tokens, frames = cost.shape
    best = np.full((tokens + 1, frames + 1), np.inf)
    best[0, 0] = 0
    for i, row in enumerate(cost):
        # A path enters the row from above at some frame, then runs along it: a running minimum.
        entering = np.minimum(best[i, :-1], best[i, 1:])
        along = row.cumsum()
        best[i + 1, 1:] = along + np.minimum.accumulate(entering - along + row)
    starts = [0] * tokens
    i, j = tokens, frames
    while i:
        starts[i - 1] = j - 1
        i, j = min((i - 1, j - 1), (i - 1, j), (i, j - 1), key=best.__getitem__)
    return starts
