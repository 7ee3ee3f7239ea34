"""`slotstream transcribe`."""

import re
from enum import StrEnum
from functools import partial
from typing import Annotated, cast

from typer import Argument, BadParameter, Context, Option

from slotstream.cli import batch, files, flags, formats
from slotstream.cli.formats import DEFAULTS
from slotstream.cli.live import transcribe_live
from slotstream.cli.target import Target
from slotstream.cli.transcripts import LiveFormatter, TranscriptFormat, TranscriptFormatter
from slotstream.client.options import LiveOptions, TranscribeOptions
from slotstream.client.results import Collector

_TIME = re.compile(r"(\d{1,9}(:[0-5]?\d){0,2})(\.\d+)?")


class _EncodingChoice(StrEnum):
    PCM_S16LE = "pcm_s16le"
    PCM_F32LE = "pcm_f32le"
    MULAW = "mulaw"
    ALAW = "alaw"


def transcribe(
    context: Context,
    recordings: Annotated[
        list[str],
        Argument(
            metavar="FILE",
            help="Audio or video files, folders of them, or - for standard input.",
        ),
    ],
    server: flags.OptionalServer = None,
    model: flags.Model = None,
    language: Annotated[
        str | None, Option(metavar="NAME", help="Such as en or german. [default: detected]")
    ] = None,
    translate: Annotated[bool, Option("--translate", help="Translate into English.")] = False,
    target_language: Annotated[
        str | None, Option(metavar="NAME", help="Translate into this language, if the model can.")
    ] = None,
    start: Annotated[
        str | None, Option(metavar="TIME", help="Begin here: seconds, M:SS or H:MM:SS.")
    ] = None,
    end: Annotated[
        str | None, Option(metavar="TIME", help="Stop here. Times stay those of the file.")
    ] = None,
    format: Annotated[TranscriptFormat, Option(help=formats.FORMAT_HELP)] = TranscriptFormat.TEXT,
    max_line_width: formats.MaxLineWidth = DEFAULTS.max_line_width,
    max_lines: formats.MaxLines = DEFAULTS.max_lines,
    min_duration: formats.MinDuration = DEFAULTS.min_duration,
    max_duration: formats.MaxDuration = DEFAULTS.max_duration,
    min_gap: formats.MinGap = DEFAULTS.min_gap,
    max_chars_per_second: formats.MaxCharsPerSecond = DEFAULTS.max_chars_per_second,
    word_timestamps: Annotated[
        bool, Option("--word-timestamps", help="Time each word, for json. Subtitles always do.")
    ] = False,
    output_dir: flags.OutputDir = None,
    skip_existing: flags.SkipExisting = False,
    concurrency: flags.Concurrency = 8,
    live: Annotated[
        bool,
        Option("--live", help="Read mono samples, WebM or Ogg from -, as they come."),
    ] = False,
    sample_rate: Annotated[int, Option(metavar="HZ", help="Of --live samples.")] = 16000,
    encoding: Annotated[
        _EncodingChoice, Option(help="Of --live samples.")
    ] = _EncodingChoice.PCM_S16LE,
    silence_seconds: Annotated[
        float | None, Option(metavar="SECONDS", help="A shorter pause to make --live text final.")
    ] = None,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="Text taken to come before. It sets the style.")
    ] = None,
    hotwords: Annotated[
        list[str] | None,
        Option("--hotword", metavar="WORD", help="A name or term to favour. May be repeated."),
    ] = None,
    language_candidates: Annotated[
        list[str] | None,
        Option("--language-candidate", metavar="NAME", help="Limit detection. May be repeated."),
    ] = None,
    vad: Annotated[
        bool | None, Option("--vad/--no-vad", help="Skip what holds no speech. [default: vad]")
    ] = None,
    condition_on_previous_text: Annotated[
        bool,
        Option("--condition-on-previous-text", help="Prompt each window with the text before."),
    ] = False,
    split_channels: Annotated[
        bool, Option("--split-channels", help="Transcribe each channel by itself.")
    ] = False,
    channel_names: formats.ChannelNames = None,
    track: Annotated[int | None, Option(metavar="N", help="The audio track, from 0.")] = None,
    num_beams: flags.NumBeams = None,
    max_new_tokens: flags.MaxNewTokens = None,
    temperature: flags.Temperature = None,
    seed: flags.Seed = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    suppress_words: flags.SuppressWords = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    api_key: flags.ApiKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
    wait: flags.Wait = None,
    priority: flags.Priority = None,
) -> None:
    """Transcribe recordings, or live audio."""
    target = Target("speech", server, model, device, precision, api_key, tls_ca or tls, wait)
    wanted = formats.chosen(context, format)
    rules = formats.subtitle_rules(
        max_line_width, max_lines, min_duration, max_duration, min_gap, max_chars_per_second
    )
    if channel_names and not split_channels:
        raise BadParameter("--channel-name needs --split-channels")
    start_seconds, end_seconds = _seconds("--start", start), _seconds("--end", end)
    if end_seconds is not None and end_seconds <= (start_seconds or 0):
        raise BadParameter("--end must be after --start")
    options = TranscribeOptions(
        model=target.served_name,
        priority=priority.value if priority else None,
        language=language,
        language_candidates=language_candidates,
        task="translate" if translate else None,
        target_language=target_language,
        prompt=prompt,
        hotwords=hotwords,
        word_timestamps=word_timestamps or any(each.has_cues for each in wanted),
        vad=vad,
        condition_on_previous_text=condition_on_previous_text,
        split_channels=split_channels,
        track=track,
        start_seconds=start_seconds,
        end_seconds=end_seconds,
        num_beams=num_beams,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        repetition_penalty=repetition_penalty,
        suppress_words=suppress_words,
    )
    if live:
        if recordings != ["-"] or output_dir or skip_existing:
            raise BadParameter("--live reads standard input (-) and writes standard output")
        if len(wanted) > 1 or start or end:
            raise BadParameter("--live takes one --format, and neither --start nor --end")
        # The end of a turn tells that no word is about to join the last cue.
        mode = {"silence_seconds": silence_seconds, "turn_events": format.has_cues}
        paced = cast(LiveOptions, {**options, **mode})
        transcribe_live(target, sample_rate, encoding.value, paced, LiveFormatter(format, rules))
        return
    if silence_seconds is not None:
        raise BadParameter("--silence-seconds needs --live")
    formatter = TranscriptFormatter(rules, (channel_names or []) if split_channels else None)
    work = batch.FileTask(
        stream=lambda client, audio: client.transcribe_stream(audio, **options),
        renderers={each: partial(_render, formatter, each) for each in wanted},
        other_media=files.IMAGES,
    )
    batch.run(
        work,
        recordings,
        target,
        output_dir=output_dir,
        skip_existing=skip_existing,
        concurrency=concurrency,
    )


def _render(
    formatter: TranscriptFormatter, format: TranscriptFormat, file: str, events: Collector
) -> str:
    return formatter.whole(format, file, events.transcript())


def _seconds(flag: str, typed: str | None) -> float | None:
    if typed is None:
        return None
    if not (time := _TIME.fullmatch(typed.strip().replace(",", "."))):
        raise BadParameter(f"{flag} must be a time such as 90, 1:30 or 0:01:30.5, not {typed!r}")
    parts = enumerate(reversed(time[1].split(":")))
    return float(time[3] or 0) + sum(int(part) * 60.0**place for place, part in parts)
