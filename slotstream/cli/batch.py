"""Runs `transcribe` or `caption` over any number of files."""

import asyncio
import io
import sys
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

import grpc
import typer

from slotstream.cli import files
from slotstream.cli.origins import Origin, noted_origin, origin_of
from slotstream.cli.target import RetryPolicy, Target
from slotstream.cli.terminal import FAILED, Display, describe, labelled, say
from slotstream.client.asynchronous import AsyncClient
from slotstream.client.results import Collector, Done, Event, Segment, Started
from slotstream.client.uploads import Media
from slotstream.errors import SlotstreamError

# So that one file which brings a replica down cannot hold up a run for ever.
_TRIES_ONCE_STARTED = 3


@dataclass(frozen=True)
class FileTask:
    """What a command does with each file."""

    stream: Callable[[AsyncClient, Media], AsyncGenerator[Event, None]]
    renderers: Mapping[str, Callable[[str, Collector], str]]  # by format
    other_media: frozenset[str]


@dataclass(frozen=True)
class _FileJob:
    path: Path
    outputs: dict[str, Path]  # by format; none for standard output
    labelled: bool


class _ExistingOutputs:
    """Finds what `--skip-existing` leaves to do, and tells of another input's outputs."""

    def __init__(self) -> None:
        self.skipped = 0
        self._unverified: list[str] = []

    def missing(self, path: Path, outputs: dict[str, Path]) -> dict[str, Path]:
        noted = {output: noted_origin(output) for output in outputs.values() if output.is_file()}
        own = _origin(path) if any(noted.values()) else None
        for output, origin in noted.items():
            if own and origin and origin.fingerprint != own.fingerprint:
                other = "another file of that name" if origin.name == own.name else origin.name
                say(
                    f"warning: {path}: skipped, but {output} was made from {other};"
                    " name both in one run, or use another --output-dir"
                )
                self.skipped += 1
                return {}  # Or talk.mp3.srt and talk.mp3.vtt would be of different recordings.
        if noted and not (own and all(noted.values())):
            self._unverified.append(f"{path}, for {next(iter(noted))}")
        missing = {format: output for format, output in outputs.items() if output not in noted}
        self.skipped += not missing
        return missing

    def report(self) -> None:
        if self._unverified:
            count, first = len(self._unverified), self._unverified[0]
            say(
                f"skipped by name alone, as the output's input is unknown: {count}, such as {first}"
            )


def _origin(path: Path) -> Origin | None:
    return None if path == files.STDIN else origin_of(path)


def run(
    work: FileTask,
    names: Sequence[str],
    target: Target,
    output_dir: Path | None,
    skip_existing: bool,
    concurrency: int,
) -> None:
    arguments = files.paths(names)
    if skip_existing and not output_dir:
        raise typer.BadParameter("--skip-existing needs --output-dir")
    several = len(arguments) > 1 or arguments[0].is_dir()
    found = files.find(arguments, work.other_media)
    files.check_destination(list(work.renderers), len(found.files), output_dir)
    if found.passed_over:
        count, first = len(found.passed_over), found.passed_over[0]
        say(f"files of another kind are passed over: {count}, such as {first}")

    jobs, existing, errors = [], _ExistingOutputs(), list(found.unreadable)
    for path, name in found.files.items():
        try:
            if path != files.STDIN:
                path.stat()  # A mistyped name is told before any model is loaded.
            if not output_dir:
                jobs.append(_FileJob(path, {}, several and "text" in work.renderers))
                continue
            outputs = {each: files.output_path(output_dir, name, each) for each in work.renderers}
            if outputs := existing.missing(path, outputs) if skip_existing else outputs:
                jobs.append(_FileJob(path, outputs, labelled=False))
        except OSError as error:
            errors.append(error)
    existing.report()
    for problem in errors:
        say(f"error: {describe(problem)}")
    if not (found.files or errors):
        raise typer.TyperException("the folders hold no files of the right kind")

    failed = 0
    if jobs:
        if output_dir:
            output_dir.mkdir(parents=True, exist_ok=True)
        with target.open(AsyncClient) as client, Display(len(jobs)) as display:
            runner = _BatchRunner(work, client, display, RetryPolicy(target.wait, display.say))
            failed = asyncio.run(runner.run(jobs, concurrency))
    if several or output_dir:
        say(f"{len(jobs) - failed} done, {existing.skipped} skipped, {failed + len(errors)} failed")
    if failed or errors:
        raise typer.Exit(FAILED)


