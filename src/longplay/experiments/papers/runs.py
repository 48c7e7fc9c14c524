"""The specification of one run, and the datasets and live worlds on which DRN, IDQN and DRRM are evaluated."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from longplay.experiments.live_run import LIVE_WORLDS, LiveSimulationRun
from longplay.experiments.offline_run import SPLIT_LOADERS, OfflineRun
from longplay.settings import WorldSettings

# Maps a row's label to an agent's name and the overrides of its tuned settings.
AgentVariants = Mapping[str, tuple[str, dict[str, Any]]]

# By dataset or world, and then by agent: the settings that benchmarks/tune.py selected on validation data.
TUNED_SETTINGS: dict[str, dict[str, dict[str, Any]]] = json.loads(files(__package__).joinpath("tuned.json").read_text())
QUICK_SETTINGS = {"effort": 0.1}
QUICK_WORLD_SETTINGS = {"live_users": 200, "live_days": 2}
QUICK_USER_STRIDE = 10  # a quick run keeps the users whose id is a multiple of this


def build_default_variants(*agents: str) -> AgentVariants:
    """Returns a variant without overrides for each of `agents`, labelled with its name."""
    return {agent: (agent, {}) for agent in agents}


def select_variants(variants: AgentVariants, *labels: str) -> AgentVariants:
    """Returns the `variants` that have `labels`, in the order of `labels`."""
    return {label: variants[label] for label in labels}


REFERENCE_VARIANTS = build_default_variants("popularity", "myopic", "planner")


class RunSpec(NamedTuple):
    """One row of a table, or the data of one figure, for one seed."""

    table: str  # the name of the table or figure
    labels: dict[str, Any]  # the columns that identify the row; empty for a figure
    compute_result: Callable[[], Any]  # returns the row's metrics, or the figure's data points


class ExperimentSetup:
    """A public log or a live world, for one seed. A log is loaded at once, but training waits until a run needs it.

    Args:
        name: A key of `SPLIT_LOADERS` or `LIVE_WORLDS`.
        data_directory: The directory of public datasets.
        quick: Whether to use fewer users and a tenth of the training.
        seed: The seed of training, and of a live world.
    """

    def __init__(self, name: str, data_directory: Path | None, quick: bool, seed: int) -> None:
        self.name = name
        self.is_quick = quick
        self.seed = seed
        self.split = None
        if name in SPLIT_LOADERS:
            split = SPLIT_LOADERS[name](data_directory, False)
            if quick and name != "instant-video":
                is_sampled = pl.col("user_id") % QUICK_USER_STRIDE == 0
                split = split._replace(train=split.train.filter(is_sampled), test=split.test.filter(is_sampled))
            self.split = split

    @cached_property
    def runner(self) -> OfflineRun | LiveSimulationRun:
        """Trains and evaluates the agents."""
        if self.split is not None:
            return OfflineRun(self.split, self.seed, QUICK_SETTINGS if self.is_quick else {})
        settings = WorldSettings()
        if self.is_quick:
            settings = settings.apply_overrides(QUICK_SETTINGS | QUICK_WORLD_SETTINGS)
        return LiveSimulationRun(self.name, settings, self.seed)

    def get_tuned_settings(self, agent: str, overrides: dict[str, Any]) -> dict[str, Any]:
        """Returns the tuned settings of `agent` with `overrides`. `recipe=paper` keeps the paper's values instead."""
        if overrides.get("recipe") == "paper":
            return overrides
        tuned_settings = TUNED_SETTINGS.get(self.name, {}).get(agent, {})
        return tuned_settings | overrides

    def generate_runs(
        self, table: str, metrics: tuple[str, ...], variants: AgentVariants, **extra_labels: Any
    ) -> Iterator[RunSpec]:
        """Yields one run of `table` for each of `variants`, which reports `metrics` and has `extra_labels`."""
        protocol = "online" if self.name in LIVE_WORLDS else "held-out"
        for label, (agent, overrides) in variants.items():
            labels = {"world": self.name, "protocol": protocol, "agent": label} | extra_labels
            yield RunSpec(table, labels, partial(self.evaluate_variant, metrics, agent, overrides))

    def evaluate_variant(self, metrics: tuple[str, ...], agent: str, overrides: dict[str, Any]) -> dict[str, float]:
        """Returns `metrics` and `seconds` for `agent`, trained with its tuned settings and `overrides`."""
        all_metrics = self.runner.evaluate_agent(agent, **self.get_tuned_settings(agent, overrides))
        return {metric: all_metrics[metric] for metric in (*metrics, "seconds")}
