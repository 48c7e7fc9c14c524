"""`reproduce idqn`: the thirteen groups of Fu, Liang and Li (2020), online in `shop` and offline on two logs."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from longplay.experiments import charts
from longplay.experiments.offline_run import MOST_LIKED_AGENT
from longplay.experiments.papers.claims import ResultTables, evaluate_pairwise_claims
from longplay.experiments.papers.runs import (
    REFERENCE_VARIANTS,
    AgentVariants,
    ExperimentSetup,
    RunSpec,
    build_default_variants,
    select_variants,
)

OFFLINE_METRICS = (
    "precision@5",
    "precision@10",
    "precision@20",
    "recall@5",
    "recall@10",
    "recall@20",
    "map@20",
    "ndcg@20",
)
ONLINE_METRICS = ("reward", "ctr", "precision@5", "map", "ndcg", "similarity")

ABLATION_LABELS = {"skips": "skips", "dueling": "dueling", "time_order": "time order"}  # by boolean setting
FULLY_ABLATED_LABEL = "idqn, no skips, dueling, time order"
COLLABORATIVE_FILTERING_LABEL = "collaborative filtering"

PAPER_RECIPE_VARIANTS: AgentVariants = {"idqn, paper's recipe": ("idqn", {"recipe": "paper"})}
EXPLORATION_VARIANTS: AgentVariants = {
    "idqn, epsilon-greedy": ("idqn", {"exploration": "epsilon-greedy"}),
    "idqn, boltzmann": ("idqn", {"exploration": "boltzmann"}),
}
BASELINE_VARIANTS: AgentVariants = {
    **build_default_variants("fm", "wide-deep"),
    COLLABORATIVE_FILTERING_LABEL: ("knn", {}),
}
COMPONENT_VARIANTS: AgentVariants = {"myopic, also towers": ("myopic", {"also": "towers"})}


class TableSpec(NamedTuple):
    """The table of one dataset or world."""

    name: str
    metrics: tuple[str, ...]
    variants: AgentVariants  # besides the references and the paper's recipe
    quick_label: str  # the variant that a quick run compares with `popularity`


def generate_runs(data_directory: Path | None, quick: bool, seed: int) -> Iterator[RunSpec]:
    """Yields the runs for `seed`, with the logs from `data_directory`. `quick` selects two variants per table."""
    table_by_setup = _build_table_specs()
    # Loading every dataset first reports a missing file before any training. Popping frees each after its runs.
    setups = [ExperimentSetup(name, data_directory, quick, seed) for name in table_by_setup]
    while setups:
        setup = setups.pop(0)
        table = table_by_setup[setup.name]
        variants: AgentVariants = {**REFERENCE_VARIANTS, **table.variants, **PAPER_RECIPE_VARIANTS}
        if quick:
            variants = select_variants(variants, "popularity", table.quick_label)
        yield from setup.generate_runs(table.name, table.metrics, variants)
        if seed == 0:
            yield RunSpec(f"data of {setup.name}", {}, partial(_compute_log_histograms, setup))


def get_notes(data_directory: Path | None, quick: bool) -> list[str]:
    """Returns the caveats of the reproduction, which do not depend on `data_directory` or `quick`."""
    return [
        "The Retailrocket sequences have no users, times or event types, so the paper's figures cannot be rerun.",
        "The users of `shop` are generated.",
    ]


def evaluate_claims(tables: ResultTables) -> list[dict[str, Any]]:
    """Tests the paper's claims against `tables`."""
    single_ablation_labels = [f"idqn, no {component}" for component in ABLATION_LABELS.values()]
    baseline_pairs = [("idqn", label) for label in (*single_ablation_labels, FULLY_ABLATED_LABEL, *BASELINE_VARIANTS)]
    exploration_pairs = [("idqn", label) for label in EXPLORATION_VARIANTS]
    similarity_pairs = [(label, "idqn") for label in EXPLORATION_VARIANTS]
    sequence_pairs = [
        ("idqn, no vote", "idqn, no time order, no vote"),
        ("idqn, no vote", "idqn, no dueling, no vote"),
        ("idqn, no vote", "fm, no vote"),
        ("idqn, no vote", "wide-deep, no vote"),
        ("idqn", COLLABORATIVE_FILTERING_LABEL),
    ]
    return [
        *evaluate_pairwise_claims(tables["online"], "reward", baseline_pairs + exploration_pairs),
        *evaluate_pairwise_claims(tables["online"], "similarity", similarity_pairs),
        *evaluate_pairwise_claims(tables["offline"], "auc", baseline_pairs),
        *evaluate_pairwise_claims(tables["sequences"], "ndcg@20", sequence_pairs),
    ]


