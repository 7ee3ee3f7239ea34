"""`slotstream transcribe`."""

from enum import StrEnum
from typing import Annotated, cast

from typer import Argument, BadParameter, Option

from slotstream import subtitles
from slotstream.cli import batch, files, flags
from slotstream.cli.live import transcribe_live
from slotstream.cli.target import Target
from slotstream.cli.transcripts import TranscriptFormat, TranscriptFormatter
from slotstream.client.options import LiveOptions, TranscribeOptions


class _EncodingChoice(StrEnum):
    PCM_S16LE = "pcm_s16le"
    PCM_F32LE = "pcm_f32le"
    MULAW = "mulaw"
    ALAW = "alaw"


def transcribe(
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
    format: Annotated[
        TranscriptFormat, Option(help="json prints one object a line.")
    ] = TranscriptFormat.TEXT,
    max_line_width: Annotated[
        int, Option(min=2, max=1000, metavar="N", help="Columns in a line of subtitles.")
    ] = subtitles.LINE_WIDTH,
    word_timestamps: Annotated[
        bool, Option("--word-timestamps", help="Time each word, for json and exact subtitles.")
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
    formatter = TranscriptFormatter(format, max_line_width)
    options = TranscribeOptions(
        model=target.served_name,
        priority=priority.value if priority else None,
        language=language,
        language_candidates=language_candidates,
        task="translate" if translate else None,
        target_language=target_language,
        prompt=prompt,
        hotwords=hotwords,
        word_timestamps=word_timestamps,
        vad=vad,
        condition_on_previous_text=condition_on_previous_text,
        split_channels=split_channels,
        track=track,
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
        paced = cast(LiveOptions, {**options, "silence_seconds": silence_seconds})
        transcribe_live(target, sample_rate, encoding.value, paced, formatter)
        return
    if silence_seconds is not None:
        raise BadParameter("--silence-seconds needs --live")
    work = batch.FileTask(
        stream=lambda client, audio: client.transcribe_stream(audio, **options),
        render=formatter.whole,
        format=format,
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
