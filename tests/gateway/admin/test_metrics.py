import json
import re
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.calls import fails
from tests.support.stack import eventually

DASHBOARD = Path(__file__).parents[3] / "deploy" / "grafana-dashboard.json"
# Prometheus adds these itself.
TARGET_LABELS = {"instance", "job"}


def samples(api):
    url = f"http://{api.server.http_address}/metrics"
    families = text_string_to_metric_families(httpx.get(url).text)
    return [sample for family in families for sample in family.samples]


def value(api, name, **labels):
    named = (sample for sample in samples(api) if sample.name == f"slotstream_{name}")
    return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


def test_metrics_count_what_happened(serve):
    api = serve()
    api.evict(idle=True)
    api.transcribe()
    with fails("INVALID_ARGUMENT"):
        api.transcribe(b"")
    assert value(api, "requests_started_total", model="tiny", kind="transcribe") == 2
    assert value(api, "requests_ended_total", status="OK") == 1
    assert value(api, "requests_ended_total", status="INVALID_ARGUMENT") == 1
    assert value(api, "audio_seconds_total") == pytest.approx(3)
    assert value(api, "queue_wait_seconds_count") == 1
    assert value(api, "time_to_first_token_seconds_count") == 1
    assert value(api, "requests_running") == 0
    eventually(lambda: value(api, "slots", kind="cross", state="cached") == 1)
    assert value(api, "slots", kind="cross") == 8
    assert value(api, "decoder_rows_total") >= value(api, "decoder_steps_total") > 0


def test_the_dashboard_asks_only_for_metrics_and_labels_that_exist(serve):
    api = serve()
    api.transcribe()
    labels = {}
    for sample in samples(api):
        labels.setdefault(sample.name, set(TARGET_LABELS)).update(sample.labels)
    panels = json.loads(DASHBOARD.read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    assert len(targets) >= len(panels) > 0
    for target in targets:
        names = set(re.findall(r"\b(?:slotstream|process)_\w+", target["expr"]))
        assert names, target
        assert names <= labels.keys(), target
        used = re.findall(r"by \(([^)]*)\)|\{(\w+)[!=]", target["expr"])
        used = re.findall(r"\w+", str(used)) + re.findall(r"{{(\w+)}}", target["legendFormat"])
        assert all(set(used) <= labels[name] for name in names), target
