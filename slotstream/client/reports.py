"""What a server says about itself. models.proto and admin.proto describe each field."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ModelLimits:
    max_beams: int
    max_tokens: int
    max_upload_bytes: int
    max_message_bytes: int
    max_audio_seconds: float
    max_image_pixels: int


@dataclass(frozen=True)
class Model:
    name: str
    aliases: list[str]
    kind: str
    family: str
    is_default: bool
    abilities: list[str]
    languages: list[str]
    limits: ModelLimits
    ready_replicas: int
    target_languages: list[str] = field(default_factory=list)
    state: str = "loaded"


@dataclass(frozen=True)
class Slot:
    request_id: str
    model: str
    replica: str
    kind: str
    index: int
    state: str
    age_seconds: float
    tokens: int
    bytes: int


@dataclass(frozen=True)
class RunningRequest:
    request_id: str
    model: str
    kind: str
    state: str
    age_seconds: float
    gateway: str
    tokens: int
    audio_seconds: float


@dataclass(frozen=True)
class Eviction:
    request_ids: list[str]
    slots: list[Slot]
    freed_bytes: int
    dry_run: bool
    unreachable: list[str]


@dataclass(frozen=True)
class SlotCounts:
    total: int
    free: int
    leased: int
    cached: int
    quarantined: int
    bytes_each: int


@dataclass(frozen=True)
class CacheStats:
    epoch: str
    device: str
    precision: str
    cross_slots: SlotCounts
    self_slots: SlotCounts
    queued_windows: int
    leases: int
    reuse_hits: int
    evictions: int
    stale_writes: int
    pid: int
    memory_bytes: int = 0


@dataclass(frozen=True)
class EncoderStats:
    windows: int
    tail_windows: int
    batches: int
    busy_seconds: float
    current_seconds: float
    cached_tail: bool
    pid: int
    mode: str = ""
    warnings: list[str] = field(default_factory=list)
    memory_bytes: int = 0


@dataclass(frozen=True)
class DecoderStats:
    steps: int
    rows: int
    positions: int
    reused_positions: int
    recompilations: int
    busy_seconds: float
    current_seconds: float
    mode: str
    attention: str
    warnings: list[str]
    pid: int
    kernels: str = ""
    memory_bytes: int = 0


@dataclass(frozen=True)
class ReplicaStats:
    replica: str
    model: str
    ready: bool
    restarts: int
    cache: CacheStats
    encoder: EncoderStats
    decoder: DecoderStats


@dataclass(frozen=True)
class GatewayStats:
    gateway: str
    uptime_seconds: float
    running_requests: int
    started_requests: int
    ended_requests: dict[str, int]
    refused_requests: int
    audio_seconds: float
    fallbacks: int
    retries: int
    arriving_requests: int = 0
    rejected_requests: dict[str, int] = field(default_factory=dict)
    media_bytes: int = 0


@dataclass(frozen=True)
class Stats:
    replicas: list[ReplicaStats]
    gateways: list[GatewayStats]
    unreachable: list[str]
