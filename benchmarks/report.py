"""Fills the marked places of docs/performance.md from the results, and draws its chart."""

import argparse
import re
from pathlib import Path

from benchmarks.chart import draw_chart
from benchmarks.results import AVX2_FILE, DEFAULT_FILE, Records, Run, read_records
from benchmarks.tables import conditions, markdown, runs_table, targets_table

_PAGE = Path(__file__).parents[1] / "docs/performance.md"
_PLACE = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def write_report(records: Records, avx2: Records, page: Path) -> None:
    """A place is named after a section, or is `comparison`, or `avx2` for those of --avx2.

    Each place says how it was measured, so one that these results do not cover is left as it is.
    """
    places = {
        name: [*map(markdown, record.findings.tables), conditions({name: record})]
        for name, record in records.items()
    }
    if runs := _runs(records):
        chart = page.with_suffix(".svg")
        chart.write_text(draw_chart(runs), "utf-8")
        picture = f"![Throughput of Slotstream and its peers]({chart.name})"
        places["comparison"] = [picture, *_comparison(records)]
    if _runs(avx2):
        places["avx2"] = _comparison(avx2, "--avx2")

    def fill(place: re.Match[str]) -> str:
        if place[2] not in places:
            return place[0]
        return "\n\n".join([place[1].rstrip(), *places[place[2]], place[3]])

    page.write_text(_PLACE.sub(fill, page.read_text("utf-8")), "utf-8")


def _runs(records: Records) -> list[Run]:
    return [run for record in records.values() for run in record.findings.runs]


def _comparison(records: Records, *flags: str) -> list[str]:
    races = {name: record for name, record in records.items() if record.findings.runs}
    targets = [target for record in races.values() for target in record.findings.targets]
    tables = [runs_table(_runs(races)), targets_table(targets)]
    return [*map(markdown, tables), conditions(races, *flags)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=DEFAULT_FILE, metavar="FILE")
    parser.add_argument("--avx2-results", type=Path, default=AVX2_FILE, metavar="FILE")
    parser.add_argument("--page", type=Path, default=_PAGE, metavar="FILE")
    arguments = parser.parse_args()
    files = arguments.results, arguments.avx2_results
    if not any(file.is_file() for file in files):
        parser.error(f"there is no {arguments.results}; run `python -m benchmarks` first")
    records, avx2 = (read_records(file) if file.is_file() else {} for file in files)
    quick = [name for name, record in [*records.items(), *avx2.items()] if record.limit]
    if quick and arguments.page == _PAGE:
        parser.error(f"measured with --limit, and so not for the docs: {', '.join(quick)}")
    write_report(records, avx2, arguments.page)


if __name__ == "__main__":
    main()
