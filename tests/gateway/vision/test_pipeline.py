import asyncio
import io
from types import SimpleNamespace

from PIL import Image

from slotstream.gateway.media import image
from slotstream.gateway.vision import caption
from slotstream.settings import Settings
from tests.support.media import image_bytes


async def test_huge_images_that_wait_their_turn_leave_threads_for_other_work(monkeypatch):
    monkeypatch.setattr(image, "_ORDINARY_PIXELS", 1)
    request = SimpleNamespace(settings=Settings())
    options = SimpleNamespace(spec=SimpleNamespace(image_size=8, resample=0))
    data = image_bytes(Image.new("RGB", (64, 64)))
    with image._one_huge_image:
        # More than any default executor has threads.
        streams = [caption(request, options, io.BytesIO(data)) for _ in range(40)]
        waiting = [asyncio.ensure_future(anext(stream)) for stream in streams]
        await asyncio.sleep(0)
        try:
            assert await asyncio.wait_for(asyncio.to_thread(len, waiting), 20) == 40
            assert not any(task.done() for task in waiting)
        finally:
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting)
