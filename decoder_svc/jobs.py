"""The work that the scheduler takes: decoding from a prompt, or aligning known text. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from decoder_svc.rows import Row
from decoder_svc.sampling.beam_search import BeamSearch, SingleSearch
from model_runtime.config import (
    CANDIDATES,
    MAX_BEAMS,
    MAX_PHRASE_TOKENS,
    MAX_PHRASES,
    PROMPT_ROWS,
    InvalidInput,
    ModelSpec,
)
from model_runtime.priority import Priority


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    num_beams: int = 1
    temperature: float = 0.0
    seed: int = 0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    length_penalty: float = 1.0
    timestamps: bool = False
    allowed_tokens: tuple[int, ...] = ()
    suppressed: tuple[tuple[int, ...], ...] = ()

    def __post_init__(self) -> None:
        lengths = [len(phrase) for phrase in self.suppressed]
        rules = {
            "max_new_tokens must be at least 1": self.max_new_tokens is None
            or self.max_new_tokens >= 1,
            f"num_beams must be 1 to {MAX_BEAMS}": 1 <= self.num_beams <= MAX_BEAMS,
            "temperature must not be negative": self.temperature >= 0,
            "beams cannot be sampled": self.num_beams == 1 or self.temperature == 0,
            f"top_k must be 1 to {CANDIDATES}": 1 <= self.top_k <= CANDIDATES,
            "top_p must be above 0 and at most 1": 0 < self.top_p <= 1,
            "repetition_penalty must be above 0": self.repetition_penalty > 0,
            "length_penalty must be -100 to 100": abs(self.length_penalty) <= 100,
            f"no_repeat_ngram_size must be 0 to {MAX_PHRASE_TOKENS}": (
                0 <= self.no_repeat_ngram_size <= MAX_PHRASE_TOKENS
            ),
            f"a suppressed phrase has 1 to {MAX_PHRASE_TOKENS} tokens": all(
                1 <= length <= MAX_PHRASE_TOKENS for length in lengths
            ),
            f"at most {MAX_PHRASES} phrases of several tokens can be suppressed": (
                sum(length > 1 for length in lengths) <= MAX_PHRASES
            ),
        }
        for message, holds in rules.items():
            if not holds:
                raise InvalidInput(message)

    @property
    def suppresses_tokens(self) -> bool:
        return bool(self.allowed_tokens or self.suppressed)


class LeasedSlots(Protocol):
    """A lease's slots, for as long as this decoder is attached to it."""

    generation: int
    cross_slot: int
    cross_length: int
    self_slots: tuple[int, ...]
    priority: Priority
    revoked: bool


@dataclass(frozen=True)
class Probe:
    position: int
    token: int


class JobState(Enum):
    PREFILL = auto()
    DECODE = auto()
    FINISHED = auto()
    FAILED = auto()


@dataclass(eq=False)
class Job:
    lease: LeasedSlots
    prompt: Sequence[int]
    slots: tuple[int, ...]  # The prompt is computed in the first.
    # Positions from this one on must be run, even if a slot holds them, for what they output.
    first_output: int
    state: JobState = JobState.PREFILL
    error: Exception | None = None  # why it failed
    cancelled: bool = False
    in_flight: int = 0  # batches with work of its that are launched and not yet collected

    def __post_init__(self) -> None:
        if not self.lease.cross_length:
            raise InvalidInput("the lease's window has not been encoded")

    @property
    def complete(self) -> bool:
        return self.state is JobState.FINISHED

    @property
    def active(self) -> bool:
        """Whether more may be launched for it."""
        going = self.state is JobState.DECODE or self.state is JobState.PREFILL
        return going and not self.cancelled and not self.lease.revoked

    def cancel(self) -> None:
        """Any thread may call this. The job leaves before the next step."""
        self.cancelled = True


@dataclass(eq=False)
class AlignJob(Job):
    """Its `prompt` includes the text."""

    frames: int = 0
    chunks: list[Any] = field(default_factory=list)  # what the runner saw


class DecodeJob(Job):
    def __init__(
        self,
        spec: ModelSpec,
        lease: LeasedSlots,
        prompt: Sequence[int],
        params: SamplingParams,
        first_sequence: int = 0,
        probe: Probe | None = None,
    ) -> None:
        slots = lease.self_slots[first_sequence : first_sequence + params.num_beams]
        if first_sequence < 0 or len(slots) < params.num_beams:
            raise InvalidInput(f"the lease has only {len(lease.self_slots)} self slots")
        if not 0 < len(prompt) < spec.max_target_positions:
            raise InvalidInput(f"a prompt has 1 to {spec.max_target_positions - 1} tokens")
        if probe and not max(len(prompt) - PROMPT_ROWS, 0) <= probe.position < len(prompt):
            raise InvalidInput(f"a probe is at one of the prompt's last {PROMPT_ROWS} positions")
        if params.timestamps and not spec.timestamps:
            raise InvalidInput("this model has no timestamps")
        banned = [token for phrase in params.suppressed for token in phrase]
        _check_tokens([*prompt, *params.allowed_tokens, *banned], range(spec.vocab_size))
        _check_tokens([probe.token] if probe else [], range(spec.vocab_size))
        super().__init__(lease, prompt, slots, first_output=len(prompt) - 1)
        self.params = params
        self.probe = probe
        self.probe_probability: float | None = None
        self.forks: list[tuple[int, int]] = []  # to be made before its next rows
        room = spec.max_target_positions - len(prompt)
        self.max_new_tokens = limit = min(params.max_new_tokens or room, room)
        self.search = (
            BeamSearch(slots, spec.eos_token_id, limit, params.length_penalty)
            if params.num_beams > 1
            else SingleSearch(slots[0], spec.eos_token_id, limit)
        )

    def row(self, token: int, position: int, slot: int, default_suppression: int) -> Row[float]:
        params = self.params
        return Row(
            token=token,
            position=position,
            self_slot=slot,
            cross_slot=self.lease.cross_slot,
            cross_length=self.lease.cross_length,
            suppression=self.slots[0] if params.suppresses_tokens else default_suppression,
            prompt_length=len(self.prompt),
            probe_token=self.probe.token if self.probe else 0,
            min_new_tokens=params.min_new_tokens,
            timestamps=params.timestamps,
            in_beam=params.num_beams > 1,
            no_repeat_ngram_size=params.no_repeat_ngram_size,
            top_k=params.top_k,
            seed=(params.seed ^ params.seed >> 32) & 0xFFFFFFFF,
            repetition_penalty=params.repetition_penalty,
            temperature=params.temperature,
            top_p=params.top_p,
        )


def align_job(
    spec: ModelSpec, lease: LeasedSlots, prompt: Sequence[int], text: Sequence[int], frames: int
) -> AlignJob:
    if not spec.alignment_heads:
        raise InvalidInput("this model cannot align words")
    if not prompt or not text or len(prompt) + len(text) > spec.max_target_positions:
        raise InvalidInput(
            f"alignment needs a prompt and text, of {spec.max_target_positions} tokens at most"
        )
    _check_tokens(prompt, range(spec.vocab_size))
    _check_tokens(text, spec.text_token_ids)
    frames = min(max(frames, 1), lease.cross_length)
    return AlignJob(lease, [*prompt, *text], lease.self_slots[:1], len(prompt) - 1, frames=frames)


def _check_tokens(tokens: Sequence[int], valid: range) -> None:
    # On a GPU, an index out of range would take down every request.
    if not all(token in valid for token in tokens):
        raise InvalidInput(f"token ids are {valid.start} to {valid.stop - 1}")
