import sys
from typing import NamedTuple

import pytest

from longplay.cli.app import main


class CommandResult(NamedTuple):
    exit_status: int
    stdout: str
    stderr: str


@pytest.fixture
def working_directory(monkeypatch, tmp_path, feed):
    """Changes to a temporary directory that contains events.csv and items.csv."""
    monkeypatch.chdir(tmp_path)
    events, items = feed
    events.write_csv("events.csv")
    items.write_csv("items.csv")
    return tmp_path


@pytest.fixture
def run_command(working_directory, restored_environment, monkeypatch, capsys):
    """A function that runs `longplay` in this process, in `working_directory`, and returns a `CommandResult`."""

    def run_arguments(arguments):
        monkeypatch.setattr(sys, "argv", ["longplay", *arguments.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        return CommandResult(exit_info.value.code, captured.out, captured.err)

    return run_arguments
