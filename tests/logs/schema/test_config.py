"""The TOML configuration file."""

import pytest
from sample_logs import parse_frame

from longplay.errors import InputError
from longplay.logs.reader import read_log

CONFIG_TEXT = """
items = "items.csv"

[columns]
item = "what"
tags = "kind"

[rewards]
w = 2

[settings]
rest_days = 1
effort = 3
"""


def test_config_file_supplies_options_that_arguments_override(tmp_path):
    (tmp_path / "items.csv").write_text("item,kind\na,x\n")
    config_path = tmp_path / "longplay.toml"
    config_path.write_text(CONFIG_TEXT)
    log = read_log(parse_frame("what,w; a,2"), config=config_path, settings={"effort": 2})
    assert log.events.reward[0] == 4
    assert log.tags.size == 2
    assert log.settings.rest_days == 1
    assert log.settings.effort == 2


def test_unknown_config_key_is_rejected(tmp_path):
    config_path = tmp_path / "longplay.toml"
    config_path.write_text("colums = 1")
    with pytest.raises(InputError, match=r"longplay.toml, colums"):
        read_log(parse_frame("item; a"), config=config_path)
