"""The rows of loading a model and computing lists, in Python and by command: `mf` against implicit's ALS."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

from benchmarks.processes import LONGPLAY_COMMAND, build_script_command, run_script
from benchmarks.speed.logs import LARGE_LOG, NDCG_METRIC, SMALL_LOG, compute_ndcg, load_log_split
from benchmarks.speed.rows import LONGPLAY_SYSTEM, Measurement, SpeedRow, SpeedRun, measure_process
from benchmarks.speed.training import ALS_SYSTEM, RECOMMEND_SCRIPT, TrainedModel, train_longplay, train_peer
from benchmarks.splits import get_unique_users

LATENCY_CALL_COUNT = 200  # for the median time of one list
SCRIPTS = {LONGPLAY_SYSTEM: RECOMMEND_SCRIPT, ALS_SYSTEM: "peers/implicit_recommend.py"}
COMMANDS = {
    LONGPLAY_SYSTEM: [*LONGPLAY_COMMAND, "recommend"],
    ALS_SYSTEM: build_script_command("peers/implicit_command.py"),
}


def train_factor_model(run: SpeedRun, system: str, log_name: str) -> TrainedModel:
    """Returns the matrix factorisation of `system` on the log `log_name`, which is trained once for `run`."""
    if system == LONGPLAY_SYSTEM:
        return train_longplay(run, "mf", log_name)
    return train_peer(run, ALS_SYSTEM, log_name)


def _measure_in_python(run: SpeedRun, task: str, log_name: str, system: str, cache_directory: Path) -> Measurement:
    model = train_factor_model(run, system, log_name)
    users = get_unique_users(load_log_split(run, log_name).train)
    if task != "all":
        users = users.head(LATENCY_CALL_COUNT)
    result = run_script(
        SCRIPTS[system], {"queries": users}, cache_directory, model_directory=model.model_directory, task=task
    )
    quality = model.measurement.quality
    if task == "all":
        quality = compute_ndcg(run, log_name, result.frame)
    return Measurement(system, result.payload["seconds"], result.megabytes, quality)


def _measure_by_command(run: SpeedRun, task: str, log_name: str, system: str, cache_directory: Path) -> Measurement:
    model = train_factor_model(run, system, log_name)
    command = [*COMMANDS[system], model.model_directory]
    if task != "all":
        measurement = measure_process(system, [*command, "--user", "1"], cache_directory)
        return measurement._replace(quality=model.measurement.quality)
    output_path = run.create_directory() / "lists.csv"
    measurement = measure_process(system, [*command, "--all", "--out", output_path], cache_directory)
    return measurement._replace(quality=compute_ndcg(run, log_name, pl.read_csv(output_path)))


def _measure_both_systems(run: SpeedRun, interface: str, task: str, log_name: str) -> list[Measurement]:
    measure_task = _measure_in_python if interface == "Python" else _measure_by_command
    measure_longplay = partial(measure_task, run, task, log_name, LONGPLAY_SYSTEM)
    includes_compilation = interface == "command" or task == "all"
    if includes_compilation:
        measurement = run.measure_cold_and_warm(measure_longplay)
    else:
        measurement = measure_longplay(run.create_directory())
    return [measurement, measure_task(run, task, log_name, ALS_SYSTEM, run.directory)]


def generate_recommending_rows(run: SpeedRun) -> Iterator[SpeedRow]:
    """Yields `run`'s rows for loading, one list and all users' lists, on each log."""
    for label, interface, task in (
        ("Load `mf`", "Python", "load"),
        ("One list from `mf`", "Python", "one"),
        ("One list from `mf`", "command", "one"),
        ("All users' lists from `mf`", "Python", "all"),
        ("All users' lists from `mf`", "command", "all"),
    ):
        for log_name in (SMALL_LOG, LARGE_LOG):
            measure_systems = partial(_measure_both_systems, run, interface, task, log_name)
            yield SpeedRow(label, interface, log_name, NDCG_METRIC, measure_systems)
