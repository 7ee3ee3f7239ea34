from xml.etree import ElementTree

from benchmarks.report import write_report
from benchmarks.results import Findings, Record, Run, read_records, save_record, target

PAGE = """Before.
<!-- results: comparison -->
<!-- end -->
<!-- results: targets -->
<!-- end -->
<!-- results: soak -->
A figure from other results.
<!-- end -->
After.
"""


def run(program, role, throughput):
    figures = dict.fromkeys(["first_token_median", "latency_p95", "memory_bytes", "accuracy"], 1)
    names = {"workload": "Clips", "program": program, "role": role, "layout": ""}
    return Run(**names, **figures, files=2, unit="audio s/s", throughput=throughput)


def record(**findings):
    conditions = {"date": "", "commit": "", "hardware": "", "seconds": 1, "limit": None}
    return Record(findings=Findings(**findings), **conditions)


def test_the_page_and_the_chart_hold_what_the_results_hold_and_nothing_older(tmp_path):
    results, page = tmp_path / "results.json", tmp_path / "page.md"
    page.write_text(PAGE)
    runs = [run("Ours", "ours", 30), run("Slow & sure", "peer", 5), run("Quick", "peer", 10)]
    save_record(results, "short", record(runs=runs, targets=[target("Speed", 3, "at least", 2)]))
    save_record(results, "live", record(targets=[target("Lag", 2, "under", 2)]))

    write_report(read_records(results), page)
    text = page.read_text()
    write_report(read_records(results), page)

    assert page.read_text() == text
    assert text.startswith("Before.") and text.endswith("Not measured.\n\n<!-- end -->\nAfter.\n")
    rows = [[cell.strip() for cell in line.split("|")] for line in text.splitlines()]
    assert ["", "Speed", "3", "at least 2", "met", ""] in rows
    assert ["", "Lag", "2", "under 2", "MISSED", ""] in rows
    assert "3.00×" in text
    chart = ElementTree.parse(tmp_path / "page.svg")
    ours, quick, slow = (int(bar.get("width")) for bar in chart.findall(".//{*}rect[@class]"))
    assert (round(ours / quick), round(quick / slow)) == (3, 2)
