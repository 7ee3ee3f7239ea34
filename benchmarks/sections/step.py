"""The decoder's step alone: against its memory floor, by pool size and by prompt length."""

import asyncio
import os
import subprocess
import sys

from benchmarks.data import Data
from benchmarks.machine import Machine
from benchmarks.results import Findings
from model_runtime.config import PROCESS_ENVIRONMENT


async def measure(machine: Machine, data: Data) -> Findings:
    # In a process of its own, with a decoder's environment, whose memory goes when it ends.
    command = [sys.executable, "-m", "benchmarks.step"]
    async with machine.idle("the step"):
        printed = await asyncio.to_thread(
            subprocess.check_output, command, env=os.environ | PROCESS_ENVIRONMENT
        )
    return Findings.model_validate_json(printed)
