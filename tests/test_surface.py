"""What has been released may grow, and never change. A failure here is a break for users."""

import dataclasses
from pathlib import Path

import pytest

import slotstream
from slotstream.cli import app
from slotstream.gateway.http import openai
from slotstream.settings import Settings
from tests.support import surface

RELEASED = set(Path(__file__).with_name("released_surface.txt").read_text().splitlines())


def test_nothing_that_was_released_is_removed_or_changed(speech_server):
    assert sorted(RELEASED - surface.everything(speech_server)) == []


def remove_a_method(patch):
    patch.delattr(slotstream.Client, "evict")


def change_an_arguments_default(patch):
    patch.setattr(slotstream.Client.transcribe_live, "__defaults__", (8000, "pcm_s16le"))


def require_a_new_argument(patch):
    def list_models(self, kind): ...

    patch.setattr(slotstream.Client, "list_models", list_models)


def rename_a_results_field(patch):
    patch.setattr(slotstream, "Word", dataclasses.make_dataclass("Word", [("text", str)]))


def remove_a_command(patch):
    kept = [each for each in app.registered_commands if each.callback.__name__ != "stats"]
    patch.setattr(app, "registered_commands", kept)


def change_a_settings_default(patch):
    patch.setattr(Settings.model_fields["port"], "default", 50052)


@pytest.mark.parametrize(
    ("fault", "lost"),
    [
        (remove_a_method, "python Client.evict(dry_run=)"),
        (change_an_arguments_default, "python Client.transcribe_live(sample_rate=16000) at 2"),
        (require_a_new_argument, "python Client.list_models needs (self)"),
        (rename_a_results_field, "python Word.word"),
        (remove_a_command, "command slotstream stats --format json"),
        (change_a_settings_default, "setting port = 50051"),
    ],
)
def test_a_planted_break_is_noticed(fault, lost, monkeypatch):
    def facts():
        return {*surface.library(), *surface.commands(), *surface.settings()}

    assert lost in RELEASED & facts()
    fault(monkeypatch)
    assert lost not in facts()


def test_a_route_that_stops_reading_a_field_is_noticed(speech_server, monkeypatch):
    options = type("Options", (), {"__annotations__": {"prompt": str}})
    monkeypatch.setattr(openai, "CaptionOptions", options)
    lost = RELEASED - set(surface.routes(speech_server))
    assert "route POST /v1/images/captions seed = None" in lost
    assert "route POST /v1/images/captions prompt = None" not in lost
