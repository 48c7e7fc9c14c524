"""python -m benchmarks.tune [DATASET_OR_WORLD[:AGENT]...]... selects the settings that `reproduce` uses.

Every agent gets the same coordinate search, on validation events or in a world whose seed no table uses, and as many
trials as the other agents of its paper. On Retailrocket, all agents keep their defaults.
"""

import json
import sys
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.coordinate_search import SearchGrid, run_coordinate_search
from benchmarks.splits import load_paper_split
from longplay.experiments.live_run import LiveSimulationRun
from longplay.experiments.offline_run import SPLIT_LOADERS, OfflineRun
from longplay.experiments.papers import runs
from longplay.settings import WorldSettings

SEED = 100
TUNED_SETTINGS_PATH = Path(runs.__file__).with_name("tuned.json")
RANKER_GRID: SearchGrid = {"learning_rate": (3e-3, 1e-3), "weight_decay": (0.1, 1.0)}
LINUCB_GRID: SearchGrid = {"optimism": (0.1, 1.0), "weight_decay": (0.1, 1.0)}
ACTOR_GRID: SearchGrid = {"learning_rate": (1e-3, 3e-4, 3e-3), "weight_decay": (0.1, 1.0), "history": (5, 10)}
PAIRWISE_GRID: SearchGrid = {"learning_rate": (1e-2, 3e-3, 3e-2), "weight_decay": (0.1, 1.0), "width": (64, 128)}
AMAZON_GRIDS = {
    **dict.fromkeys(("drrm", "drr"), ACTOR_GRID),
    **dict.fromkeys(("bpr", "fpmc", "dream", "rum"), PAIRWISE_GRID),
}
# By dataset or world: the metric to maximise, and each agent's grid.
SEARCHES = {
    "instant-video": ("ndcg@20", AMAZON_GRIDS),
    "automotive": ("ndcg@20", AMAZON_GRIDS),
    "kuairand": ("auc", dict.fromkeys(("drn", "idqn", "lr", "fm", "wide-deep"), RANKER_GRID) | {"linucb": LINUCB_GRID}),
    "news": ("reward", dict.fromkeys(("drn", "lr", "fm", "wide-deep"), RANKER_GRID) | {"linucb": LINUCB_GRID}),
    "shop": ("reward", dict.fromkeys(("idqn", "fm", "wide-deep"), RANKER_GRID)),
}


def _create_runner(name: str) -> OfflineRun | LiveSimulationRun:
    if name in SPLIT_LOADERS:
        return OfflineRun(load_paper_split(name, validation=True), SEED, {})
    return LiveSimulationRun(name, WorldSettings(), SEED)


def _save_settings(name: str, agent: str, settings: dict[str, Any]) -> None:
    tuned_settings = json.loads(TUNED_SETTINGS_PATH.read_text())
    tuned_settings.setdefault(name, {})[agent] = settings
    TUNED_SETTINGS_PATH.write_text(json.dumps(tuned_settings, indent=2, sort_keys=True) + "\n")


def tune_agents(name: str, *agents: str) -> None:
    """Tunes `agents` (by default, all) on the dataset or world `name`, and saves their settings in tuned.json."""
    metric, grids = SEARCHES[name]
    runner = _create_runner(name)
    fixed_settings = {}
    if metric == "auc":
        # AUC depends only on the immediate-reward network, which is fitted before any long-term value.
        fixed_settings = {"discount": 0, "activeness_weight": 0}

    @cache
    def evaluate_settings(agent: str, **settings: Any) -> float:
        metrics = runner.evaluate_agent(agent, **settings, **fixed_settings)
        print(name, agent, settings, round(metrics[metric], 4), round(metrics["seconds"]), flush=True)
        return metrics[metric]

    for agent in agents or grids:
        best_settings = run_coordinate_search(lambda settings: evaluate_settings(agent, **settings), grids[agent])
        _save_settings(name, agent, best_settings)


def main() -> None:
    """Runs the searches that the command line names, or all of them."""
    for argument in sys.argv[1:] or SEARCHES:
        tune_agents(*argument.split(":"))


if __name__ == "__main__":
    main()
