"""Internal: reads the settings from flags, SLOTSTREAM_* variables and a YAML file."""

import difflib
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource

from model_runtime.config import StartupError
from slotstream.settings import ModelEntry, Settings


def load_settings(config_file: str | Path | None = None, **overrides: Any) -> Settings:
    """Overrides beat variables, which beat the file. An override of None is one not given."""
    saved = _read_file(Path(config_file).expanduser()) if config_file else {}
    given = {_field_name(key): value for key, value in overrides.items() if value is not None}
    try:
        return Settings(**(saved | EnvSettingsSource(Settings)() | given))
    except ValidationError as error:
        # A mistyped key is the cause of the one that is missing.
        first = max(error.errors(), key=lambda each: each["type"] == "extra_forbidden")
        # Not chained: the original holds the values, and some of those are keys.
        raise StartupError(_describe(first)) from None


def _field_name(key: str) -> str:
    name = key.strip().lower().replace("-", "_")
    return "models" if name == "model" else name


def _read_file(path: Path) -> dict[str, Any]:
    try:
        # Text copied from a web page has no-break spaces, which YAML takes for letters.
        root = yaml.compose(path.read_bytes().replace("\xa0".encode(), b" "), yaml.SafeLoader)
        values = None if root is None else _plain(root)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartupError(f"{path}{line}: {error.problem}") from None
    except yaml.YAMLError:
        raise StartupError(f"cannot read {path}: save it as UTF-8 text") from None
    if values is not None and not isinstance(values, dict):
        raise StartupError(f"{path} must hold one setting a line, as in `port: 50051`")
    return values or {}


def _plain(node: yaml.Node) -> Any:
    """Leaves scalars as text for the fields to parse: YAML would read the key 0123 as 83."""
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return None if node.tag.endswith(":null") else node.value
    inherited: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        name = _field_name(str(key.value))
        if name in own:
            raise yaml.MarkedYAMLError(problem=f"{name} is set twice", problem_mark=key.start_mark)
        if name == "<<" and isinstance(value, yaml.MappingNode):
            inherited = _plain(value)
        else:
            own[name] = _plain(value)
    return {name: value for name, value in (inherited | own).items() if value is not None}


def _describe(error: ErrorDetails) -> str:
    location = error["loc"]
    where = " ".join(f"entry {part + 1}" if isinstance(part, int) else part for part in location)
    if error["type"] == "extra_forbidden":
        known = Settings.model_fields if len(location) == 1 else ModelEntry.model_fields
        close = difflib.get_close_matches(str(location[-1]), known, n=1)
        return f"unknown setting {where!r}" + (f"; did you mean {close[0]}?" if close else "")
    problem = error["msg"].removeprefix("Value error, ")
    if not location:
        return problem
    shown = isinstance(error["input"], str | int | float)
    if shown and Settings.model_fields[_field_name(str(location[0]))].repr:
        where += f" ({error['input']!r})"
    return f"bad setting {where}: {problem[0].lower()}{problem[1:]}"
