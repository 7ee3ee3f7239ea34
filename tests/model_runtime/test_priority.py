import threading
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given, settings
from hypothesis import strategies as st

from encoder_svc import preemption
from model_runtime.priority import MAX_OVERTAKES, FairQueue, Priority, Ticket

TICKETS = st.builds(Ticket, st.sampled_from(Priority), st.sampled_from("abc"))
# None serves whoever is next.
STEPS = st.lists(st.one_of(TICKETS, st.none()), min_size=20, max_size=200)
SEEDED = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def play(steps):
    """Yields each item that is served, as (number, ticket), with those that were waiting."""
    queue = FairQueue()
    for number, ticket in enumerate([*steps, *[None] * len(steps)]):
        if ticket:
            queue.add((number, ticket), ticket)
        elif item := queue.peek():
            queue.serve(item)
            yield item, list(queue)


@SEEDED
@given(STEPS)
def test_everything_is_served_once_and_each_clients_work_in_its_order(steps):
    served = [item for item, _ in play(steps)]
    for ticket in set(filter(None, steps)):
        numbers = [number for number, its in served if its == ticket]
        assert numbers == [number for number, its in enumerate(steps) if its == ticket]


@SEEDED
@given(STEPS)
def test_urgent_work_goes_first_until_a_priority_has_waited_too_long(steps):
    passed = dict.fromkeys(Priority, 0)
    for (_, ticket), waiting in play(steps):
        priorities = {its.priority for _, its in waiting}
        if any(priority < ticket.priority for priority in priorities):
            assert passed[ticket.priority] >= MAX_OVERTAKES
        for priority in Priority:
            waits = priority in priorities and priority != ticket.priority
            passed[priority] = passed[priority] + 1 if waits else 0
        assert max(passed.values()) <= 2 * MAX_OVERTAKES


@SEEDED
@given(STEPS)
def test_no_client_has_two_turns_while_another_of_its_priority_waits(steps):
    since = {}  # by waiting ticket: those that were served meanwhile
    for (_, ticket), waiting in play(steps):
        since.pop(ticket, None)
        for other in {its for _, its in waiting if its.priority == ticket.priority} - {ticket}:
            assert ticket not in since.setdefault(other, set())
            since[other].add(ticket)


def test_an_urgent_pass_runs_between_two_layers_of_a_long_one(monkeypatch):
    monkeypatch.setattr(preemption, "_LONGEST_PAUSE", 3600)
    order, begun, go_on = [], threading.Event(), threading.Event()

    def long(pause):
        order.append("layer 1")
        begun.set()
        go_on.wait()
        pause()
        order.append("layer 2")

    with ThreadPoolExecutor(1) as pool:
        thread = preemption.PreemptibleThread(pool)
        slow = thread.submit(Priority.LOW, long)
        begun.wait()
        thread.yield_to(Priority.NORMAL)
        quick = thread.submit(Priority.NORMAL, lambda pause: (pause(), order.append("clip")))
        go_on.set()
        quick.result(30)
        assert not slow.done(), "it did not wait while the clip is decoded"
        thread.yield_to(Priority.LOW)
        slow.result(30)
    assert order == ["layer 1", "clip", "layer 2"]


def test_a_pass_that_gives_way_is_never_stopped(monkeypatch):
    monkeypatch.setattr(preemption, "_LONGEST_PAUSE", 0.01)
    with ThreadPoolExecutor(1) as pool:
        thread = preemption.PreemptibleThread(pool)
        thread.yield_to(Priority.HIGH)
        assert thread.submit(Priority.LOW, lambda pause: (pause(), "done")[1]).result(30) == "done"
