"""Internal: the server's settings, with their defaults and checks."""

import ipaddress
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from model_runtime.config import (
    DeviceChoice,
    KernelsChoice,
    PrecisionChoice,
    ReplicaConfig,
)
from slotstream.logs import LogFormat, LogLevel


def _as_list(value: object) -> object:
    """A variable holds a list as `a,b`, and a file may give one item without brackets."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, Mapping) else value


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _auto(value: object) -> object:
    return None if _lower(value) == "auto" else value


def _check_key(key: str) -> str:
    if not key or not all("!" <= character <= "~" for character in key):
        raise ValueError("a key is ASCII text without spaces, because it travels in a header")
    return key


def _check_file(path: Path) -> Path:
    if not path.expanduser().is_file():
        raise ValueError(f"there is no file {path}")
    return path.expanduser().absolute()


_Count = Annotated[PositiveInt | None, BeforeValidator(_auto)]
_File = Annotated[Path, AfterValidator(_check_file)]
_Key = Annotated[str, AfterValidator(_check_key)]
_Port = Annotated[int, Field(ge=0, le=65535)]
_Precision = Annotated[PrecisionChoice, BeforeValidator(_lower)]
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ModelEntry(BaseModel):
    """One served model. What it leaves unset comes from the setting of the same name."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    source: str = Field(min_length=1)  # a hub name or a folder
    revision: str | None = None  # on the hub: a branch, a tag or a commit; also source@revision
    name: str = Field("", min_length=1)  # by default, the last part of the source
    replicas: _Count = None
    slots: _Count = None
    self_slots: _Count = None
    precision: _Precision | None = None

    @property
    def checkpoint(self) -> str:
        """The source with its revision, as `open_checkpoint` takes it."""
        return f"{self.source.partition('@')[0]}@{self.revision}" if self.revision else self.source

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, value: object) -> object:
        if isinstance(value, str):
            name, _, source = value.partition("=")
            named = "=" in value and not Path(value).is_dir()
            value = {"name": name, "source": source} if named else {"source": value}
        if isinstance(value, Mapping) and isinstance(source := value.get("source", 0), str):
            local = source.startswith((".", "/", "~")) or Path(source).is_dir()
            path = source if local else source.partition("@")[0]
            return {"name": PurePath(path).name or Path.cwd().name, **value}
        return value


