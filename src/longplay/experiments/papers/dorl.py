"""`reproduce dorl`: the experiments of Gao et al. (SIGIR 2023), on the datasets that are available locally."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from longplay.experiments import charts
from longplay.experiments.papers.claims import ResultRow, ResultTables, evaluate_claim
from longplay.experiments.papers.runs import RunSpec
from longplay.experiments.simulation_run import ORACLE_AGENT, SimulationRun
from longplay.experiments.world_registry import load_world_setup
from longplay.settings import WorldSettings, list_paper_agents

# Reward per visit, under `rule-given` and `no-repeats`. Coat's are from EasyRL4Rec, and the others from the paper.
PUBLISHED_REWARDS = {
    "coat": {"dorl": 73.3, "a2c": 75.7, "dqn": 65.6},
    "kuairec": {"dorl": 20.49, "ips": 12.83, "mbpo": 12.04, "mopo": 11.43, "sqn": 4.67, "cql": 2.51, "ucb": 3.61},
    "kuairand": {"dorl": 11.85, "ips": 3.63, "mbpo": 10.93, "mopo": 10.93, "sqn": 0.91, "cql": 2.03, "ucb": 1.65},
}
# The paper's worlds, each with a file whose existence shows that its dataset is available.
ORIGINAL_DATASET_FILES = {
    "kuairec": "kuairec/small_matrix.csv",
    "kuairand": "kuairand/log_random_4_22_to_5_08_pure.csv",
}
PAPER_PENALTY_WEIGHTS = {"kuairec": (0.05, 5), "kuairand": (0.01, 0.05)}  # lambda_U and lambda_E
WINDOW_BY_PROTOCOL = {"rule-given": "published", "log-only": "full"}
COMPARED_AGENTS = (*list_paper_agents("DORL"), "myopic", "planner", ORACLE_AGENT)
# The paper claims that DORL has a higher reward than each of these.
CLAIM_BASELINES = ("mopo", "mbpo", "ips", "bcq", "cql", "crr", "sqn", "epsilon-greedy", "ucb")
MODEL_ERROR_CELL_COUNT = 20_000
# By chart name: the swept setting, which is also the table's name; the metric; and the title.
SWEEP_CHARTS = {
    "uncertainty_weight": ("uncertainty_weight", "reward", "The uncertainty penalty"),
    "entropy_weight": ("entropy_weight", "reward", "The entropy bonus"),
    "lookback": ("lookback", "reward", "The leave window"),
    "matthew_effect": ("uncertainty_weight", "mcd", "The Matthew effect: MCD against conservatism"),
}


class ExperimentGrid(NamedTuple):
    """The agents and protocols of the comparison, the values of each sweep, and the settings of all runs."""

    agents: tuple[str, ...]
    protocols: tuple[str, ...]
    uncertainty_weights: tuple[float, ...]
    entropy_weights: tuple[float, ...]
    lookbacks: tuple[int, ...]
    settings: dict[str, Any]


FULL_GRID = ExperimentGrid(
    agents=COMPARED_AGENTS,
    protocols=("rule-given", "log-only"),
    uncertainty_weights=(0, 0.1, 1, 10, 100),
    entropy_weights=(0, 0.05, 0.5, 5),
    lookbacks=(1, 2, 4, 7),
    settings={},
)
QUICK_GRID = ExperimentGrid(
    agents=("dorl", "mopo", "mbpo", "cql", "greedy"),
    protocols=("rule-given",),
    uncertainty_weights=(0, 100),
    entropy_weights=(0, 5),
    lookbacks=(2,),
    settings={"effort": 0.1, "judged_users": 64},
)


class WorldExperiments:
    """The runs of `grid` in `world` for `seed`. Runs with the same protocol and lookback share a `SimulationRun`."""

    def __init__(self, world: str, data_directory: Path | None, grid: ExperimentGrid, seed: int) -> None:
        self.world = world
        self.data_directory = data_directory
        self.grid = grid
        self.seed = seed
        self._simulations: dict[tuple[str, int], SimulationRun] = {}

    def generate_runs(self) -> Iterator[RunSpec]:
        """Yields the runs of the comparison, of the user model's error, and of the three sweeps."""
        for protocol, agent in itertools.product(self.grid.protocols, self.grid.agents):
            published_reward = None
            if protocol == "rule-given":
                published_reward = PUBLISHED_REWARDS.get(self.world, {}).get(agent)
            labels = self._build_labels(protocol) | {"agent": agent, "published": published_reward}
            yield RunSpec("comparison", labels, partial(self._evaluate_agent, agent, protocol))

        yield RunSpec("user_model", self._build_labels("rule-given"), self._compute_model_error)

        yield from self._generate_sweep("uncertainty_weight", self.grid.uncertainty_weights, ("dorl", "mopo"))
        yield from self._generate_sweep("entropy_weight", self.grid.entropy_weights, ("dorl",))
        yield from self._generate_sweep("lookback", self.grid.lookbacks, ("dorl", "mopo", "greedy"))

    def _generate_sweep(self, setting: str, values: Sequence[float], agents: Sequence[str]) -> Iterator[RunSpec]:
        for value, agent in itertools.product(values, agents):
            labels = self._build_labels("rule-given") | {"agent": agent, "value": value}
            overrides: dict[str, Any] = {setting: value}
            yield RunSpec(setting, labels, partial(self._evaluate_agent, agent, "rule-given", **overrides))

    def _build_labels(self, protocol: str) -> dict[str, Any]:
        return {"world": self.world, "protocol": protocol, "window": WINDOW_BY_PROTOCOL[protocol]}

    def _get_simulation(self, protocol: str, lookback: int) -> SimulationRun:
        """Returns the cached simulation, which is built on first use. A `lookback` of 0 is the rule's default."""
        key = (protocol, lookback)
        if key not in self._simulations:
            rule_settings = {"window": WINDOW_BY_PROTOCOL[protocol], "lookback": lookback}
            settings = WorldSettings().apply_overrides(self.grid.settings | rule_settings)
            setup = load_world_setup(self.world, self.data_directory, "no-repeats", settings, self.seed)
            self._simulations[key] = SimulationRun(setup, protocol, settings, self.seed)
        return self._simulations[key]

    def _evaluate_agent(self, agent: str, protocol: str, lookback: int = 0, **overrides: float) -> dict[str, float]:
        """Returns the metrics of `agent`, with the paper's penalty weights if it has any for this world."""
        simulation = self._get_simulation(protocol, lookback)
        if self.world in PAPER_PENALTY_WEIGHTS:
            uncertainty_weight, entropy_weight = PAPER_PENALTY_WEIGHTS[self.world]
            # The paper's weights apply to raw rewards, and Longplay's to scaled rewards.
            reward_scale = float(simulation.trainer.data.catalogue.reward_scale)
            paper_weights = {
                "uncertainty_weight": uncertainty_weight * reward_scale,
                "entropy_weight": entropy_weight / reward_scale,
            }
            overrides = paper_weights | overrides
        return simulation.evaluate_agent(agent, **overrides)

    def _compute_model_error(self) -> dict[str, float]:
        """Returns the errors of DeepFM and of a constant, on validation rows and on random cells of the world."""
        simulation = self._get_simulation("rule-given", lookback=0)
        model = simulation.train_agent("greedy")
        reward_matrix = np.asarray(simulation.world.rewards)
        rng = np.random.default_rng(self.seed)
        users, items = rng.integers(reward_matrix.shape, size=(MODEL_ERROR_CELL_COUNT, 2)).T
        predicted_rewards = model.predict(pl.DataFrame({"user_id": users, "item_id": items}))
        true_rewards = reward_matrix[users, items]
        mean_logged_reward = model.log.events.reward.mean()

        validation_metrics: Mapping[str, Any] = model.report["user_model"]["response"]
        loss_name = "log_loss" if "log_loss" in validation_metrics else "squared_error"
        return {
            "validation_loss": validation_metrics[loss_name],
            "constant_validation_loss": validation_metrics[f"constant_{loss_name}"],
            "world_rmse": _compute_rmse(predicted_rewards - true_rewards),
            "constant_world_rmse": _compute_rmse(mean_logged_reward - true_rewards),
        }


