from xml.etree import ElementTree

from benchmarks.report import write_report
from benchmarks.results import Findings, Record, Run, read_records, save_record, target

PAGE = """Before.
<!-- results: comparison -->
<!-- end -->
<!-- results: avx2 -->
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
    conditions = {"date": "", "commit": "abc", "hardware": "", "seconds": 1, "limit": None}
    return Record(findings=Findings(**findings), **conditions)


def test_the_page_and_the_chart_get_what_the_results_hold_and_keep_the_rest(tmp_path):
    results, page = tmp_path / "results.json", tmp_path / "page.md"
    page.write_text(PAGE)
    runs = [run("Ours", "ours", 30), run("Slow & sure", "peer", 5), run("Quick", "peer", 10)]
    targets = [target("Speed", 3, "at least", 2), target("Lag", 2, "under", 2)]
    save_record(results, "short", record(runs=runs, targets=targets))
    save_record(results, "live", record())
    avx2 = {"long": record(runs=runs[:2])}

    write_report(read_records(results), avx2, page)
    text = page.read_text()
    write_report(read_records(results), avx2, page)

    assert page.read_text() == text
    assert text.startswith("Before.") and text.endswith(PAGE[PAGE.index("<!-- results: soak") :])
    rows = [[cell.strip() for cell in line.split("|")] for line in text.splitlines()]
    assert ["", "Speed", "3", "at least 2", "met", ""] in rows
    assert ["", "Lag", "2", "under 2", "MISSED", ""] in rows
    native, limited = text.split("results: avx2")
    assert "3.00×" in native and "benchmarks short`" in native and "at abc" in native
    assert "6.00×" in limited and "benchmarks --avx2 long`" in limited
    chart = ElementTree.parse(tmp_path / "page.svg")
    ours, quick, slow = (int(bar.get("width")) for bar in chart.findall(".//{*}rect[@class]"))
    assert (round(ours / quick), round(quick / slow)) == (3, 2)
