"""Evaluates DORL, its baselines and the planner through `longplay simulate`."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.processes import LONGPLAY_COMMAND, measure_command
from benchmarks.studies import ResultRow
from longplay.settings import list_paper_agents

COAT_ARGUMENTS = ["coat", "--protocol", "rule-given", "--set", "window=published"]


def simulate_agents(arguments: list[str], *agents: str) -> Iterator[ResultRow]:
    """Runs `longplay simulate` with `arguments` in one process, and yields a row for each of `agents`."""
    with TemporaryDirectory() as directory:
        command = [*LONGPLAY_COMMAND, "simulate", *arguments, "--out", directory]
        for agent in agents:
            command += ["--agent", agent]
        usage = measure_command(command, Path(directory, "compiled"))
        results = json.loads(Path(directory, "longplay-results.json").read_text())
    for result in results:
        yield {
            "agent": result["agent"],
            "reward": round(result["reward"], 2),
            "by seed": " ".join(f"{reward:.2f}" for reward in result["by_seed"]["reward"]),
            "length": round(result["length"], 1),
            "slowest seed, s": round(max(result["by_seed"]["seconds"])),
            "process, s": usage.seconds,
            "process MB": usage.megabytes,
        }


def run_coat_study() -> Iterator[ResultRow]:
    """Yields three agents' rewards in Coat, with the leave rule given and the published window."""
    for agent in ("dorl", "a2c", "planner"):
        yield from simulate_agents(COAT_ARGUMENTS, agent)


def run_kuairec_likes_study() -> Iterator[ResultRow]:
    """Yields every baseline's reward on KuaiRec's likes. `mbpo` is omitted, since it is identical to `a2c`."""
    baselines = [agent for agent in list_paper_agents("DORL") if agent != "mbpo"]
    yield from simulate_agents(["kuairec-likes", "--seeds", "1"], "planner", "greedy-told", "myopic", *baselines)


def run_fatigue_study() -> Iterator[ResultRow]:
    """Yields the rewards of `dorl` and `myopic` in `fatigue`."""
    for agent in ("dorl", "myopic"):
        yield from simulate_agents(["fatigue", "--seeds", "2"], agent)
