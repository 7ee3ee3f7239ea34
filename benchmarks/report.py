"""Fills the marked places of docs/performance.md from the results, and draws its chart."""

import argparse
import re
from pathlib import Path

from benchmarks.chart import draw_chart
from benchmarks.results import DEFAULT_FILE, Record, read_records
from benchmarks.tables import conditions_table, markdown, runs_table, targets_table

_PAGE = Path(__file__).parents[1] / "docs/performance.md"
_PLACE = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def write_report(records: dict[str, Record], page: Path) -> None:
    """A place is named after a section, or is `comparison`, `targets` or `conditions`.

    Every place is rewritten, so that the page never holds figures from other results.
    """
    findings = [record.findings for record in records.values()]
    runs = [run for each in findings for run in each.runs]
    places = {
        name: [markdown(table) for table in record.findings.tables]
        for name, record in records.items()
    }
    places["targets"] = [markdown(targets_table([t for each in findings for t in each.targets]))]
    places["conditions"] = [markdown(conditions_table(records))]
    if runs:
        chart = page.with_suffix(".svg")
        chart.write_text(draw_chart(runs), "utf-8")
        picture = f"![Throughput of Slotstream and its peers]({chart.name})"
        places["comparison"] = [picture, markdown(runs_table(runs))]

    def fill(place: re.Match[str]) -> str:
        return "\n\n".join([place[1].rstrip(), *places.get(place[2], ["Not measured."]), place[3]])

    page.write_text(_PLACE.sub(fill, page.read_text("utf-8")), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=DEFAULT_FILE, metavar="FILE")
    parser.add_argument("--page", type=Path, default=_PAGE, metavar="FILE")
    arguments = parser.parse_args()
    if not arguments.results.is_file():
        parser.error(f"there is no {arguments.results}; run `python -m benchmarks` first")
    records = read_records(arguments.results)
    limited = [name for name, record in records.items() if record.limit]
    if limited and arguments.page == _PAGE:
        parser.error(f"measured with --limit, and so not for the docs: {', '.join(limited)}")
    write_report(records, arguments.page)


if __name__ == "__main__":
    main()
