"""`serve` with the process and thread executors, and with several gateways on one machine.

Ray and Redis cannot be imported by these servers. The tests run in order, and share a server.
"""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.usage import memory_bytes
from slotstream import Client, Done, SlotstreamError
from tests.support.processes import (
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
    transcribe,
    transcribe_through,
)

pytestmark = pytest.mark.isolated

LONG = long_recording(2)
GATEWAYS = {"gateway-0", "gateway-1"}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    absent = tmp_path_factory.mktemp("absent")
    for name in "ray", "redis":
        (absent / f"{name}.py").write_text(f"raise ImportError('{name} is not installed')")
    path = os.pathsep.join([str(absent), *filter(None, [os.environ.get("PYTHONPATH")])])
    started = []

    def start(*options):
        log = tmp_path_factory.mktemp("server") / "log"
        started.append(Server(log, *options, PYTHONPATH=path))
        return started[-1]

    yield start
    for server in started:
        server.process.kill()
        assert "Traceback" not in server.log(), server.log()


@pytest.fixture(scope="module")
def served(start):
    server = start("--executor", "process", "--gateways", "2", "--slots", "2")
    server.short, server.long = transcribe(server.client), transcribe(server.client, LONG)
    return server


def worker(name):
    [process] = (process for process in living() if process.cmdline()[-1].endswith(name))
    return process


class LiveCall:
    """A request on a connection of its own, which runs until it is finished."""

    def __init__(self, server, request_id):
        self.client = Client(server.address, api_key="user-key", timeout=120)
        self._finished = threading.Event()
        self._events = self.client.transcribe_live(self._silence(), request_id=request_id)
        next(self._events)
        running = server.admin.list_requests()
        [self.gateway] = (each.gateway for each in running if each.request_id == request_id)

    def finish(self):
        """Returns the status with which it ends."""
        self._finished.set()
        try:
            assert isinstance(list(self._events)[-1], Done)
        except SlotstreamError as error:
            return error.code
        return grpc.StatusCode.OK

    def _silence(self):
        self._finished.wait()
        yield bytes(3200)


def call_on(server, gateway, request_id):
    """The kernel chooses a connection's gateway, so this tries until it has the right one."""
    for _ in range(40):
        if (call := LiveCall(server, request_id)).gateway == gateway:
            return call
        call.finish()
    pytest.fail(f"{gateway} takes no connections")


