"""What the sections find, and the JSON file that keeps it."""

import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter, computed_field

DEFAULT_FILE = Path(__file__).parents[1] / "build/benchmarks/results.json"
AVX2_FILE = DEFAULT_FILE.with_name("results-avx2.json")

# A reference is run for its accuracy, and its speed is compared with nothing.
Role = Literal["ours", "peer", "reference"]
Relation = Literal["at least", "at most", "under"]
_HOLDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Run(BaseModel):
    """One program on one workload."""

    workload: str
    program: str
    role: Role
    layout: str
    files: int
    unit: Literal["audio s/s", "images/s"]
    throughput: float
    first_token_median: float
    latency_p95: float
    memory_bytes: int
    # WER for speech, and word overlap for captions.
    accuracy: float


class Table(BaseModel):
    title: str
    columns: list[str]
    rows: list[list[str]]


class Target(BaseModel):
    name: str
    measured: float
    relation: Relation
    bound: float
    unit: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def met(self) -> bool:
        return bool(_HOLDS[self.relation](self.measured, self.bound))


class Findings(BaseModel):
    runs: list[Run] = []
    tables: list[Table] = []
    targets: list[Target] = []


class Record(BaseModel):
    """A section's findings, and the conditions that they were found in."""

    findings: Findings
    date: str
    commit: str
    hardware: str
    seconds: int
    limit: int | None


Records = dict[str, Record]  # by section
_RECORDS = TypeAdapter(Records)


def target(name: str, measured: float, relation: Relation, bound: float, unit: str = "") -> Target:
    return Target(name=name, measured=measured, relation=relation, bound=bound, unit=unit)


def fastest_peer(runs: Sequence[Run], workload: str) -> Run | None:
    peers = [run for run in runs if run.workload == workload and run.role == "peer"]
    return max(peers, key=lambda run: run.throughput, default=None)


def speedup(ours: Run, peers: Sequence[Run]) -> float:
    return ours.throughput / max(peer.throughput for peer in peers)


def errors_above(ours: Run, other: Run, points: float) -> Target:
    name = f"{ours.workload}, WER points above {other.program.removeprefix('Slotstream ')}"
    return target(name, ours.accuracy - other.accuracy, "at most", points)


def read_records(path: Path) -> Records:
    return _RECORDS.validate_json(path.read_bytes())


def save_record(path: Path, section: str, record: Record) -> None:
    """Keeps what the file holds of other sections."""
    records = read_records(path) if path.exists() else {}
    path.write_bytes(_RECORDS.dump_json(records | {section: record}, indent=1))
