import pytest

from benchmarks import conditions, workload
from benchmarks.results import Run
from benchmarks.server import Server, Setup

VNNI = "flags : avx2 avx512f avx512_vnni"


@pytest.fixture
def limit_to_avx2(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    return conditions.limit_to_avx2


@pytest.mark.parametrize(
    ("cpuinfo", "kind"),
    [
        ("flags : avx2 avx512f", "AVX2 only"),
        ("flags : avx2 avx_vnni", "VNNI"),
        (f"{VNNI} amx_int8", "AMX"),
        ("Features : asimd asimddp", "Arm dot product"),
        ("flags : sse4_2", "other"),
    ],
)
def test_a_processor_is_known_by_its_best_int8_product(cpuinfo, kind, monkeypatch):
    monkeypatch.setattr(conditions, "_cpuinfo", lambda: cpuinfo)
    assert conditions.processor_kind() == kind


def test_a_machine_that_is_limited_to_avx2_has_the_targets_of_avx2(limit_to_avx2, monkeypatch):
    monkeypatch.setattr(conditions, "_cpuinfo", lambda: VNNI)
    ours, *peers = (Run.model_construct(workload="Clips", throughput=n) for n in (30, 10, 5))
    native = workload.speed_target(ours, peers, with_vnni=2.5, avx2_only=4)
    limit_to_avx2()
    limited = workload.speed_target(ours, peers, with_vnni=2.5, avx2_only=4)
    assert (native.measured, native.met, limited.met) == (3, True, False)
    assert conditions.hardware().startswith("AVX2 only") and "limited" in conditions.hardware()


def test_the_limit_reaches_a_server_although_the_users_settings_do_not(limit_to_avx2, tmp_path):
    server = Server(Setup(("tiny",)), tmp_path / "log")
    conditions.os.environ["SLOTSTREAM_KERNELS"] = "torch"
    assert "SLOTSTREAM_KERNELS" not in server._environment()
    limit_to_avx2()
    assert server._environment()["SLOTSTREAM_KERNELS"] == "avx2"
