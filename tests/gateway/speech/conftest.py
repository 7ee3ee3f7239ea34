import pytest


@pytest.fixture
def counted(speech_server):
    """Gives the leases and fallbacks since the test began, once all slots are free."""

    def counts():
        stats = speech_server.wait_idle()
        cache = stats.replicas[0].cache
        return cache.leases, stats.gateways[0].fallbacks

    before = counts()
    return lambda: tuple(now - then for now, then in zip(counts(), before, strict=True))