def generate_runs(data_directory: Path | None, quick: bool, seed: int) -> Iterator[RunSpec]:
    """Yields the runs for `seed`: on Coat and, unless `quick`, on the other datasets in `data_directory`."""
    worlds = ["coat"]
    if not quick:
        worlds += _find_original_worlds(data_directory) or ["kuairec-likes"]
    # Loading each world first reports a missing file before any training.
    for world in worlds:
        load_world_setup(world, data_directory, "no-repeats", WorldSettings(), 0)
    grid = QUICK_GRID if quick else FULL_GRID
    for world in worlds:
        yield from WorldExperiments(world, data_directory, grid, seed).generate_runs()


def get_notes(data_directory: Path | None, quick: bool) -> list[str]:
    """Returns the caveats of a reproduction with `data_directory` and `quick`."""
    if _find_original_worlds(data_directory) and not quick:
        return []
    return ["The paper's figures on KuaiRec and KuaiRand were not rerun."]


def evaluate_claims(tables: ResultTables) -> list[dict[str, Any]]:
    """Tests the paper's claims against `tables`, for each world and protocol."""
    claims = []
    for dorl_row in tables["comparison"]:
        if dorl_row["agent"] != "dorl":
            continue
        for baseline_row in _select_comparable_rows(tables["comparison"], dorl_row, CLAIM_BASELINES):
            description = f"dorl earns more than {baseline_row['agent']}"
            claims.append(evaluate_claim(description, dorl_row, baseline_row, "reward"))

        # A sweep's rows are in increasing order of the weight.
        uncertainty_sweep = _select_comparable_rows(tables["uncertainty_weight"], dorl_row, ["mopo"])
        if uncertainty_sweep:
            claims.append(evaluate_claim("conservatism raises MCD", uncertainty_sweep[-1], uncertainty_sweep[0], "mcd"))
        entropy_sweep = _select_comparable_rows(tables["entropy_weight"], dorl_row, ["dorl"])
        if entropy_sweep:
            claims.append(evaluate_claim("the entropy bonus lowers MCD", entropy_sweep[0], entropy_sweep[-1], "mcd"))
    return claims


