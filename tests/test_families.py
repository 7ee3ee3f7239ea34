"""A model family is its own files and their table entries. No other code knows its name."""

import ast
import re
from pathlib import Path

import pytest

from model_runtime.families import SPEC_READERS
from slotstream.gateway.families import ADAPTERS

ROOT = Path(__file__).parents[1]
PACKAGES = ("slotstream", "encoder_svc", "decoder_svc", "cache_daemon", "model_runtime")


def families_named(source):
    """In imports and identifiers, or as a whole string. Prose and hub names do not count."""
    names = "|".join(SPEC_READERS)
    found = set()
    for node in ast.walk(ast.parse(source)):
        search = re.fullmatch if isinstance(node, ast.Constant) else re.search
        for _, value in ast.iter_fields(node):
            if isinstance(value, str) and (match := search(names, value.lower())):
                found.add(match[0])
    return found


@pytest.mark.parametrize(
    "source",
    [
        "from model_runtime.families.whisper import HOP",
        "from model_runtime.families import whisper",
        "isinstance(spec, WhisperSpec)",
        "if spec.family == 'whisper': ...",
    ],
)
def test_each_way_to_branch_on_a_family_is_noticed(source):
    assert families_named(source) == {"whisper"}


def test_only_its_own_files_and_the_tables_name_a_family():
    strays = {}
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        named = families_named(path.read_text())
        if path.parent.name in ("families", "models"):
            named -= named if path.stem == "__init__" else {path.stem}
        if named:
            strays[str(path.relative_to(ROOT))] = named
    assert strays == {}


def test_every_family_has_a_gateway_adapter():
    assert ADAPTERS.keys() == SPEC_READERS.keys()