class _BadFile(Exception):
    """Fails one file. Any other error of the server's would meet every file, and stops the run."""


def _is_the_files_fault(error: SlotstreamError, starts: int) -> bool:
    match error.code:
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.RESOURCE_EXHAUSTED:
            return starts >= _TRIES_ONCE_STARTED
        case grpc.StatusCode.INVALID_ARGUMENT:
            # Before a request starts, the server has seen only its options and its size.
            return starts > 0 or "max_upload_bytes" in error.message
    return starts > 0


class _BatchRunner:
    def __init__(
        self, work: FileTask, client: AsyncClient, display: Display, retries: RetryPolicy
    ) -> None:
        self._work = work
        self._client = client
        self._display = display
        self._retries = retries
        self._failed = 0
        self._printed = 0
        self._unprinted: dict[int, str] = {}

    async def run(self, jobs: Sequence[_FileJob], concurrency: int) -> int:
        """Returns how many files failed."""
        queue = enumerate(jobs)
        try:
            async with self._client, asyncio.TaskGroup() as workers:
                for _ in range(min(concurrency, len(jobs))):
                    workers.create_task(self._take_jobs(queue))
        except ExceptionGroup as errors:
            for _, result in sorted(self._unprinted.items()):
                self._display.write(result)
            raise errors.exceptions[0] from None
        return self._failed

    async def _take_jobs(self, queue: Iterator[tuple[int, _FileJob]]) -> None:
        for index, job in queue:
            self._unprinted[index] = await self._finish(job)
            self._display.advance()
            # In the order of the arguments, whichever finishes first.
            while self._printed in self._unprinted:
                if result := self._unprinted.pop(self._printed):
                    self._display.write(result)
                self._printed += 1

    async def _finish(self, job: _FileJob) -> str:
        """Returns what belongs on standard output."""
        try:
            origin = await asyncio.to_thread(_origin, job.path) if job.outputs else None
            events = await self._request(job.path)
            return await asyncio.to_thread(self._deliver, job, events, origin)
        except (_BadFile, OSError) as error:
            self._failed += 1
            cause = describe(error).removeprefix(f"{job.path}: ")
            self._display.say(f"error: {job.path}: {cause}")
            return ""

    def _deliver(self, job: _FileJob, events: Collector, origin: Origin | None) -> str:
        renderers, name = self._work.renderers, str(job.path)
        for format, output in job.outputs.items():
            files.write_atomically(output, renderers[format](name, events), origin)
        if job.outputs:
            return ""
        [render] = renderers.values()
        return labelled(name, render(name, events)) if job.labelled else render(name, events)

    async def _request(self, path: Path) -> Collector:
        # Unbuffered, because Python cannot exit while a thread holds the lock of sys.stdin.
        media = io.FileIO(sys.stdin.fileno(), closefd=False) if path == files.STDIN else path
        # What was read from a pipe cannot be sent again.
        repeatable = path != files.STDIN and path.is_file()
        starts = 0
        while True:
            collector, has_text = Collector(), False
            try:
                with self._display.draft(str(path)) as draft:
                    async with aclosing(self._work.stream(self._client, media)) as events:
                        async for event in events:
                            collector.add(event)
                            draft.add(event)
                            starts += isinstance(event, Started)
                            has_text |= isinstance(event, Segment)
                            self._notice(path, event)
                if not has_text:
                    self._display.say(f"warning: {path}: no speech was found")
                return collector
            except SlotstreamError as error:
                if _is_the_files_fault(error, starts):
                    raise _BadFile(error) from None
                if not repeatable:
                    raise
                await asyncio.sleep(self._retries.delay(error))

    def _notice(self, path: Path, event: Event) -> None:
        if isinstance(event, Segment | Done):
            self._retries.progressed()
        if isinstance(event, Done):
            for warning in event.warnings:
                self._display.say(f"warning: {path}: {warning}")
            if event.finish_reason == "length" and not event.warnings:
                self._display.say(f"warning: {path}: the text stopped at the token limit")