def render_charts(tables: ResultTables, figures: ResultTables) -> dict[str, str]:
    """Returns SVG charts of `tables`, by name. This paper has no `figures`."""
    svg_by_name = {
        "comparison": charts.render_bar_chart(tables["comparison"], "reward", "Ours (bars) and published (diamonds)")
    }
    for name, (setting, metric, title) in SWEEP_CHARTS.items():
        svg_by_name[name] = charts.render_sweep_chart(tables[setting], setting, metric, title)
    return svg_by_name


def _find_original_worlds(data_directory: Path | None) -> list[str]:
    """Returns the paper's worlds whose datasets are in `data_directory`."""
    if data_directory is None:
        return []
    return [world for world, file_name in ORIGINAL_DATASET_FILES.items() if (data_directory / file_name).is_file()]


def _select_comparable_rows(
    rows: Sequence[ResultRow], reference_row: ResultRow, agents: Sequence[str]
) -> list[ResultRow]:
    """Returns the `rows` of `agents` that have the world and protocol of `reference_row`."""
    selected_rows = []
    for row in rows:
        is_comparable = row["world"] == reference_row["world"] and row["protocol"] == reference_row["protocol"]
        if is_comparable and row["agent"] in agents:
            selected_rows.append(row)
    return selected_rows


def _compute_rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))
