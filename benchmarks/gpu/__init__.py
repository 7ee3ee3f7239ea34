"""The GPU benchmark. It runs from a bare checkout, with no Ray, hub or network."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "protos"))  # Nothing need be installed.
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
