"""Quantises a weight matrix into the layout that linear.h reads."""

import torch
import torch.nn.functional as F
from torch import Tensor

_PANEL = 16  # outputs
_BLOCK = 64  # inputs
_ZERO_POINT = 64  # of activations
# The longest that a lane's 32 weights may be, as a vector, less the most that rounding adds.
_LANE_NORM = 240 - 0.5 * 32**0.5


def pack_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] -> int8 [panels, blocks, 17, 64], and a scale for each output."""
    packed, scales = zip(*map(_pack, weight.split(32 * _PANEL)), strict=True)
    return torch.cat(packed), torch.cat(scales)


def _pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    weight = F.pad(weight.float(), (0, -weight.shape[1] % _BLOCK, 0, -len(weight) % _PANEL))
    outputs, blocks = len(weight), weight.shape[1] // _BLOCK
    in_lane = torch.arange(_BLOCK)[:, None] // 2 % 2 == torch.arange(2)  # [input, lane]

    def lane_sums(values: Tensor) -> Tensor:
        return values.view(outputs, blocks, _BLOCK) @ in_lane.float()

    longest = lane_sums(weight.square()).amax(dim=(1, 2)).sqrt()
    scale = torch.maximum(weight.abs().amax(dim=1) / 127, longest / _LANE_NORM).clamp(min=1e-30)
    quantised = (weight / scale[:, None]).round_()
    # What each lane starts from, so that the zero point cancels. It may wrap, as the lane does.
    start = (lane_sums(quantised) * -_ZERO_POINT).to(torch.int32).to(torch.int16)
    # Each output's 4 bytes of start, then its 16 steps of 4 weights.
    words = torch.cat(
        [start.view(torch.int32), quantised.to(torch.int8).view(torch.int32).view(-1, blocks, 16)],
        dim=2,
    )
    panels = words.view(-1, _PANEL, blocks, 17).permute(0, 2, 3, 1).contiguous()
    return panels.view(torch.int8), scale