def render_charts(tables: ResultTables, figures: ResultTables) -> dict[str, str]:
    """Returns SVG charts of `tables` and of the histograms in `figures`, by name."""
    points = list(itertools.chain.from_iterable(figures.values()))
    frequency_points = [point for point in points if "count" in point]
    hourly_points = [point for point in points if "hour (UTC)" in point]
    return {
        "online": charts.render_bar_chart(tables["online"], "reward", "Online"),
        "similarity": charts.render_bar_chart(tables["online"], "similarity", "Online"),
        "offline": charts.render_bar_chart([*tables["offline"], *tables["sequences"]], "ndcg@20", "Offline"),
        "long_tails": charts.render_count_chart(
            frequency_points, "events", "count", "Users and items, by their events", logarithmic=True
        ),
        "hours": charts.render_count_chart(
            hourly_points, "hour (UTC)", "events", "Events by the hour", logarithmic=False
        ),
    }


def _build_table_specs() -> dict[str, TableSpec]:
    """Returns the table of each dataset or world."""
    ablations = _build_ablation_variants(list(ABLATION_LABELS))
    online_variants = {**COMPONENT_VARIANTS, **ablations, **EXPLORATION_VARIANTS, **BASELINE_VARIANTS}
    offline_variants = {**build_default_variants(MOST_LIKED_AGENT), **ablations, **BASELINE_VARIANTS}

    # On a log of only positives, the retriever's score would mask the network's contribution, so `vote` is off.
    network_variants = {
        **_build_ablation_variants(["dueling", "time_order"]),
        **select_variants(BASELINE_VARIANTS, "fm", "wide-deep"),
    }
    sequence_variants = dict(build_default_variants("idqn"))
    for label, (agent, overrides) in network_variants.items():
        sequence_variants[f"{label}, no vote"] = (agent, overrides | {"vote": False})
    sequence_variants |= select_variants(BASELINE_VARIANTS, COLLABORATIVE_FILTERING_LABEL)

    return {
        "shop": TableSpec("online", ONLINE_METRICS, online_variants, "idqn"),
        "kuairand": TableSpec("offline", ("auc", *OFFLINE_METRICS), offline_variants, COLLABORATIVE_FILTERING_LABEL),
        "retailrocket": TableSpec("sequences", OFFLINE_METRICS, sequence_variants, COLLABORATIVE_FILTERING_LABEL),
    }


def _build_ablation_variants(components: Sequence[str]) -> AgentVariants:
    """Returns a variant of `idqn` for each subset of `components` that can be disabled, the empty one first."""
    variants: dict[str, tuple[str, dict[str, Any]]] = {}
    for is_disabled in itertools.product((False, True), repeat=len(components)):
        disabled_components = list(itertools.compress(components, is_disabled))
        label = "idqn"
        if disabled_components:
            label += ", no " + ", ".join(ABLATION_LABELS[component] for component in disabled_components)
        variants[label] = ("idqn", dict.fromkeys(disabled_components, False))
    return variants


def _compute_log_histograms(setup: ExperimentSetup) -> list[dict[str, Any]]:
    """Returns the points of the paper's figures 7 and 8: users and items by event count, and events by hour."""
    log = setup.runner.trainer.log
    points: list[dict[str, Any]] = []
    for entity, indices in (("users", log.events.user), ("items", log.events.item)):
        _, event_counts = np.unique(indices, return_counts=True)
        distinct_counts, frequencies = np.unique(event_counts, return_counts=True)
        panel = f"{setup.name}, {entity}"
        for event_count, frequency in zip(distinct_counts, frequencies, strict=True):
            points.append({charts.PANEL_FIELD: panel, "events": int(event_count), "count": int(frequency)})

    if log.has_timestamps:
        event_hours = (log.events.time // 3600 % 24).astype(int)
        for hour, event_count in enumerate(np.bincount(event_hours, minlength=24)):
            points.append({charts.PANEL_FIELD: setup.name, "hour (UTC)": hour, "events": int(event_count)})
    return points
