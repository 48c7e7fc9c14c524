"""The `simulate` and `reproduce` commands."""

import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from longplay.experiments.papers import dorl

WORLD_PLUGIN = Path(__file__).parents[2] / "examples/my_world.py"

# Runs `longplay` with one constant run as DRN's experiments. A None in `sys.modules` makes that import fail.
SCRIPT_WITHOUT_CHARTS_EXTRA = """
import sys

sys.modules["altair"] = None
sys.modules["vl_convert"] = None

from longplay.cli.app import main
from longplay.experiments.papers import drn
from longplay.experiments.papers.runs import RunSpec

labels = {"world": "news", "protocol": "online", "agent": "drn"}
drn.generate_runs = lambda *_: [RunSpec("online", labels, lambda: {"reward": 2.0})]
main()
"""


@pytest.mark.heavy
def test_simulate_prints_and_saves_results(run_command, working_directory):
    settings = "--set log_rows=2000 --set judged_users=64"
    command = f"simulate {WORLD_PLUGIN} --agent popularity --seeds 2 {settings} --out results"
    assert "protocol log-only" in run_command(command).stdout

    (row,) = json.loads(run_command(f"{command} --json").stdout)
    assert row["agent"] == "popularity"
    assert row["reward"] == sum(row["by_seed"]["reward"]) / 2
    saved_table = pl.read_csv(working_directory / "results/simulation.csv")
    assert saved_table["length"].to_list() == [row["length"]]


def test_reproduce_saves_results_and_reuses_completed_runs(run_command, shared_data, working_directory, monkeypatch):
    grid = dorl.QUICK_GRID._replace(
        agents=("dorl", "mopo"),
        uncertainty_weights=(9,),
        entropy_weights=(5,),
        lookbacks=(7,),
        settings={"effort": 0.03, "judged_users": 16},
    )
    monkeypatch.setattr(dorl, "QUICK_GRID", grid)
    command = f"reproduce dorl --quick --data {shared_data} --out results"

    first_result = run_command(command)
    assert first_result.exit_status == 0
    assert "were not rerun" in first_result.stdout
    assert "dorl earns more than mopo" in first_result.stdout
    comparison = pl.read_csv(working_directory / "results/comparison.csv")
    assert comparison["published"].to_list() == [73.3, None]
    assert "MCD against conservatism" in (working_directory / "results/matthew_effect.svg").read_text()

    monkeypatch.setattr(dorl, "SimulationRun", None)  # any training would now fail
    second_result = run_command(command)
    assert second_result.exit_status == 0
    assert second_result.stdout == first_result.stdout


def test_reproduce_without_the_charts_extra_saves_tables_and_names_the_extra(tmp_path):
    arguments = ["reproduce", "drn", "--quick", "--json", "--out", str(tmp_path)]
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT_WITHOUT_CHARTS_EXTRA, *arguments], capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    assert "install longplay[charts]" in process.stderr
    assert json.loads(process.stdout)["paper"] == "drn"
    assert pl.read_csv(tmp_path / "online.csv")["reward"].to_list() == [2.0]
    assert not list(tmp_path.glob("*.svg"))
