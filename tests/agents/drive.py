"""Runs in .venv-agents: `drive.py CLIENT HOST:PORT TURN.pcm...` prints the final texts as JSON.

Each client has its default settings, but for the base URL. The turns are 16-bit samples at 24 kHz.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

RATE = 24_000
PIECE = RATE * 2 // 50  # 20 ms
KEY = "sesame"


def refuse_other_hosts(event, arguments):
    address = {"socket.connect": arguments[1:2], "socket.getaddrinfo": [arguments]}.get(event)
    if address and isinstance(address[0], tuple) and address[0][0] != "127.0.0.1":
        print(f"the client reached for {address[0][0]}", file=sys.stderr)
        os._exit(1)


def pieces(turn):
    return [turn[first : first + PIECE] for first in range(0, len(turn), PIECE)]


async def livekit(address, turns, **options):
    from livekit import rtc
    from livekit.agents import stt, utils
    from livekit.plugins import openai

    def frames(turn):
        return [rtc.AudioFrame(piece, RATE, 1, len(piece) // 2) for piece in pieces(turn)]

    async with utils.http_context.open():
        client = openai.STT(base_url=f"http://{address}/v1", api_key=KEY, **options)
        if not client.capabilities.streaming:
            return [(await client.recognize(frames(turn))).alternatives[0].text for turn in turns]
        texts, stream = [], client.stream()
        for turn in turns:
            for frame in frames(turn):
                stream.push_frame(frame)
                await asyncio.sleep(0.01)
            while (event := await anext(stream)).type != stt.SpeechEventType.FINAL_TRANSCRIPT:
                pass
            texts.append(event.alternatives[0].text)
        await stream.aclose()
        await client.aclose()
        return texts


async def pipecat(service, turns, *, own_vad=True):
    from pipecat.frames import frames
    from pipecat.pipeline.pipeline import Pipeline
    from pipecat.pipeline.worker import PipelineParams, PipelineWorker
    from pipecat.processors.frame_processor import FrameProcessor
    from pipecat.workers.runner import WorkerRunner

    heard, started = asyncio.Queue(), asyncio.Event()

    class Sink(FrameProcessor):
        async def process_frame(self, frame, direction):
            await super().process_frame(frame, direction)
            if isinstance(frame, frames.StartFrame):
                started.set()
            elif isinstance(frame, frames.TranscriptionFrame):
                heard.put_nowait(frame.text)
            await self.push_frame(frame, direction)

    params = PipelineParams(audio_in_sample_rate=RATE)
    worker = PipelineWorker(Pipeline([service, Sink()]), params=params, enable_rtvi=False)
    runner = WorkerRunner()
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    await started.wait()
    texts = []
    for turn in turns:
        if own_vad:
            await worker.queue_frame(frames.VADUserStartedSpeakingFrame())
        for piece in pieces(turn):
            await worker.queue_frame(frames.InputAudioRawFrame(piece, RATE, 1))
            await asyncio.sleep(0.01)
        if own_vad:
            await worker.queue_frame(frames.VADUserStoppedSpeakingFrame())
        texts.append(await heard.get())
    await worker.queue_frame(frames.EndFrame())
    await running
    return texts


async def transcribe(client, address, turns):
    if client.startswith("livekit"):
        options = {
            "livekit-http": {},
            "livekit-socket": {"use_realtime": True},
            "livekit-socket-own-vad": {"model": "gpt-realtime-whisper"},
        }
        return await livekit(address, turns, **options[client])
    from pipecat.services.openai.stt import OpenAIRealtimeSTTService, OpenAISTTService

    if client == "pipecat-http":
        return await pipecat(OpenAISTTService(base_url=f"http://{address}/v1", api_key=KEY), turns)
    url = f"ws://{address}/v1/realtime"
    if client == "pipecat-socket":
        return await pipecat(OpenAIRealtimeSTTService(base_url=url, api_key=KEY), turns)
    vad = {"type": "server_vad"}
    service = OpenAIRealtimeSTTService(base_url=url, api_key=KEY, turn_detection=vad)
    return await pipecat(service, turns, own_vad=False)


if __name__ == "__main__":
    sys.addaudithook(refuse_other_hosts)
    client, address, *paths = sys.argv[1:]
    print(
        json.dumps(asyncio.run(transcribe(client, address, [Path(p).read_bytes() for p in paths])))
    )
