"""Findings as Markdown tables, for the terminal and for the documentation."""

from collections.abc import Sequence

from benchmarks.results import Records, Run, Table, Target, fastest_peer


def markdown(table: Table) -> str:
    lines = [table.columns, *table.rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    rows = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
    return "\n".join([f"**{table.title}**", "", *rows])


def runs_table(runs: Sequence[Run]) -> Table:
    def row(run: Run) -> list[str]:
        accuracy = f"{'WER' if run.unit == 'audio s/s' else 'overlap'} {run.accuracy:.1f}%"
        if run.role == "reference":
            return [run.program, run.layout, *[""] * 5, accuracy]
        peer = fastest_peer(runs, run.workload)
        return [
            run.program,
            run.layout,
            f"{run.throughput:.3g} {run.unit}",
            f"{run.throughput / peer.throughput:.2f}×" if peer else "",
            f"{run.first_token_median:.2f}",
            f"{run.latency_p95:.2f}",
            f"{run.memory_bytes / 1e9:.2f}",
            accuracy,
        ]

    rows, last = [], None
    for run in runs:
        files = f"{run.files} file{'s' * (run.files != 1)}"
        rows.append([f"{run.workload} ({files})" if run.workload != last else "", *row(run)])
        last = run.workload
    return Table(
        title="Slotstream and its peers",
        columns=[
            *("Workload", "Program", "Layout", "Throughput", "To the fastest peer"),
            *("First token, s", "p95 latency, s", "Memory, GB", "Accuracy"),
        ],
        rows=rows,
    )


def targets_table(targets: Sequence[Target]) -> Table:
    rows = [
        [
            each.name,
            f"{round(each.measured, 2):g}{each.unit}",
            f"{each.relation} {each.bound:g}{each.unit}",
            "met" if each.met else "MISSED",
        ]
        for each in targets
    ]
    return Table(title="Targets", columns=["What", "Measured", "Target", "Result"], rows=rows)


def conditions(records: Records, *flags: str) -> str:
    """A sentence for all the sections that were measured together."""
    groups: dict[str, list[str]] = {}
    for name, record in records.items():
        where = f"on {record.date}, at {record.commit}. {record.hardware}."
        groups.setdefault(where, [*flags]).append(name)
    return "\n".join(
        f"*`python -m benchmarks {' '.join(words)}` {where}*" for where, words in groups.items()
    )