def scrape(server, name):
    """A metric's values by gateway, from whichever gateway gets this new connection."""
    families = text_string_to_metric_families(httpx.get(f"http://{server.http}/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return {sample.labels.get("gateway"): sample.value for sample in samples}


def test_each_service_and_gateway_is_a_process(served):
    replica = served.replica()
    pids = [worker(f"{name}Worker").pid for name in ("CacheDaemon", "Encoder", "Decoder")]
    assert pids == [replica.cache.pid, replica.encoder.pid, replica.decoder.pid]
    assert {worker(name).ppid() for name in GATEWAYS} == {served.process.pid}
    assert "2 cross slots" in served.log()  # A child's line.


def test_the_metrics_account_for_the_memory_of_every_process(served):
    families = text_string_to_metric_families(httpx.get(f"http://{served.http}/metrics").text)
    [samples] = (family.samples for family in families if family.name == "slotstream_memory_bytes")
    named = {sample.labels["process"] for sample in samples}
    assert named == {"launcher", "gateway", "cache daemon", "encoder", "decoder", "other"}
    whole = memory_bytes(served.process.pid)
    assert sum(sample.value for sample in samples) == pytest.approx(whole, rel=0.05)


def test_both_gateways_transcribe_and_either_reports_both(served):
    calls = [call_on(served, gateway, f"on-{gateway}") for gateway in GATEWAYS]
    assert [transcribe(call.client) for call in calls] == [served.short] * 2
    running = dict.fromkeys(GATEWAYS, 1)
    for _ in range(8):
        with Client(served.address, api_key="admin-key") as admin:
            assert {request.gateway for request in admin.list_requests()} == GATEWAYS
            assert {each.gateway for each in admin.stats().gateways} == GATEWAYS
        eventually(lambda: scrape(served, "slotstream_requests_running") == running, 5)
        assert scrape(served, "slotstream_replica_ready") == {None: 1}
    assert [call.finish() for call in calls] == [grpc.StatusCode.OK] * 2


def test_both_gateways_take_http_requests(served):
    def started():
        return {each.gateway: each.started_requests for each in served.admin.stats().gateways}

    def both_have_taken_one():
        url, key = f"http://{served.http}/v1/audio/transcriptions", "Bearer user-key"
        response = httpx.post(url, files={"file": b"?"}, headers={"Authorization": key})
        assert response.status_code == 400
        return all(count > before[name] for name, count in started().items())

    before = started()
    eventually(both_have_taken_one, 20)


def test_a_request_id_is_unique_and_can_be_evicted_across_gateways(served):
    other = call_on(served, "gateway-1", "other")
    first = call_on(served, "gateway-0", "twice")
    with pytest.raises(SlotstreamError) as refused:
        other.client.transcribe(SPEECH, request_id="twice")
    assert refused.value.code == grpc.StatusCode.ALREADY_EXISTS
    # Whichever gateway the admin has, one of the two is not its own.
    assert served.admin.evict(all=True).request_ids == ["other", "twice"]
    assert [first.finish(), other.finish()] == [grpc.StatusCode.ABORTED] * 2
    assert other.client.transcribe(SPEECH, request_id="twice").request_id == "twice"


def test_a_killed_gateway_loses_only_its_own_requests_and_is_replaced(served):
    doomed, spared = call_on(served, "gateway-0", "doomed"), call_on(served, "gateway-1", "spared")

    def kill():
        worker("gateway-0").kill()

    def transcribe_anew():
        with Client(served.address, api_key="user-key") as client:
            client.transcribe(SPEECH, request_id="doomed", max_new_tokens=1, language="en")
        # Every new connection is served meanwhile, also while the replacement starts.
        return {each.gateway for each in admin.stats().gateways} == GATEWAYS

    with ThreadPoolExecutor(1) as pool:
        unharmed = pool.submit(transcribe, spared.client, LONG)
        with pytest.raises(SlotstreamError):
            transcribe_through(kill, doomed.client, LONG)
        assert unharmed.result() == served.long
    assert (doomed.finish(), spared.finish()) == (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.OK)
    with Client(served.address, api_key="admin-key") as admin:
        eventually(transcribe_anew)
    call_on(served, "gateway-0", "again").finish()
    assert_sound(served.client, served.admin, served.short)


@pytest.mark.parametrize("gateways", ["1", "2"])
def test_another_server_is_refused_either_port(served, gateways):
    for flag, address in ("--port", served.address), ("--http-port", served.http):
        options = ["--executor", "process", "--gateways", gateways, flag, address.split(":")[1]]
        assert "already in use" in the_error(slotstream("serve", *TINY, *options))


def test_a_killed_decoder_is_replaced_and_a_long_file_loses_nothing(served):
    def kill():
        worker("DecoderWorker").kill()
        eventually(lambda: served.restarted(1))

    assert transcribe_through(kill, served.client, LONG) == served.long
    assert "the decoder of tiny/0" in served.log()
    assert_sound(served.client, served.admin, served.short)


def test_a_hung_encoder_is_killed_and_replaced(served):
    restarts, hung = served.replica().restarts, worker("EncoderWorker")
    hung.suspend()
    assert transcribe(served.client) == served.short
    eventually(lambda: served.restarted(restarts + 1) and not hung.is_running(), 15)
    assert_sound(served.client, served.admin, served.short)


def test_kill_9_of_the_launcher_leaves_nothing_even_of_stopped_children(served):
    worker("CacheDaemonWorker").suspend()
    worker("gateway-1").suspend()
    served.process.kill()
    served.process.wait()
    assert_nothing_is_left()
    socket.create_server(("127.0.0.1", int(served.address.split(":")[1]))).close()


@pytest.mark.parametrize("gateways", [1, 2])
def test_threads_hold_the_replica_in_the_launcher_and_sigterm_drains(start, gateways):
    server = start("--executor", "thread", "--gateways", str(gateways))
    replica = server.replica()
    assert {replica.cache.pid, replica.encoder.pid, replica.decoder.pid} == {server.process.pid}
    assert len(living()) == (1 if gateways == 1 else 4)  # with the janitor

    def terminate():
        server.process.terminate()
        eventually(lambda: httpx.get(f"http://{server.http}/readyz").status_code == 503, 5)

    segments = transcribe_through(terminate, server.client, LONG)
    assert {int(start // 30) for start, _, _ in segments} == {0, 1}
    assert server.process.wait(30) == 0
    assert_nothing_is_left()
