"""Reads protobuf messages into the dataclasses whose fields have the same names."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from slotstream.client import results
from slotstream.client.results import Event
from slotstream_protos.v1 import events_pb2

T = TypeVar("T")

_EVENTS: dict[str, type[Event]] = {
    "started": results.Started,
    "delta": results.TextDelta,
    "retract": results.Retract,
    "segment": results.Segment,
    "done": results.Done,
    "speech_started": results.SpeechStarted,
    "speech_stopped": results.SpeechStopped,
    "committed": results.Committed,
    "turn": results.Turn,
}
_field_types: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def read(kind: type[T], message: Message) -> T:
    types = _field_types(kind)
    return kind(**{name: _read_field(message, name, types[name]) for name in types})


def read_event(message: events_pb2.Event) -> Event | None:
    """None for a kind of event that a later server added."""
    name = message.WhichOneof("event")
    return read(_EVENTS[name], getattr(message, name)) if name else None


def _read_field(message: Message, name: str, kind: Any) -> Any:
    field, value = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
    if get_origin(kind) is list:
        return [_read_value(field, item, get_args(kind)[0]) for item in value]
    if get_origin(kind) is dict:
        return dict(value)
    if type(None) in get_args(kind) and not message.HasField(name):
        return None
    return _read_value(field, value, kind)


def _read_value(field: Any, value: Any, kind: Any) -> Any:
    match field.type:
        case FieldDescriptor.TYPE_MESSAGE:
            return read(kind, value)
        case FieldDescriptor.TYPE_ENUM:
            known = field.enum_type.values_by_number.get(value)  # A later server may add values.
            return known.name.rpartition("_")[2].lower() if known else "unknown"
        case FieldDescriptor.TYPE_FLOAT:
            # The digits that 32 bits hold: 0.2, not 0.20000000298023224.
            return float(f"{value:.7g}")
    return value
