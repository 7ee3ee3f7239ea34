import pytest

from benchmarks import random_models
from benchmarks.oracle import Oracle
from benchmarks.rig import Rig


class Loaded(Rig):
    """A rig with windows in its cross slots, and transformers' view of the same."""

    def load(self, windows):
        self.oracle = Oracle(self.checkpoint)
        self.windows = windows
        self.encoded = self.oracle.encode_each(windows)
        for slot, media in enumerate(windows):
            self.encode(media, slot)
        self.prompt = random_models.start_prompt(self.spec)
        return self


@pytest.fixture(scope="module", params=["whisper_toy", "canary_toy", "blip_toy"])
def toy(request, tmp_path_factory):
    """Random weights give near ties and repetition, which real models seldom do."""
    rig = Loaded(getattr(random_models, request.param)(tmp_path_factory.mktemp("toy")))
    return rig.load([random_models.random_media(rig.spec, i, 10 - 2.3 * i) for i in range(4)])
