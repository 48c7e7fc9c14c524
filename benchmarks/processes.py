"""Runs each system in a process of its own, with an empty compilation cache unless one is passed."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from benchmarks.paths import BENCHMARKS_DIRECTORY, REPOSITORY_DIRECTORY

LONGPLAY_COMMAND = [sys.executable, "-m", "longplay"]
TRAINING_SCRIPT = "scripts/train_model.py"
# Maps the first word of a script's name in peers/ to its virtual environment, where the two differ.
PEER_ENVIRONMENTS = {"rectools": "rank", "sklearn": "rank", "sb3": "rl", "d3rlpy": "offline", "obp": "ope"}


class ResourceUsage(NamedTuple):
    """A whole process's wall time and peak resident memory."""

    seconds: float
    megabytes: int


class ScriptResult(NamedTuple):
    """What a script wrote, and its peak resident memory."""

    payload: dict[str, Any]  # result.json, whose "seconds" is the duration of the timed section
    frame: pl.DataFrame  # output.csv, or an empty frame
    megabytes: int


def measure_command(command: list[Any], cache_directory: Path) -> ResourceUsage:
    """Runs `command` with JAX's compilation cache in `cache_directory`. Raises `RuntimeError` if it fails."""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache_directory)}
    with NamedTemporaryFile("r") as usage_file:
        launcher: list[Any] = [sys.executable, "-I", "-S", BENCHMARKS_DIRECTORY / "launcher.py", usage_file.name]
        process = subprocess.run(
            [*launcher, *command], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        if process.returncode:
            command_line = " ".join(map(str, command))
            output = process.stdout.decode(errors="replace")
            raise RuntimeError(f"{command_line} failed:\n{output}")
        seconds, kilobytes = usage_file.read().split()
    return ResourceUsage(round(float(seconds), 3), int(kilobytes) // 1024)


def build_script_command(script: str) -> list[Any]:
    """Returns the command that runs `script`, a path under benchmarks/. A peer's runs in that peer's environment."""
    script_path = BENCHMARKS_DIRECTORY / script
    if not script.startswith("peers/"):
        return [sys.executable, script_path]
    peer_name = script_path.name.partition("_")[0]
    environment_name = PEER_ENVIRONMENTS.get(peer_name, peer_name)
    return [REPOSITORY_DIRECTORY / ".peers" / environment_name / "bin/python", script_path]


def _write_inputs(directory: Path, inputs: dict[str, Any]) -> None:
    arrays = {}
    for name, value in inputs.items():
        if isinstance(value, pl.DataFrame):
            value.write_csv(directory / f"{name}.csv")
        else:
            arrays[name] = value
    np.savez(directory / "arrays.npz", **arrays)


def run_script(
    script: str, inputs: dict[str, Any], cache_directory: Path | None = None, one_core: bool = False, **options: Any
) -> ScriptResult:
    """Runs `script DIRECTORY OPTIONS`, which writes result.json and optionally output.csv to DIRECTORY.

    Args:
        script: A path under benchmarks/.
        inputs: Frames and arrays, by name. In DIRECTORY, each frame is NAME.csv, and the arrays are in arrays.npz.
        cache_directory: JAX's compilation cache. The default is an empty one.
        one_core: Whether to pin the process to one CPU.
        **options: Passed as OPTIONS, in JSON.
    """
    command = build_script_command(script)
    if one_core:
        cpu_index = min(os.sched_getaffinity(0))
        command = ["taskset", "--cpu-list", str(cpu_index), *command]
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        if cache_directory is None:
            cache_directory = directory / "compiled"
        _write_inputs(directory, inputs)
        usage = measure_command([*command, directory, json.dumps(options, default=str)], cache_directory)
        payload = json.loads((directory / "result.json").read_text())
        output_path = directory / "output.csv"
        frame = pl.read_csv(output_path) if output_path.exists() else pl.DataFrame()
    return ScriptResult(payload, frame, usage.megabytes)
