"""Internal: where the log goes, as text or JSON, and how a worker's lines reach the launcher."""

import datetime
import json
import logging
import os
from typing import Any, Literal, NamedTuple

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]

_PACKAGES = ("slotstream", "cache_daemon", "encoder_svc", "decoder_svc", "model_runtime")
_LEVEL = "_SLOTSTREAM_LOG_LEVEL"  # how a worker learns it


class Line(NamedTuple):
    """A record of another process."""

    level: int
    text: str
    fields: dict[str, Any]  # from `extra={"fields": ...}`: what the text says, for JSON

    @classmethod
    def of(cls, record: logging.LogRecord) -> "Line":
        return cls(
            record.levelno, logging.Formatter().format(record), getattr(record, "fields", {})
        )

    def log(self, logger: logging.Logger) -> None:
        logger.log(self.level, "%s", self.text, extra={"fields": self.fields})


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line, time = Line.of(record), datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        head = {"time": time.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
        return json.dumps({**head, "message": line.text, **line.fields})


def worker_environment() -> dict[str, str]:
    """Returns the variables with which a worker logs at this process's level."""
    return {_LEVEL: logging.getLevelName(logging.getLogger(_PACKAGES[0]).level or logging.INFO)}


def log_to(handler: logging.Handler, level: LogLevel | None = None) -> None:
    """Sends `handler` our own lines from that level up, and the libraries' warnings."""
    logging.getLogger().addHandler(handler)
    name = (level or os.environ.get(_LEVEL, "info")).upper()
    handler.setLevel(name)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(name)


def log_to_stderr(
    level: LogLevel = "info", format: LogFormat = "text", *, times: bool = True
) -> None:
    """Logs to standard error, unless the program has already chosen where its log goes."""
    if logging.getLogger().handlers:
        return
    handler = logging.StreamHandler()
    layout = "%(asctime)s %(levelname)-7s %(message)s" if times else "%(message)s"
    as_text = logging.Formatter(layout, "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(JsonFormatter() if format == "json" else as_text)
    log_to(handler, level)
    if format == "json":  # Nothing else may be printed between its lines.
        logging.captureWarnings(True)
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
