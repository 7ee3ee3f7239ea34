import re
from pathlib import Path

from slotstream.settings import Settings
from slotstream.settings_loader import load_settings

SETTINGS = (Path(__file__).parents[2] / "docs/cli.md").read_text().partition("\n## Settings\n")[2]
ROWS = dict(re.findall(r"^\| `(\w+)` \| (.+?) \|", SETTINGS, re.MULTILINE))


def test_the_table_has_every_setting_with_its_default():
    assert ROWS.keys() == Settings.model_fields.keys()
    stated = {name: default.strip("`") for name, default in ROWS.items() if default[0] == "`"}
    assert load_settings(**stated) == load_settings()


def test_the_example_file_loads(tmp_path):
    (tmp_path / "settings.yaml").write_text(re.search(r"```yaml\n(.*?)```", SETTINGS, re.S)[1])
    settings = load_settings(tmp_path / "settings.yaml")
    assert [model.name for model in settings.models] == ["fast", "blip-image-captioning-large"]
