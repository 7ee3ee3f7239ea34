"""What a model and its replica are: shapes, special tokens, limits and options. No torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple


class StartupError(Exception):
    """Its message is one line that names the cause and, where it can, what to do."""


class InvalidInput(ValueError):
    """A request's media or parameters cannot be run. Its message is for the client."""


SAMPLE_RATE = 16_000  # of all audio that reaches an encoder
# Tokens that a step keeps for each row, and so the largest top_k.
CANDIDATES = 64
MAX_BEAMS = 16
# The longest n-gram that can be kept from repeating, and the longest suppressed phrase.
MAX_PHRASE_TOKENS = 8
# Suppressed phrases of more than one token, for each sequence.
MAX_PHRASES = 64
# The end of a prompt that runs as rows of a step; `extend` takes what comes before.
PROMPT_ROWS = 12
_MOST_GUESSED_HEADS = 48  # Alignment keeps about 1 MB for each.


@dataclass(frozen=True)
class TransformerConfig:
    """The shape of an encoder's or a decoder's transformer layers."""

    num_layers: int
    hidden_size: int
    num_heads: int
    intermediate_size: int  # of the feed-forward block
    layer_norm_eps: float

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    def existing_heads(self, named: Sequence[Sequence[int]]) -> tuple[tuple[int, int], ...]:
        """Returns the named (layer, head) pairs if all exist, or else none."""
        exist = all(layer < self.num_layers and head < self.num_heads for layer, head in named)
        return tuple((layer, head) for layer, head in named) if exist else ()

    def check_heads(self, named: Sequence[Sequence[int]]) -> tuple[str, ...]:
        """Returns a warning if the named alignment heads cannot be used."""
        if not named or self.existing_heads(named):
            return ()
        return (
            "its alignment_heads name layers or heads that it lacks, so word times are less exact;"
            " correct them in generation_config.json",
        )

    def alignment_heads(self, named: Sequence[Sequence[int]]) -> tuple[tuple[int, int], ...]:
        """Returns the named heads if all exist, or else heads of the upper half."""
        if existing := self.existing_heads(named):
            return existing
        # A distilled model often keeps its teacher's list, which says nothing about its own heads.
        upper_half = range(self.num_layers // 2, self.num_layers)
        heads = [(layer, head) for layer in upper_half for head in range(self.num_heads)]
        return tuple(heads[:: math.ceil(len(heads) / _MOST_GUESSED_HEADS)])


@dataclass(frozen=True)
class Timestamps:
    first: int  # the token for 0.00 s; all later tokens are timestamps
    off: int  # <|notimestamps|>
    max_initial: int  # the latest first timestamp, counted from `first`


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: ClassVar[str]
    kind: ClassVar[Literal["speech", "vision"]]

    encoder: TransformerConfig
    decoder: TransformerConfig
    vocab_size: int
    max_target_positions: int  # positions of a self slot
    max_source_positions: int  # of the encoder's output
    decoder_start_token_id: int
    eos_token_id: int
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    control_token_ids: frozenset[int] = frozenset()  # within text_token_ids, yet no text
    timestamps: Timestamps | None = None
    alignment_heads: tuple[tuple[int, int], ...] = ()  # (layer, head)
    median_filter_width: int = 7  # in positions, of the alignment's smoothing
    # Some encoders move speech away from the position at which it was heard. These of their heads
    # do so. Their mean weights are a window's time map, which leads from position to time.
    time_map_heads: tuple[tuple[int, int], ...] = ()
    warnings: tuple[str, ...] = ()  # what is wrong with the checkpoint, yet leaves it usable

    @property
    def encoder_layer_parameters(self) -> int:
        width = self.encoder.hidden_size
        return width * (4 * width + 2 * self.encoder.intermediate_size)

    @property
    def text_token_ids(self) -> range:
        """The part of the vocabulary in which text is written."""
        return range(self.vocab_size)

    @property
    def abilities(self) -> list[str]:
        """What requests may ask of the model, in the words of ListModels."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SpeechSpec(ModelSpec):
    kind = "speech"

    window_samples: int  # the most that one encoder pass takes
    seconds_per_position: float  # of the encoder's output
    languages: dict[str, int]  # token by code, such as "en"; empty if it knows only English
    translates: bool
    default_language: str = ""  # of a model that was tuned for one: a code or an English name
    reads_context: bool = True  # Earlier text, such as a prompt or hotwords, guides it.

    @property
    def target_languages(self) -> list[str]:
        return ["en"] if self.translates else []

    @property
    def abilities(self) -> list[str]:
        optional = {"translate": self.translates, "detect_language": bool(self.languages)}
        optional["prompt"] = self.reads_context
        return ["transcribe", "word_timestamps", "live", *filter(optional.get, optional)]


@dataclass(frozen=True, kw_only=True)
class VisionSpec(ModelSpec):
    kind = "vision"

    image_size: int
    resample: int  # one of Pillow's filters

    @property
    def abilities(self) -> list[str]:
        return ["caption"]


class CudaProbe(NamedTuple):
    devices: int  # that can run our code
    why_none: str = ""

    def error(self) -> StartupError:
        return StartupError(f"--device cuda: CUDA is not available, because {self.why_none}")


DeviceChoice = Literal["auto", "cpu", "cuda"]
PrecisionChoice = Literal["auto", "float32", "float16", "bfloat16", "int8"]
KernelsChoice = Literal["auto", "amx", "avx512_vnni", "avx_vnni", "avx2", "neon", "torch"]

# For the processes that host the services; read when torch is imported.
PROCESS_ENVIRONMENT = {
    # Threads spin across the gaps between kernels, then sleep: the other service needs the cores.
    "GOMP_SPINCOUNT": "3000",
    "KMP_BLOCKTIME": "0",
    # Activations are reused from the heap, instead of being mapped and faulted in for each layer.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    # A thread's own arena is made of 64 MB heaps, which are unmapped whatever that threshold is.
    "MALLOC_ARENA_MAX": "1",
    # CUDA IPC cannot share expandable segments.
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False",
}


@dataclass(frozen=True)
class ReplicaConfig:
    name: str  # of the model, as it is served
    source: str  # a hub name or a folder
    device: DeviceChoice = "auto"
    precision: PrecisionChoice = "auto"
    kernels: KernelsChoice = "auto"  # on a CPU
    # Cross and self slots. None: sized from free memory.
    slots: int | None = None
    self_slots: int | None = None
    # The most cross slots to size from free memory. None: as many as are useful.
    max_slots: int | None = None
    # Its part of the device's free memory. None: all of it.
    memory_bytes: int | None = None
    # False: the step runs uncompiled. On a CPU, compiling starts a child process.
    compile: bool = True
    # True: no compiler is started, and a CPU's step is compiled only if the cache has it.
    compile_cached_only: bool = False
    # None: on where `precision` is "auto" on a CPU and these very weights are known to bear it.
    cached_tail: bool | None = None
    # For tensor work, in the encoder and in the decoder. None: every core that we may use.
    threads: int | None = None
    # A writer that spends longer on one piece of work is hung. One encoder pass of a large model
    # on a busy CPU can take a good part of it.
    work_seconds: float = 120.0
