"""`slotstream caption`."""

from functools import partial
from typing import Annotated

from typer import Argument, Context, Option

from slotstream.cli import batch, files, flags, formats
from slotstream.cli.flags import OutputFormat
from slotstream.cli.target import Target
from slotstream.cli.terminal import json_line
from slotstream.cli.transcripts import text_lines
from slotstream.client.options import CaptionOptions
from slotstream.client.records import score
from slotstream.client.results import Collector


def caption(
    context: Context,
    images: Annotated[
        list[str],
        Argument(metavar="IMAGE", help="Images, folders of them, or - for standard input."),
    ],
    server: flags.OptionalServer = None,
    model: flags.Model = None,
    prompt: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A beginning to continue. Repeat it for several captions."),
    ] = None,
    alt_text: Annotated[
        bool, Option("--alt-text", help="Write a sentence fit for an alt attribute.")
    ] = False,
    format: Annotated[OutputFormat, Option(help=formats.FORMAT_HELP)] = OutputFormat.TEXT,
    output_dir: flags.OutputDir = None,
    skip_existing: flags.SkipExisting = False,
    concurrency: flags.Concurrency = 8,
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
    """Caption images."""
    target = Target("vision", server, model, device, precision, api_key, tls_ca or tls, wait)
    options = CaptionOptions(
        model=target.served_name,
        priority=priority.value if priority else None,
        prompt=prompt,
        alt_text=alt_text,
        num_beams=num_beams,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        repetition_penalty=repetition_penalty,
        suppress_words=suppress_words,
    )
    work = batch.FileTask(
        stream=lambda client, image: client.caption_stream(image, **options),
        renderers={each: partial(_render, each) for each in formats.chosen(context, format)},
        other_media=files.RECORDINGS,
    )
    batch.run(work, images, target, output_dir, skip_existing, concurrency)


def _render(format: OutputFormat, file: str, events: Collector) -> str:
    result = events.caption()
    captions = [segment.text for segment in result.captions]
    if format is OutputFormat.TEXT:
        return text_lines(captions)
    return json_line(
        {
            "file": file,
            "text": result.text,
            "captions": captions,
            "avg_logprobs": [score(segment.avg_logprob) for segment in result.captions],
            "finish_reason": result.finish_reason,
            "warnings": result.warnings,
        }
    )
