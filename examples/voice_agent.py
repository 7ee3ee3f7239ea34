"""The ears of a voice agent, through OpenAI's SDK. It reads 16-bit mono at 24 kHz, from a pipe:

ffmpeg -v error -f pulse -i default -ac 1 -ar 24000 -f s16le - | python examples/voice_agent.py
"""

import asyncio
import base64
import sys

from openai import AsyncOpenAI
from openai.resources.realtime.realtime import AsyncRealtimeConnection

BASE_URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"


def answer(heard: str) -> str:
    """Call your language model here, and speak what it returns."""
    return f"That was {len(heard.split())} words."


async def listen(connection: AsyncRealtimeConnection) -> None:
    while chunk := await asyncio.to_thread(sys.stdin.buffer.read, 2400):  # 50 ms
        await connection.input_audio_buffer.append(audio=base64.b64encode(chunk).decode())
    await connection.input_audio_buffer.commit()  # The input may end in mid-turn.
    await connection.input_audio_buffer.clear()  # Its answer says that no turn will follow.


async def main() -> None:
    client = AsyncOpenAI(base_url=BASE_URL, api_key="unused")
    async with client.realtime.connect(model="gpt-4o-transcribe") as connection:
        listening = asyncio.create_task(listen(connection))
        unanswered, ended = 0, False
        async for event in connection:
            if event.type == "input_audio_buffer.speech_started":
                print("(the agent stops talking)", flush=True)
            elif event.type == "input_audio_buffer.committed":
                unanswered += 1
            elif event.type == "conversation.item.input_audio_transcription.completed":
                unanswered -= 1
                if event.transcript:
                    print(f"You: {event.transcript}\nAgent: {answer(event.transcript)}", flush=True)
            elif event.type == "error":
                sys.exit(event.error.message)
            ended = ended or event.type == "input_audio_buffer.cleared"
            if ended and not unanswered:
                break
        await listening


asyncio.run(main())
