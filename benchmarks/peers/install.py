"""Installs the peers and converts the models for them, once, under .venv-bench/."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from huggingface_hub import hf_hub_download

from model_runtime.checkpoint import open_checkpoint

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".venv-bench"

# The peers run where there is no torch: CTranslate2 would import it, and be charged its memory.
_RUN = ("faster-whisper==1.2.1", "ctranslate2==4.8.5", "openvino-genai==2026.4.1.0", "av<19")
_RUN_VISION = ("openvino==2026.4.1", "pillow", "tokenizers==0.23.3")
_CONVERT = (
    "torch==2.13.0",
    "ctranslate2==4.8.5",
    "openvino==2026.4.1",
    "openvino-tokenizers==2026.4.1.0",
    "optimum-intel==2.2.0",
    "nncf==3.4.0",
)
# OpenVINO sends nothing without the first. The second is not needed for speech, and its wheels do
# not load beside a CPU build of torch.
_UNWANTED = ("openvino-telemetry", "torchvision")


def peer_environment() -> dict[str, str]:
    """The variables of every peer's process: no telemetry, and no word to the model hub."""
    return os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        # NumPy's idle threads would spin on the cores that the peer's own threads need.
        "OPENBLAS_NUM_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
    }


def speech_python() -> Path:
    return _install("run", _RUN) / "python"


def vision_python() -> Path:
    return _install("run-vision", _RUN_VISION) / "python"


def ctranslate2_model(source: str) -> Path:
    options = ["--quantization", "int8", "--copy_files", "tokenizer.json"]
    command = ["ct2-transformers-converter", *options, "preprocessor_config.json"]
    return _convert(source, "ctranslate2", [*command, "--output_dir"])


def openvino_model(source: str) -> Path:
    options = ["--task", "automatic-speech-recognition-with-past", "--weight-format", "int8"]
    return _convert(source, "openvino", ["optimum-cli", "export", "openvino", *options])


def openvino_blip(source: str) -> Path:
    return _convert(source, "openvino", ["python", "-m", "benchmarks.peers.export_blip"])


def with_chat_template(source: str) -> Path:
    """The checkpoint's folder, with the prompt template that only transformers reads."""
    folder = open_checkpoint(source).folder.path
    hf_hub_download(source, "chat_template.jinja", revision=folder.name)
    return folder


def _convert(source: str, form: str, command: list[str]) -> Path:
    """Runs `command`, which must take the output folder next, unless its result is cached."""
    folder = CACHE / "models" / f"{source.replace('/', '--')}-{form}"
    if not folder.exists():
        program = _install("convert", _CONVERT) / command[0]
        partial = folder.with_name(f"{folder.name}-partial")
        shutil.rmtree(partial, ignore_errors=True)
        checkpoint = open_checkpoint(source).folder.path
        _run(program, *command[1:], partial, "--model", checkpoint)
        partial.rename(folder)
    return folder


def _install(name: str, requirements: tuple[str, ...]) -> Path:
    """The `bin` folder of a virtual environment that holds `requirements`."""
    folder = CACHE / name
    stamp = folder / "requirements.txt"
    wanted = "\n".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {', '.join(requirements)} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, with_pip=True)
        _run(folder / "bin/pip", "install", "--quiet", *requirements)
        _run(folder / "bin/pip", "uninstall", "--quiet", "--yes", *_UNWANTED)
        stamp.write_text(wanted)
    return folder / "bin"


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, cwd=ROOT, env=peer_environment(), stdout=sys.stderr)
