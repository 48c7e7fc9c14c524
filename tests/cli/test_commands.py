"""The commands that read logs and models, and the behaviour that all commands share."""

import io
import json
import subprocess
import sys

import polars as pl
import pytest


def list_imported_modules(*arguments):
    """Returns the names of the modules that `longplay` imports when it runs with `arguments` in a new process."""
    command = [sys.executable, "-X", "importtime", "-m", "longplay", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


def test_inspect_summarises_the_log(run_command, feed):
    events, _ = feed
    result = run_command("inspect events.csv --items items.csv --json")
    assert result.exit_status == 0
    summary = json.loads(result.stdout)
    assert summary["events"] == len(events)
    assert summary["users"] == 150
    assert summary["columns"]["item"] == "item_id"
    assert f"{len(events):,} events by 150 users" in run_command("inspect events.csv").stdout


@pytest.mark.reported
def test_train_recommend_and_evaluate(run_command, feed, working_directory):
    events, _ = feed
    events[:-300].write_csv("early.csv")
    result = run_command("train early.csv --items items.csv --agent knn --reward reward=2 --set rest_days=1 --out knn")
    assert result.exit_status == 0
    assert "Chosen: knn" in result.stdout
    report = json.loads((working_directory / "knn/report.json").read_text())
    assert report["settings"]["rest_days"] == 1

    result = run_command("recommend knn --user 0 --user nobody -k 3")
    recommendations = pl.read_csv(io.StringIO(result.stdout))
    assert recommendations["source"].to_list() == ["knn"] * 3 + ["fallback"] * 3

    # The repeated file names check that `recommend` may overwrite its own output.
    output_files = [
        ("all.csv", pl.read_csv),
        ("all.csv", pl.read_csv),
        ("all.parquet", pl.read_parquet),
        ("all.xlsx", pl.read_excel),
        ("all.xlsx", pl.read_excel),
    ]
    for file_name, read_file in output_files:
        result = run_command(f"recommend knn --all -k 2 --out {file_name}")
        assert result.exit_status == 0
        assert result.stdout == ""
        assert read_file(file_name).shape == (300, 5)

    evaluation = json.loads(run_command("evaluate knn events.csv --json").stdout)
    assert evaluation["events"] == 300
    assert "Against all.csv" in run_command("evaluate knn events.csv --against all.csv --out evaluation").stdout
    assert "all.csv" in (working_directory / "evaluation/report.html").read_text()
    assert "holds a model" in run_command("evaluate knn events.csv --out knn").stderr


def test_recommend_explains_the_lists_of_drrm(run_command, trained):
    trained("drrm").save("drrm")
    result = run_command("recommend drrm --user 1 --explain")
    recommendations = pl.read_csv(io.StringIO(result.stdout))
    assert set(recommendations["mode"]) <= {"short", "long", "global"}
    assert recommendations["remembered"][0].count("|") == 4
    assert recommendations["attention"][0].count("|") == 4
    assert recommendations["now"].equals(recommendations["score"])
    assert recommendations["because"].null_count() == 0


def test_data_lists_licence_terms(run_command):
    datasets = json.loads(run_command("data --json").stdout)
    assert datasets["kuairand"]["terms"] == "CC BY-SA 4.0"


def test_settings_are_filtered_by_agent(run_command):
    assert "pessimism" in run_command("settings").stdout
    assert "pessimism" not in run_command("settings knn").stdout


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train missing.csv", "missing.csv"),
        ("train events.csv --column item=sku", "sku"),
        ("train events.csv --column item", "ROLE=NAME"),
        ("train events.csv --set colour=red", "Unknown setting 'colour'"),
        ("train events.csv --reward reward=much", "much"),
        ("train events.csv --agent oracle", "Unknown agent"),
        ("train events.csv --out items.csv", "not a directory"),
        ("train empty.csv", "empty.csv"),
        ("train words.csv", "'lots'"),
        ("recommend . --user 1", "not a model directory"),
        ("recommend .", "--user ID or --all"),
        ("recommend . --all --out events.csv", "would be replaced"),
        ("simulate coat --agent dorl --data .", "is missing"),
        ("simulate coat --agent dorl --out .", "did not write"),
        ("reproduce alphago", "Use one of: dorl"),
        ("reproduce drrm --data .", "instant_video.csv.gz is missing"),
        ("data mind", "Download it from"),
        ("inspect events.csv --config items.csv", "TOML"),
        ("settings oracle", "Unknown agent"),
    ],
)
def test_invalid_input_prints_one_error_and_changes_no_file(run_command, working_directory, command, expected_message):
    (working_directory / "empty.csv").write_text("user_id,item_id\n")
    (working_directory / "words.csv").write_text("user_id,item_id,reward\n1,1,lots\n")
    original_files = read_files(working_directory)

    result = run_command(command)

    assert result.exit_status == 2
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1
    assert expected_message in result.stderr
    assert read_files(working_directory) == original_files


def test_help_imports_no_numerical_library():
    imported_modules = list_imported_modules("--help")
    assert "typer" in imported_modules
    assert imported_modules.isdisjoint({"jax", "numpy", "polars"})


@pytest.mark.usefixtures("working_directory")
def test_inspect_does_not_import_jax():
    imported_modules = list_imported_modules("inspect", "events.csv")
    assert "typer" in imported_modules
    assert "jax" not in imported_modules


@pytest.mark.heavy
def test_train_and_recommend_on_kuairand(run_command, shared_data, working_directory):
    log_path = shared_data / "kuairand/log_standard_4_25_to_5_08_pure.csv.gz"
    items_path = shared_data / "kuairand/video_features_basic_pure.csv"
    result = run_command(f"train {log_path} --items {items_path} --agent features --set effort=0.3")
    assert result.exit_status == 0
    report = json.loads((working_directory / "model/report.json").read_text())
    assert report["user_model"]["response"]["pooled_auc"] > 0.73
    csv_lines = run_command("recommend model --user 0 -k 10").stdout.splitlines()
    assert len(csv_lines) == 11
