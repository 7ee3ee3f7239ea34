"""Describes the public surface as facts, one a line, such that an addition changes no line.

At a release, `python -m tests.support.surface > tests/released_surface.txt` records them.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import typing
from types import UnionType
from unittest import mock

import httpx
import typer
from fastapi.routing import APIWebSocketRoute
from google.protobuf import descriptor_pb2
from prometheus_client.parser import text_string_to_metric_families

import slotstream
from slotstream.cli import app
from slotstream.gateway.http import create_app
from slotstream.gateway.http.forms import Form
from slotstream.settings import ModelEntry, Settings
from slotstream_protos import v1
from tests.support.processes import SPEECH


def everything(server):
    return {*protos(), *library(), *commands(), *settings(), *routes(server), *metrics(server)}


def protos():
    for module in pkgutil.iter_modules(v1.__path__):
        if module.name.endswith("_pb2"):
            saved = importlib.import_module(f"{v1.__name__}.{module.name}").DESCRIPTOR.serialized_pb
            file = descriptor_pb2.FileDescriptorProto.FromString(saved)
            yield from _proto_types(f"proto {file.name} {file.package}", file, file.message_type)
            for service in file.service:
                for call in service.method:
                    sends = "stream " * call.client_streaming + call.input_type
                    gets = "stream " * call.server_streaming + call.output_type
                    yield f"proto {file.package}.{service.name}/{call.name}({sends}) -> {gets}"


def _proto_types(scope, parent, messages):
    for kind in parent.enum_type:
        yield from (f"{scope}.{kind.name}.{value.name} = {value.number}" for value in kind.value)
    for message in messages:
        yield (name := f"{scope}.{message.name}")
        yield from _proto_types(name, message, message.nested_type)
        for field in message.field:
            words = [field.type_name or field.Type.Name(field.type)]
            words += ["repeated"] * (field.label == field.LABEL_REPEATED)
            if field.HasField("oneof_index"):
                words.append(f"in {message.oneof_decl[field.oneof_index].name}")
            yield f"{name}.{field.name} = {field.number}: {' '.join(words)}"


def library():
    for name in slotstream.__all__:
        value = getattr(slotstream, name)
        yield (path := f"python {name}")
        if dataclasses.is_dataclass(value):
            yield from _result(path, value)
        elif inspect.isfunction(value):
            yield from _function(path, value)
        elif inspect.isclass(value):
            yield from (f"{path} is {base.__name__}" for base in value.__mro__ if _builtin(base))
            for member, method in inspect.getmembers(value, inspect.isfunction):
                if not member.startswith("_") or member.endswith("__"):
                    yield from _function(f"{path}.{member}", method)
        else:
            yield from (f"{path}: {member.__name__}" for member in typing.get_args(value))


def _builtin(kind):
    return kind.__module__ == "builtins" and kind is not object


def _function(path, function):
    parameters = inspect.signature(function).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    yield f"{path} needs ({', '.join(needed)})" + " async" * inspect.iscoroutinefunction(function)
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD:
            [options] = typing.get_args(typing.get_type_hints(function)[parameter.name])
            yield from (f"{path}({name}=)" for name in options.__annotations__)
        else:
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{path}({parameter.name}{default}){place}"


def _result(path, kind):
    """Names a nested result by the way to it, because its class is not public."""
    for name, _ in inspect.getmembers(kind, lambda member: isinstance(member, property)):
        yield f"{path}.{name}"
    for name, hint in typing.get_type_hints(kind).items():
        yield f"{path}.{name}"
        for part in _parts(hint):
            if dataclasses.is_dataclass(part) and part.__name__ not in slotstream.__all__:
                yield from _result(f"{path}.{name}", part)
            else:
                yield f"{path}.{name}: {getattr(part, '__name__', part)}"


def _parts(hint):
    """The types and literal values that an annotation is made of."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return _parts(arguments[0])
    own = [] if origin in (typing.Literal, typing.Union, UnionType) else [origin or hint]
    return own + [part for argument in arguments for part in _parts(argument)]


def commands(command=None, path="command slotstream"):
    command = command or typer.main.get_command(app)
    yield f"{path} needs ({', '.join(p.name for p in command.params if p.required)})"
    for parameter in command.params:
        takes = "switch" if getattr(parameter, "is_flag", False) else "value"
        takes += " repeated" * (parameter.multiple or parameter.nargs == -1)
        for flag in parameter.opts + parameter.secondary_opts:
            yield f"{path} {flag}: {takes}, default {parameter.default}"
            variables = parameter.envvar or []
            for variable in [variables] if isinstance(variables, str) else variables:
                yield f"{path} {flag} ${variable}"
            if isinstance(kind := parameter.type_descriptor.annotation, enum.EnumType):
                yield from (f"{path} {flag} {choice.value}" for choice in kind)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{path} {name}")


def settings():
    yield f"setting variables begin with {Settings.model_config['env_prefix']}"
    for prefix, model in ("setting ", Settings), ("setting models.", ModelEntry):
        for name, field in model.model_fields.items():
            for alias in getattr(field.validation_alias, "choices", [name]):
                yield f"{prefix}{alias} = {'required' if field.is_required() else field.default}"
            choices = (part for part in _parts(field.annotation) if isinstance(part, str))
            yield from (f"{prefix}{name}: {choice}" for choice in choices)


def routes(server):
    for route in _flattened(create_app(server.gateway).routes):
        for method in ["WEBSOCKET"] if isinstance(route, APIWebSocketRoute) else route.methods:
            yield (name := f"route {method} {route.path}")
            yield from (f"{name} ?{query.name}" for query in route.dependant.query_params)
            if method == "POST":
                yield from (f"{name} {field}" for field in _form_fields(server, route.path))


def _flattened(routes):
    for route in routes:
        included = getattr(route, "original_router", None)
        yield from _flattened(included.routes) if included else [route]


def _form_fields(server, path):
    """The fields that the route looks for in a form, with their defaults and choices."""
    with mock.patch.object(Form, "take", autospec=True, side_effect=Form.take) as take:
        httpx.post(f"http://{server.http_address}{path}", files={"file": b"?"}, timeout=60)
    for call in take.call_args_list:
        _, name, kind, *default = call.args
        yield f"{name} = {default[0] if default else None}"
        yield from (f"{name}: {part}" for part in _parts(kind) if isinstance(part, str))


def metrics(server):
    with slotstream.Client(server.address) as client:
        client.transcribe(SPEECH)  # A series has no labels until it has a value.
    text = httpx.get(f"http://{server.http_address}/metrics").text
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            yield f"metric {sample.name}: {family.type}"
            yield from (f"metric {sample.name} {{{label}}}" for label in sample.labels)


if __name__ == "__main__":
    from tests.support.stack import TINY, Stack

    with Stack(TINY) as stack, stack.gateway() as server:
        print(*sorted(everything(server)), sep="\n")
