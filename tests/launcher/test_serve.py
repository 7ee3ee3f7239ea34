"""`slotstream serve` on one machine: its processes are killed, stopped and signalled."""

import contextlib
import ipaddress
import os
import signal
import tempfile
from pathlib import Path

import grpc
import psutil
import pytest

from slotstream import Segment, SlotstreamError, TextDelta
from slotstream_protos.internal import cache_pb2, decoder_pb2, encoder_pb2
from slotstream_protos.v1 import admin_pb2, models_pb2, speech_pb2, vision_pb2
from tests.support.processes import (
    READY,
    SPEECH,
    TINY,
    Server,
    assert_nothing_is_left,
    assert_sound,
    eventually,
    living,
    long_recording,
    slotstream,
    the_error,
    timed_tokens,
    transcribe,
    transcribe_through,
)

pytestmark = pytest.mark.isolated

LONG = long_recording(3)


@pytest.fixture(scope="module")
def servers():
    started = []
    yield started
    for server in started:
        server.process.kill()


@pytest.fixture
def served(servers, tmp_path):
    """Shared until a test ends it."""
    if not servers or servers[-1].process.poll() is not None:
        # One cross slot, so that each window takes over the slot of the one before.
        servers.append(Server(tmp_path / "serve.log", "--slots", "1"))
    yield servers[-1]
    assert "Traceback" not in servers[-1].log(), servers[-1].log()


