"""Giving back the memory of services that stop in one process."""

import threading
import time
import weakref

from model_runtime.devices import release_memory


class Service:
    def __init__(self, when_freed=lambda: None):
        self.cycle, self.when_freed = self, when_freed

    def __del__(self):
        self.when_freed()


def test_a_service_that_stops_while_another_is_being_freed_is_freed_too():
    freeing = threading.Event()

    def slowly():  # Freeing a tensor lets other threads run, too.
        freeing.set()
        time.sleep(0.5)

    release_memory()
    second = Service()
    Service(slowly)
    first = threading.Thread(target=release_memory)
    first.start()
    assert freeing.wait(30)
    left = weakref.ref(second)
    del second
    release_memory()
    first.join()
    assert left() is None
