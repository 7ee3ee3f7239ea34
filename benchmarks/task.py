"""What Slotstream and every peer are given alike."""

TINY = "openai/whisper-tiny"
BASE = "openai/whisper-base"
SMALL = "openai/whisper-small"
TURBO = "openai/whisper-large-v3-turbo"
CANARY = "nvidia/canary-1b-v2"
BLIP = "Salesforce/blip-image-captioning-large"

STREAMS = 8
MAX_CAPTION_TOKENS = 40