@pytest.fixture
def reference(served, known={}):  # noqa: B006
    """The tokens of the sample and of the long recording, from before any fault."""
    if not known:
        known.update(short=transcribe(served.client), long=transcribe(served.client, LONG))
        assert {int(start // 30) for start, _, _ in known["long"]} == {0, 1, 2}
    return known


def actor(name):
    [process] = living(f"ray::{name}Worker")
    return process


def test_too_little_memory_is_one_line_and_leaves_nothing():
    error = the_error(slotstream("serve", *TINY, "--slots", "1000000"))
    assert "too little memory for tiny" in error
    assert_nothing_is_left()


def test_three_actors_transcribe_and_only_they_load_torch(served):
    assert "morning train" in served.client.transcribe(SPEECH).text
    replica = served.replica()
    pids = [replica.cache.pid, replica.encoder.pid, replica.decoder.pid]
    assert [actor(name).pid for name in ("CacheDaemon", "Encoder", "Decoder")] == pids
    with_torch = [p.pid for p in living() if "libtorch" in Path(f"/proc/{p.pid}/maps").read_text()]
    assert sorted(with_torch) == sorted(pids)
    assert not living("ray::IDLE")
    assert {psutil.Process(pid).nice() for pid in pids} == {psutil.Process().nice()}


def test_the_actors_lines_reach_the_terminal_without_rays(served):
    log = served.log()
    assert "1 cross slots" in log
    assert "uncompiled" in log
    assert "Warming up tiny/0" in log
    assert all(line[:2] == "20" or READY.match(line) for line in log.splitlines()), log


def test_everything_listens_on_loopback_and_tries_no_other_host(served):
    listening = [c for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {c.pid for c in listening} >= {served.process.pid, actor("Decoder").pid}
    for connection in listening:
        assert ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")).is_loopback
    # In here, the kernel has no route to any other host, and counts each attempt to find one.
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    assert values[names.index("OutNoRoutes")] == "0"


def codes_of_every_call(address, modules, metadata=()):
    codes = set()
    with grpc.insecure_channel(address) as channel:
        for service in (s for m in modules for s in m.DESCRIPTOR.services_by_name.values()):
            for method in service.methods:
                call = channel.stream_stream(f"/{service.full_name}/{method.name}")
                codes.add(call(iter([b""]), metadata=metadata, timeout=20).code())
    return codes


def test_every_call_without_the_right_key_is_refused(served, reference):
    public = [speech_pb2, vision_pb2, models_pb2, admin_pb2]
    refused = {grpc.StatusCode.UNAUTHENTICATED}
    assert codes_of_every_call(served.address, public) == refused
    wrong, ordinary = [("authorization", "Bearer wrong")], [("authorization", "Bearer user-key")]
    assert codes_of_every_call(served.address, public, wrong) == refused
    denied = {grpc.StatusCode.PERMISSION_DENIED}
    assert codes_of_every_call(served.address, [admin_pb2], ordinary) == denied

    for name, module in {
        "CacheDaemon": cache_pb2,
        "Encoder": encoder_pb2,
        "Decoder": decoder_pb2,
    }.items():
        ports = [c.laddr.port for c in actor(name).net_connections() if c.status == "LISTEN"]
        # The other port is Ray's, which does not know these calls.
        answers = [codes_of_every_call(f"127.0.0.1:{port}", [module], ordinary) for port in ports]
        assert [codes for codes in answers if codes != {grpc.StatusCode.UNIMPLEMENTED}] == [refused]
    assert_sound(served.client, served.admin, reference["short"])


@pytest.mark.parametrize(("name", "replaced"), [("Encoder", 1), ("Decoder", 1), ("CacheDaemon", 3)])
def test_a_killed_actor_is_replaced_and_a_long_file_loses_nothing(
    served, reference, name, replaced
):
    before = served.replica()

    def kill():
        actor(name).kill()
        eventually(lambda: served.restarted(before.restarts + replaced), 60)

    assert transcribe_through(kill, served.client, LONG) == reference["long"]
    after = served.replica()
    assert (after.cache.epoch != before.cache.epoch) == (name == "CacheDaemon")
    assert_sound(served.client, served.admin, reference["short"])


def test_a_hung_daemon_is_killed_and_replaced(served, reference):
    restarts, hung = served.replica().restarts, actor("CacheDaemon")
    hung.suspend()
    assert transcribe(served.client) == reference["short"]
    eventually(lambda: served.restarted(restarts + 3) and not hung.is_running(), 15)
    assert_sound(served.client, served.admin, reference["short"])


def test_a_stopped_writers_slot_has_no_next_owner_until_it_resumes(served, reference):
    decoder = actor("Decoder")
    events = served.client.transcribe_stream(SPEECH, request_id="stopped", min_new_tokens=200)
    next(event for event in events if isinstance(event, TextDelta))
    decoder.suspend()
    try:
        assert served.admin.evict(request_id="stopped").request_ids == ["stopped"]
        with pytest.raises(SlotstreamError) as ended:
            list(events)
        assert ended.value.code == grpc.StatusCode.ABORTED
        following = served.client.transcribe_stream(SPEECH, language="en", request_id="next")
        next(following)
        eventually(lambda: [r.state for r in served.admin.list_requests()] == ["queued"], 3)
        assert {slot.state for slot in served.admin.list_slots()} == {"quarantined"}
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            decoder.resume()
    assert timed_tokens(e for e in following if isinstance(e, Segment)) == reference["short"]
    assert_sound(served.client, served.admin, reference["short"])


def test_sigterm_lets_running_requests_finish_and_refuses_new_ones(served, reference):
    def terminate():
        served.process.terminate()
        eventually(lambda: "Finishing the running requests" in served.log(), 5)
        with pytest.raises(SlotstreamError) as refused:
            served.client.transcribe(SPEECH)
        assert refused.value.code == grpc.StatusCode.UNAVAILABLE

    assert transcribe_through(terminate, served.client, LONG) == reference["long"]
    assert served.process.wait(30) == 0
    assert not living()
    assert_nothing_is_left()


@pytest.mark.slow
def test_several_gateways_serve_rays_replicas(tmp_path):
    server = Server(tmp_path / "serve.log", "--gateways", "2")
    try:
        assert [each.gateway for each in server.admin.stats().gateways] == [
            "gateway-0",
            "gateway-1",
        ]
        assert "morning train" in server.client.transcribe(SPEECH).text
    finally:
        server.process.terminate()
    assert server.process.wait(30) == 0
    assert_nothing_is_left()


def test_a_second_signal_exits_at_once(served):
    reader, writer = os.pipe()
    events = served.client.transcribe_live(iter(lambda: os.read(reader, 2), b""))
    next(events)  # It never ends, so draining would take its full 30 s.
    served.process.send_signal(signal.SIGINT)
    eventually(lambda: "Finishing the running requests" in served.log(), 5)
    assert served.process.poll() is None
    served.process.terminate()
    assert served.process.wait(5) == 128 + signal.SIGTERM
    os.close(writer)
    assert_nothing_is_left()


def test_kill_9_of_the_launcher_leaves_nothing_even_of_a_stopped_actor(served):
    assert list(Path(tempfile.gettempdir()).glob("slotstream-*"))
    actor("CacheDaemon").suspend()
    served.process.kill()
    served.process.wait()
    assert_nothing_is_left()
