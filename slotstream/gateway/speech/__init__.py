"""The speech pipeline: audio in, events out.

`file` and `live` cut audio into windows (`vad`, `windows`) and hand each to the `transcriber`,
which takes it through a lease. `transcript` makes events of what comes back.
"""

from slotstream.gateway.speech.file import transcribe_file
from slotstream.gateway.speech.live import transcribe_live
from slotstream.gateway.speech.options import SpeechOptions, read_options
from slotstream.gateway.speech.vad import warm_up

__all__ = ["SpeechOptions", "read_options", "transcribe_file", "transcribe_live", "warm_up"]
