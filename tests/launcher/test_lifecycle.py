from slotstream.gateway.cluster.directory import ModelDemand, Order
from slotstream.launcher.lifecycle import ModelLifecycle

START, UNLOAD = Order(0, True), Order(1, False)


def warm(idle_unload=None):
    model = ModelLifecycle(preload=True, idle_unload=idle_unload)
    model.note_warm(now=0)
    return model


def wanted(model, *gateways, now=100):
    model.decide([ModelDemand(*each) for each in gateways], now)
    return model.wanted


def test_unloading_waits_for_every_gateway_to_know_and_to_finish():
    model = warm()
    assert wanted(model, (UNLOAD, 0, 9), (START, 0, 9))
    assert model.status().state == "unloading"
    assert wanted(model, (UNLOAD, 0, 9), (UNLOAD, 1, 0))
    assert not wanted(model, (UNLOAD, 0, 9), (UNLOAD, 0, 0))


def test_a_load_during_the_drain_keeps_the_model():
    model = warm()
    assert wanted(model, (UNLOAD, 1, 0))
    assert wanted(model, (Order(2, True), 0, 0))
    assert model.status().state == "loaded"


def test_a_model_is_idle_only_when_no_gateway_has_used_it_and_a_request_wakes_it():
    model = warm(idle_unload=60)
    assert wanted(model, (START, 0, 90), (START, 0, 90), now=59)
    assert wanted(model, (START, 0, 90), (START, 0, 59))
    assert wanted(model, (START, 0, 90), (START, 1, 90))
    assert not wanted(model, (START, 0, 90), (START, 0, 60))
    model.note_stopping()
    assert model.status().state == "idle"
    assert wanted(model, (START, 1, 90))
    assert model.status().state == "loading"


def test_the_requests_that_a_failed_load_will_end_do_not_start_another():
    model = ModelLifecycle(preload=False, idle_unload=60)
    assert wanted(model, (START, 1, 0))
    model.note_failure("too little memory")
    assert not wanted(model, (START, 1, 0))
    assert (model.status().state, model.status().failure) == ("idle", "too little memory")
    assert wanted(model, (model.status().order, 1, 0))


def test_a_restarted_supervisor_learns_from_the_gateways_what_was_ordered():
    assert not wanted(warm(), (Order(7, False), 0, 0))
    assert wanted(ModelLifecycle(preload=False, idle_unload=None), (Order(7, True), 0, 0))


def test_a_restarted_supervisor_keeps_a_model_that_was_loaded_on_demand():
    model = ModelLifecycle(preload=False, idle_unload=60)
    model.adopt()
    assert wanted(model, (START, 0, 5))
    model.note_warm(now=100)
    assert not wanted(model, (START, 0, 65), now=160)
