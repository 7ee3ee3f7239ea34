"""Streams Whisper transcripts and BLIP captions over gRPC."""
