"""Measures Slotstream through gRPC, and its peers, on the same files. See docs/performance.md."""

import argparse
import asyncio
import datetime
import os
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks import conditions
from benchmarks.data import Data
from benchmarks.machine import Machine
from benchmarks.results import AVX2_FILE, DEFAULT_FILE, Findings, Record, save_record
from benchmarks.sections import (
    accuracy,
    canary,
    canary_text,
    captions,
    coverage,
    gateway,
    hour,
    library,
    live,
    load,
    long,
    memory,
    reuse,
    short,
    soak,
    start,
    step,
    tail,
    turbo,
)
from benchmarks.tables import markdown, runs_table, targets_table

SECTIONS = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        *(short, library, long, turbo, canary, captions, reuse, step, live, hour, memory, start),
        *(load, gateway, accuracy, coverage, canary_text, soak, tail),
    )
}


async def run_sections(names: list[str], data: Data, results: Path) -> bool:
    """A section that fails does not stop the others. Returns whether all of them ran."""
    machine = Machine(logs=results.parent)
    date, commit = datetime.date.today().isoformat(), conditions.commit()

    async def run(name: str) -> Findings | None:
        try:
            findings: Findings = await SECTIONS[name].measure(machine, data)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
            return None
        record = Record(
            findings=findings,
            date=date,
            commit=commit,
            hardware=conditions.hardware(),
            seconds=machine.seconds[name],
            limit=data.limit,
        )
        save_record(results, name, record)
        tables = [*([runs_table(findings.runs)] if findings.runs else []), *findings.tables]
        tables.append(targets_table(findings.targets))
        print(f"## {name} ({record.seconds} s)", *map(markdown, tables), "", sep="\n\n", flush=True)
        return findings

    try:
        found = await asyncio.gather(*(asyncio.create_task(run(each), name=each) for each in names))
    finally:
        await machine.stop_server()
    if len(names) > 1 and (targets := [t for each in found if each for t in each.targets]):
        print("## All sections", markdown(targets_table(targets)), sep="\n\n")
    if failed := [name for name, findings in zip(names, found, strict=True) if not findings]:
        print(f"Failed: {', '.join(failed)}. Servers' logs: {results.parent}", file=sys.stderr)
    return not failed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {n:13}{each.__doc__}" for n, each in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="default: all")
    add(
        "--data",
        type=Path,
        default=os.environ.get("SLOTSTREAM_EVAL_DATA") or None,
        metavar="FOLDER",
        help="holds speech/, long/, multilingual/ and images/; default: $SLOTSTREAM_EVAL_DATA",
    )
    add("--results", type=Path, metavar="FILE", help="the JSON to update")
    add("--limit", type=int, metavar="N", help="only N files of each folder: a quick check")
    add("--tail-clips", type=int, default=Data.tail_clips, metavar="N", help="the size of `tail`")
    add("--avx2", action="store_true", help="keep every program, the peers too, to AVX2")
    add("--against", type=Path, metavar="FOLDER", help="another checkout, to compare with")
    arguments = parser.parse_args()
    arguments.results = arguments.results or (AVX2_FILE if arguments.avx2 else DEFAULT_FILE)
    if arguments.against and not (arguments.against / "slotstream/__main__.py").is_file():
        parser.error(f"--against: {arguments.against} is not a checkout of Slotstream")
    if arguments.avx2:
        conditions.limit_to_avx2()
        if conditions.processor_kind() != conditions.AVX2_ONLY:
            parser.error("--avx2: this processor has no AVX2")
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if arguments.data is None or not any(arguments.data.glob("*/manifest.jsonl")):
        parser.error(
            "give --data or SLOTSTREAM_EVAL_DATA a folder as docs/performance.md describes"
        )
    if arguments.tail_clips < 3 or (arguments.limit is not None and arguments.limit < 1):
        parser.error("--limit is at least 1, and --tail-clips at least 3")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    names = [name for name in SECTIONS if name in arguments.sections] or list(SECTIONS)
    # First, so that a peer that cannot be installed is known at once.
    for name in names:
        for peer in getattr(SECTIONS[name], "PEERS", ()):
            peer.prepare()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="slotstream-bench-") as scratch:
        other = arguments.against and arguments.against.resolve()
        data = Data(
            arguments.data.resolve(), Path(scratch), arguments.limit, arguments.tail_clips, other
        )
        return 0 if asyncio.run(run_sections(names, data, arguments.results)) else 1


if __name__ == "__main__":
    sys.exit(main())
