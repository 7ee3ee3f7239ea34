"""Fixtures that many tests share. They start when first used, so that each model loads once.

Imports are inside them because every test run loads this file, and most tests need no torch.
"""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stack():
    """whisper-tiny as "tiny" and BLIP as "blip", in float32. `stack.gateway()` adds gateways."""
    from tests.support.stack import BLIP, TINY, Stack

    with Stack(TINY, BLIP) as stack:
        yield stack


@pytest.fixture(scope="session")
def server(stack):
    with stack.gateway() as server:
        yield server


@pytest.fixture(scope="session")
def speech_server(stack):
    """Serves only "tiny", which spares a test run the loading of BLIP."""
    with stack.gateway(stack.models[:1]) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    from slotstream import Client

    with Client(server.address) as client:
        yield client


@pytest.fixture(scope="session")
def speech_client(speech_server):
    from slotstream import Client

    with Client(speech_server.address) as client:
        yield client


@pytest.fixture(scope="session")
def eval_data():
    if not (folder := os.environ.get("SLOTSTREAM_EVAL_DATA")):
        pytest.skip("SLOTSTREAM_EVAL_DATA does not name a folder of recordings and photographs")
    return Path(folder)
