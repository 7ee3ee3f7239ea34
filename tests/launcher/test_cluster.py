"""The detached service on two Ray nodes, with two gateways and Redis. The tests run in order."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import redis

from slotstream import Client, SlotstreamError
from slotstream.launcher.executors.ray.session import confine_to_loopback
from tests.support.processes import (
    TINY,
    assert_sound,
    eventually,
    living,
    long_recording,
    slotstream,
    the_error,
    transcribe,
    transcribe_through,
)
from tests.support.redis_server import RedisServer

pytestmark = pytest.mark.isolated

LONG = long_recording(4)


def keys_in(directory):
    with redis.Redis.from_url(directory.url) as connection:
        return set(connection.keys())


def parts():
    """The rows of `slotstream status`, as lists of cells by the part's name."""
    rows = [re.split(r"\s{2,}", line.strip()) for line in slotstream("status").stdout.splitlines()]
    return {name: cells for name, *cells in rows[2:-1]}


def connect(name):
    state, _, _, *detail = parts().get(name, "???")
    if state != "ready":
        return None
    return Client(re.search(r"gRPC on (\S+),", detail[0])[1], timeout=120)


def ready_replicas(client):
    return [replica for replica in client.stats().replicas if replica.ready]


def node_of(pid):
    [process] = (process for process in living("ray::") if process.pid == pid)
    return process.ppid()


@pytest.fixture(scope="module")
def cluster():
    directory = RedisServer()
    confine_to_loopback()
    from ray.cluster_utils import Cluster

    config = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
    node = {"num_cpus": 2, "object_store_memory": 80 << 20}
    nodes = Cluster(
        True, head_node_args=node | {"include_dashboard": False, "_system_config": config}
    )
    worker = nodes.add_node(**node | {"num_cpus": 6})  # Ray alone would put both replicas here.
    os.environ["SLOTSTREAM_RAY_ADDRESS"] = nodes.address
    directory.start()
    options = ["--detach", "--replicas", "2", "--gateways", "2", "--slots", "2"]
    run = slotstream("serve", *TINY, *options, SLOTSTREAM_REDIS_URL=directory.url)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("Slotstream is ready") == 1
    first, second = connect("gateway-0"), connect("gateway-1")
    yield SimpleNamespace(
        nodes=nodes,
        worker=worker,
        redis=directory,
        first=first,
        second=second,
        short=transcribe(first),
        long=transcribe(first, LONG),
    )
    directory.stop()
    nodes.shutdown()


def test_both_replicas_take_work_from_both_gateways_on_nodes_of_their_own(cluster):
    before = [replica.encoder.windows for replica in ready_replicas(cluster.first)]
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(transcribe, [cluster.first, cluster.second] * 2)) == [cluster.short] * 4
        )
    replicas = ready_replicas(cluster.second)
    assert [r.encoder.windows > n for r, n in zip(replicas, before, strict=True)] == [True, True]
    nodes = [{node_of(part.pid) for part in (r.cache, r.encoder, r.decoder)} for r in replicas]
    assert len(nodes[0]) == len(nodes[1]) == 1
    assert nodes[0] != nodes[1]
    assert len({gateway.ppid() for gateway in living("ray::Gateway")}) == 2
    assert_sound(cluster.first, cluster.second, cluster.short)


def test_the_gateways_ask_the_autoscaler_for_a_node_each(cluster):
    groups = cluster.nodes.global_state.placement_group_table().values()
    [group] = (group for group in groups if group["name"].endswith("gateways"))
    assert (group["strategy"], len(group["bundles"])) == ("STRICT_SPREAD", 2)


def test_a_second_service_is_refused_and_harms_nothing(cluster):
    assert "already runs" in the_error(slotstream("serve", *TINY, "--detach"))
    assert_sound(cluster.first, cluster.second, cluster.short)


def test_a_redis_restarted_empty_is_filled_again(cluster):
    keys = keys_in(cluster.redis)
    cluster.redis.stop()
    assert transcribe(cluster.second) == cluster.short
    cluster.redis.start()
    eventually(lambda: keys_in(cluster.redis) == keys, 10)
    assert_sound(cluster.first, cluster.second, cluster.short)


def test_a_killed_supervisor_adopts_the_actors_and_disturbs_no_request(cluster):
    def pids():
        kinds = ("CacheDaemon", "Encoder", "Decoder", "Gateway")
        return {process.pid for kind in kinds for process in living(f"ray::{kind}")}

    before = pids()
    [supervisor] = living("ray::Supervisor")
    supervisor.kill()
    assert transcribe(cluster.first) == cluster.short
    eventually(lambda: [state for state, *_ in parts().values()] == ["ready"] * 4)
    assert pids() == before
    assert [gateway.retries for gateway in cluster.first.stats().gateways] == [0, 0]
    assert_sound(cluster.first, cluster.second, cluster.short)


def test_a_killed_gateway_is_replaced_and_its_slots_are_freed(cluster):
    [worker] = cluster.worker.all_processes["raylet"]
    [gateway] = (p for p in living("ray::Gateway") if p.ppid() == worker.process.pid)
    with pytest.raises(SlotstreamError):
        transcribe_through(gateway.kill, cluster.second, LONG)
    cluster.second = eventually(lambda: connect("gateway-1"), 60)
    eventually(lambda: cluster.second.list_models()[0].ready_replicas == 2, 10)
    assert parts()["gateway-1"][2] == "1"
    assert_sound(cluster.second, cluster.first, cluster.short)


def test_removing_a_node_during_a_long_file_loses_nothing(cluster):
    def remove():
        # As when a machine is lost, its actors end with it and not some seconds later.
        [raylet] = cluster.worker.all_processes["raylet"]
        for process in living("ray::"):
            if process.ppid() == raylet.process.pid:
                process.kill()
        cluster.nodes.remove_node(cluster.worker, allow_graceful=False)

    assert transcribe_through(remove, cluster.first, LONG) == cluster.long
    assert cluster.first.stats().gateways[0].retries > 0
    # The node that is left has room for the replica, but already has a gateway.
    eventually(lambda: len(ready_replicas(cluster.first)) == 2, 90)
    assert parts()["gateway-1"][0] == "waiting"
    groups = cluster.nodes.global_state.placement_group_table().values()
    unplaced = [group["name"] for group in groups if group["state"] != "CREATED"]
    assert unplaced == ["slotstream-bundle-gateways"], "the autoscaler sees no need for a node"
    assert_sound(cluster.first, cluster.first, cluster.short)


def test_stop_drains_and_leaves_only_ray(cluster):
    stopping = []

    def stop():
        stopping.append(pool.submit(slotstream, "stop"))

    with ThreadPoolExecutor(1) as pool:
        assert transcribe_through(stop, cluster.first, LONG) == cluster.long
    assert stopping[0].result().returncode == 0
    actors = ("CacheDaemon", "Encoder", "Decoder", "Gateway", "Supervisor")
    eventually(lambda: not any(living(f"ray::{name}") for name in actors), 15)
    groups = cluster.nodes.global_state.placement_group_table().values()
    assert {group["state"] for group in groups} == {"REMOVED"}
    assert "no detached Slotstream" in the_error(slotstream("status"))