class Settings(BaseSettings):
    """Each field is a flag of `serve`, a SLOTSTREAM_* variable and a key of the config file."""

    model_config = SettingsConfigDict(
        frozen=True,
        extra="forbid",
        env_prefix="SLOTSTREAM_",
        env_prefix_target="all",
        env_ignore_empty=True,
        str_strip_whitespace=True,
        hide_input_in_errors=True,
    )

    models: Annotated[tuple[ModelEntry, ...], NoDecode, BeforeValidator(_as_list)] = Field(
        (),
        validation_alias=AliasChoices("models", "model"),
        description="A model to serve, as [NAME=]ID_OR_FOLDER. Default: a Whisper and a BLIP.",
    )
    loadable: Annotated[tuple[ModelEntry, ...], NoDecode, BeforeValidator(_as_list)] = Field(
        (), description="A further model, which `slotstream models load` may load while serving."
    )
    idle_unload: _Seconds | None = Field(
        None, description="Unload a model that is unused this long, until a request needs it."
    )
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: _Port = Field(50051, description="The gRPC port; 0 takes any free one.")
    http_port: _Port = Field(8000, description="The HTTP port; 0 takes any free one.")
    wyoming_port: _Port | None = Field(
        None, description="A port for Home Assistant, which asks for no key. Default: none."
    )

    device: Annotated[DeviceChoice, BeforeValidator(_lower)] = Field(
        "auto", description="Where the models run."
    )
    precision: _Precision = Field(
        "auto", description="auto is the fastest that keeps accuracy; float32 is exact."
    )
    kernels: Annotated[KernelsChoice, BeforeValidator(_lower)] = Field(
        "auto", description="The CPU kernels. auto is the fastest that the processor can run."
    )
    slots: _Count = Field(
        None, description="Windows that a replica holds at once. Default: from free memory."
    )
    self_slots: _Count = Field(
        None, description="Token sequences that a replica holds at once. Default: from free memory."
    )
    replicas: PositiveInt = Field(1, description="Replicas of each model.")
    compile: bool = Field(
        True, description="Compile the decoder's step, for faster text; on a CPU, while serving."
    )
    compile_cached_only: bool = Field(
        False, description="Use a step that an earlier start compiled, but never compile one."
    )
    cached_tail: Annotated[bool | None, BeforeValidator(_auto)] = Field(
        None, description="Skip encoding a short clip's padding. Default: where accuracy holds."
    )
    threads: _Count = Field(
        None, description="Threads of each encoder and decoder. Default: every core."
    )
    reuse: bool = Field(True, description="Keep encoded media, so that a repeat skips the encoder.")
    windows_in_flight: PositiveInt = Field(
        8, description="Windows of a recording that run at once."
    )

    executor: Annotated[Literal["ray", "process", "thread"], BeforeValidator(_lower)] = Field(
        "ray", description="What runs the services: Ray actors, child processes, or this process."
    )
    ray_address: str | None = Field(
        None, description="A Ray cluster to run on, such as auto. Default: a private local one."
    )
    min_nodes: PositiveInt = Field(
        1, description="Nodes of that cluster to wait for, before replicas are placed."
    )
    node_timeout: _Seconds = Field(
        1200, description="Seconds to wait for them. Then the nodes that have joined are used."
    )
    detach: bool = Field(False, description="Leave the service running on the cluster, and return.")
    gateways: PositiveInt = Field(
        1, description="Gateways: processes on the same ports, or with --detach each on a node."
    )
    redis_url: str | None = Field(
        None,
        repr=False,
        description="The Redis through which detached gateways share the replicas.",
    )

    max_upload_bytes: ByteSize = Field(
        ByteSize(4 << 30), gt=0, description="The largest file, in bytes or as in 500MB or 4GiB."
    )
    max_audio_seconds: _Seconds = Field(24 * 3600, description="The longest recording.")
    max_image_pixels: PositiveInt = Field(250_000_000, description="The largest image.")
    media_memory: Annotated[ByteSize | None, BeforeValidator(_auto)] = Field(
        None,
        ge=64 << 20,
        description="Memory for a gateway's media. Default: 1GiB, or an eighth of what is free.",
    )
    max_requests: PositiveInt = Field(
        256, description="Requests that a gateway holds, running or queued. More are refused."
    )
    max_sockets: PositiveInt = Field(
        512, description="WebSockets and Wyoming connections that a gateway holds open."
    )
    idle_timeout: _Seconds = Field(
        600, description="Seconds without audio after which such a connection is closed."
    )
    request_timeout: _Seconds | None = Field(
        None, description="Seconds after which a request, unless live, is ended. Default: never."
    )
    upload_timeout: _Seconds = Field(60, description="Seconds to wait for a client's next chunk.")
    reader_timeout: _Seconds = Field(
        120, description="Seconds to wait for a client that has stopped reading."
    )
    replica_timeout: _Seconds = Field(
        90, description="Seconds that a request waits for a lost replica to come back."
    )
    hang_seconds: _Seconds = Field(20, description="A worker that is silent this long is replaced.")
    drain_timeout: float = Field(
        30, ge=0, description="Seconds that running requests get to finish at shutdown."
    )

    log_level: Annotated[LogLevel, BeforeValidator(_lower)] = Field(
        "info", description="info has one line for each request."
    )
    log_format: Annotated[LogFormat, BeforeValidator(_lower)] = Field(
        "text", description="json prints one object a line."
    )

    tls_cert: _File | None = Field(None, description="A PEM certificate chain, for both ports.")
    tls_key: _File | None = Field(None, description="The certificate's private key, as PEM.")
    api_keys: Annotated[tuple[_Key, ...], NoDecode, BeforeValidator(_as_list)] = Field(
        (), repr=False, description="Keys, of which every call must carry one."
    )
    admin_key: _Key | None = Field(
        None, repr=False, description="The key that lists and evicts slots and requests."
    )
    insecure: bool = Field(False, description="Allow listening beyond loopback without API keys.")

    @property
    def listed_models(self) -> tuple[ModelEntry, ...]:
        return self.models + self.loadable

    @field_validator("models", "loadable")
    @classmethod
    def _check_names(
        cls, models: tuple[ModelEntry, ...], earlier: ValidationInfo
    ) -> tuple[ModelEntry, ...]:
        names = [model.name for model in (*earlier.data.get("models", ()), *models)]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two are named {name}; name them apart, as in NAME=ID_OR_FOLDER")
        return models

    @field_validator("redis_url")
    @classmethod
    def _check_redis_url(cls, url: str | None) -> str | None:
        if url is not None and not url.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("write it as redis://[:PASSWORD@]HOST:PORT")
        return url

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not (_is_loopback(self.host) or self.api_keys or self.insecure):
            raise ValueError(
                f"listening on {self.host} would let anyone in: "
                "set SLOTSTREAM_API_KEYS, or pass --insecure"
            )
        if self.admin_key in self.api_keys:
            raise ValueError("admin_key must differ from every one of api_keys")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("TLS needs both tls_cert and tls_key")
        if self.executor != "ray" and (self.ray_address or self.detach):
            raise ValueError(
                f"executor {self.executor} runs on one machine; ray_address and detach need ray"
            )
        if self.gateways > 1 and self.detach and self.redis_url is None:
            raise ValueError("detached gateways need redis_url, through which they find each other")
        return self

    def replica_config(self, model: ModelEntry) -> ReplicaConfig:
        return ReplicaConfig(
            name=model.name,
            source=model.checkpoint,
            device=self.device,
            precision=model.precision or self.precision,
            kernels=self.kernels,
            slots=model.slots or self.slots,
            self_slots=model.self_slots or self.self_slots,
            compile=self.compile,
            compile_cached_only=self.compile_cached_only,
            cached_tail=self.cached_tail,
            threads=self.threads,
            work_seconds=6 * self.hang_seconds,
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
