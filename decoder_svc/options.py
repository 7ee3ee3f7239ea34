"""A job's decoding options, checked against what the step's buffers hold."""

from dataclasses import dataclass

from model_runtime.limits import CANDIDATES, MAX_BEAMS, MAX_PHRASE_TOKENS, MAX_PHRASES


@dataclass(frozen=True)
class Options:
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
                raise ValueError(message)

    @property
    def has_bans(self) -> bool:
        return bool(self.allowed_tokens or self.suppressed)
