"""`--format`, which may be repeated, and the flags that shape subtitles."""

import re
from enum import StrEnum
from typing import Annotated, Any, TypeVar

from typer import BadParameter, Context, Option
from typer.core import TyperCommand, TyperOption

from slotstream.subtitles.rules import SubtitleRules

Choice = TypeVar("Choice", bound=StrEnum)

FORMAT_HELP = "json prints one object a line. With --output-dir, repeat it to write several."
DEFAULTS = SubtitleRules()

MaxLineWidth = Annotated[
    int, Option(min=2, max=1000, metavar="N", help="Columns in a line of subtitles.")
]
MaxLines = Annotated[int, Option(metavar="N", help="Lines in a cue.")]
MinDuration = Annotated[
    float | None,
    Option(
        metavar="SECONDS",
        help="The shortest cue. [default: 0.833, or less for cues under 32 columns]",
    ),
]
MaxDuration = Annotated[float, Option(metavar="SECONDS", help="The longest cue.")]
MinGap = Annotated[
    float,
    Option(metavar="SECONDS", show_default=False, help="Between two cues. [default: 0.083]"),
]
MaxCharsPerSecond = Annotated[
    float, Option(metavar="N", help="The reading speed of cues, where pauses allow it.")
]
ChannelNames = Annotated[
    list[str] | None,
    Option("--channel-name", metavar="NAME", help="Who speaks. Repeat it for each channel."),
]


class FormatsCommand(TyperCommand):
    """Keeps every `--format` for `chosen`. The option stays one value with a plain default."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = (each for each in self.params if isinstance(each, TyperOption))
        [option] = (each for each in options if each.name == "format")
        parser = self.make_parser(ctx)
        parser.add_option(obj=option, opts=option.opts, dest=option.name, action="append")
        ctx.meta[__name__] = parser.parse_args(list(args))[0].get("format", [])
        return super().parse_args(ctx, args)


def chosen(context: Context, last: Choice) -> list[Choice]:
    """Returns each format that the command line names, once. `last` is the option's value."""
    choices = {choice.value: choice for choice in type(last)}
    typed = dict.fromkeys(context.meta[__name__])
    for name in typed.keys() - choices.keys():
        known = ", ".join(map(repr, choices))
        raise BadParameter(f"{name!r} is not one of {known}.", param_hint="'--format'")
    return [choices[name] for name in typed] or [last]


def subtitle_rules(*values: Any) -> SubtitleRules:
    """Takes the values of the flags, in the order of the rules' fields."""
    try:
        return SubtitleRules(*values)
    except ValueError as error:
        raise BadParameter(re.sub(r"^\w+", lambda name: _flag(name[0]), str(error))) from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
