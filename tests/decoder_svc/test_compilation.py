"""Compiling the step for a CPU in the background."""

import os
import sys
import threading
import time

import psutil
import pytest
import torch

from benchmarks.rig import Rig
from decoder_svc.compilation import AotCompiler, CompileError, _runner_library
from decoder_svc.rows import Row
from decoder_svc.runner import start_runner
from tests.support.decoding import make_jobs, mixed_requests
from tests.support.processes import eventually

# What is tested here is the same for every family.
pytestmark = pytest.mark.parametrize("toy", ["whisper_toy"], indirect=True)


@pytest.fixture
def rig(toy):
    rig = Rig(toy.checkpoint.folder.path)
    rig.kv_cache.cross_kv.copy_(toy.kv_cache.cross_kv)
    yield rig
    rig.runner.close()


@pytest.fixture
def empty_cache(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "slotstream"


def start_compiling(rig, **options):
    rig.use(start_runner(rig.model, rig.kv_cache, rig.runtime, compile=True, **options))


def compiled_step(rig):
    compiler = AotCompiler(rig.runner.state)
    compiler.build()
    return compiler.load()


def change_step(rig, monkeypatch, change):
    """The next runner gets the real compiled step, whose outputs pass through `change`."""

    def changed(compiler):
        compiled = load(compiler)
        return lambda state, inputs: change(compiled(state, inputs))

    load = AotCompiler.load
    compiled_step(rig)
    monkeypatch.setattr(AotCompiler, "load", changed)


def files_left(cache):
    return [path.name for path in cache.rglob("*") if path.is_file()]


def compiling_child():
    def find():
        return [p for p in psutil.Process().children() if "child_main" in " ".join(p.cmdline())]

    return eventually(find)[0]


def test_requests_run_eagerly_and_go_on_unchanged_when_the_step_is_switched(rig, monkeypatch):
    requests = mixed_requests(rig.spec, windows=4)
    expected = rig.run(*make_jobs(rig, requests))
    allowed, calls = threading.Event(), []
    change_step(rig, monkeypatch, lambda outputs: calls.append(outputs) or outputs)
    monkeypatch.setattr(AotCompiler, "is_cached", False)
    monkeypatch.setattr(AotCompiler, "build", lambda _: allowed.wait())
    start_compiling(rig)
    jobs, scheduler = make_jobs(rig, requests), rig.engine.scheduler
    for job in jobs:
        scheduler.add(job)
    for _ in range(4):
        rig.engine.step()
    # The worst moment: a step is launched, and not yet collected.
    collect = rig.runner.launch(batch := scheduler.schedule())
    mode_before = rig.runner.mode
    allowed.set()
    rig.runner.wait_for_compiler()
    scheduler.update(batch, collect())
    calls.clear()
    rig.run()

    assert (mode_before, rig.runner.mode, rig.runner.warnings) == ("eager", "compiled", [])
    assert calls
    assert [[t for r in rig.reports if r.job is job for t in r.tokens] for job in jobs] == expected


def test_a_later_start_is_compiled_at_once_unless_a_shape_differs(rig, monkeypatch):
    compiled_step(rig)
    monkeypatch.setattr(AotCompiler, "build", lambda _: 1 / 0)
    start_compiling(rig, cached_only=True)
    assert rig.runner.mode == "compiled"
    other = Rig(rig.checkpoint.folder.path, slots=3, compile=True)
    assert "division by zero" in other.runner.warnings[0]


def test_with_cached_only_an_empty_cache_means_the_eager_step_and_no_child(rig, empty_cache):
    start_compiling(rig, cached_only=True)
    rig.runner.wait_for_compiler()
    assert (rig.runner.mode, rig.runner.warnings) == ("eager", [])
    assert list(empty_cache.rglob("*")) == []


def test_a_damaged_library_is_not_kept_for_the_next_start(rig, empty_cache):
    compiler = AotCompiler(rig.runner.state)
    compiler._folder.mkdir(parents=True)
    for library in (compiler._folder / "step.so", _runner_library()):
        library.write_bytes(b"cut short")
    start_compiling(rig)
    assert rig.runner.mode == "eager" and "did not compile" in rig.runner.warnings[0]
    assert files_left(empty_cache) == []


def test_the_compiled_step_lets_other_threads_run(rig):
    state, compiled = rig.runner.state, compiled_step(rig)
    inputs = torch.ones((len(Row._fields), 16), dtype=torch.int64)
    ran = threading.Event()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now only a call that releases the GIL lets another thread in.
    try:
        threading.Thread(target=lambda: time.sleep(0.05) or ran.set()).start()
        deadline = time.monotonic() + 30
        while not ran.is_set() and time.monotonic() < deadline:
            compiled(state, inputs)
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)


def test_a_compiled_step_that_fails_its_self_test_never_serves(rig, monkeypatch):
    change_step(rig, monkeypatch, lambda outputs: outputs + 1)
    start_compiling(rig)
    rig.runner.wait_for_compiler()
    assert rig.runner.mode == "eager"
    assert "differs from the eager step" in rig.runner.warnings[0]


def test_a_compiler_that_fails_leaves_the_eager_step_and_a_warning(rig, empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    start_compiling(rig)
    rig.runner.wait_for_compiler()
    assert rig.runner.mode == "eager"
    assert "CalledProcessError" in rig.runner.warnings[0]
    assert files_left(empty_cache) == ["lock"]


def test_the_compiler_has_low_priority_and_closing_ends_it(rig, empty_cache):
    start_compiling(rig)
    child = compiling_child()
    eventually(lambda: child.nice() > os.nice(0))
    rig.runner.close()
    assert not child.is_running()
    assert (rig.runner.mode, rig.runner.warnings) == ("eager", [])
    assert files_left(empty_cache) == ["lock"]


def test_a_second_replica_waits_for_the_first_ones_compiler(rig, empty_cache):
    start_compiling(rig)
    compiling_child()
    second = AotCompiler(rig.runner.state)
    threading.Timer(1, second.cancel).start()
    with pytest.raises(CompileError, match="cancelled"):
        second.build()
    assert second._child is None


def test_the_child_and_its_compiler_end_when_their_parent_is_gone(rig, empty_cache):
    start_compiling(rig)
    child = compiling_child()
    processes = [child, *eventually(lambda: child.children(recursive=True), 300)]
    rig.runner._background[0]._child.stdin.close()  # as the parent's death would
    rig.runner.wait_for_compiler()
    assert "status -9" in rig.runner.warnings[0]
    alive = psutil.wait_procs(processes, 30)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
