"""`reproduce drrm`: the experiments of Chen, Jiang and Du (2022), on Amazon Instant Video and Automotive."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from longplay.agents.drrm.memory import READ_MODES
from longplay.experiments import charts
from longplay.experiments.papers.claims import ResultTables, evaluate_pairwise_claims
from longplay.experiments.papers.runs import (
    REFERENCE_VARIANTS,
    AgentVariants,
    ExperimentSetup,
    RunSpec,
    build_default_variants,
    select_variants,
)
from longplay.inference.memory_explanations import compute_memory_explanations, get_memory_scorer

DATASETS = ("instant-video", "automotive")
OFFLINE_METRICS = ("precision@5", "recall@5", "f1@5", "hit_ratio@5")
PAPER_RECIPE_LABEL = "drrm, paper's recipe"

BASELINE_VARIANTS: AgentVariants = {
    **build_default_variants("bpr", "fpmc", "dream", "rum"),
    "rum, feature level": ("rum", {"level": "feature"}),
    "drr": ("drr", {}),
}
FIXED_READ_VARIANTS: AgentVariants = {f"drrm, {mode} read": ("drrm", {"read": mode}) for mode in READ_MODES}
MAIN_VARIANTS: AgentVariants = {
    "drrm": ("drrm", {}),
    PAPER_RECIPE_LABEL: ("drrm", {"recipe": "paper"}),
    "drr, paper's recipe": ("drr", {"recipe": "paper"}),
    "myopic, also memory": ("myopic", {"also": "memory"}),
}

SWEEP_LEARNING_RATES = (1e-4, 1e-3, 1e-2)
SWEEP_BATCH_SIZES = (8, 32, 128)
SWEEP_DISCOUNTS = (0, 0.3, 0.6, 0.9)
QUICK_LEARNING_RATES = (1e-3,)
QUICK_BATCH_SIZES = (8,)
QUICK_DISCOUNTS = (0,)
HEAT_MAP_USER_COUNT = 12


def generate_runs(data_directory: Path | None, quick: bool, seed: int) -> Iterator[RunSpec]:
    """Yields the runs for `seed` on the datasets in `data_directory`. `quick` selects one dataset and few variants."""
    datasets: tuple[str, ...] = DATASETS
    variants: AgentVariants = {**REFERENCE_VARIANTS, **BASELINE_VARIANTS, **FIXED_READ_VARIANTS, **MAIN_VARIANTS}
    if quick:
        datasets = DATASETS[:1]
        variants = select_variants(variants, "popularity", "fpmc", "drrm")

    # Loading every dataset first reports a missing file before any training. Popping frees each after its runs.
    setups = [ExperimentSetup(dataset, data_directory, quick, seed) for dataset in datasets]
    while setups:
        setup = setups.pop(0)
        yield from setup.generate_runs("comparison", OFFLINE_METRICS, variants)
        if seed == 0:
            yield RunSpec(f"attention in {setup.name}", {}, partial(_compute_attention_cells, setup))
        yield from _generate_learning_rate_sweep(setup)
        yield from _generate_discount_sweep(setup)


def get_notes(data_directory: Path | None, quick: bool) -> list[str]:
    """Returns the caveats of the reproduction, which do not depend on `data_directory` or `quick`."""
    return ["These are third parties' copies. In Instant Video's, two adjacent items always come in the same order."]


def evaluate_claims(tables: ResultTables) -> list[dict[str, Any]]:
    """Tests the paper's claims against `tables`."""
    agent_pairs = [("drrm", label) for label in (*BASELINE_VARIANTS, *FIXED_READ_VARIANTS)]
    return evaluate_pairwise_claims(tables["comparison"], "hit_ratio@5", agent_pairs)


def render_charts(tables: ResultTables, figures: ResultTables) -> dict[str, str]:
    """Returns SVG charts of `tables` and of the attention weights in `figures`, by name."""
    attention_cells = list(itertools.chain.from_iterable(figures.values()))
    sweep_cells = [
        {
            charts.PANEL_FIELD: row["world"],
            "batch": row["batch"],
            "learning_rate": row["learning_rate"],
            "hits": row["hit_ratio@5"],
        }
        for row in tables["learning_rate"]
    ]
    return {
        "comparison": charts.render_bar_chart(tables["comparison"], "hit_ratio@5", "DRRM and its baselines"),
        "discount": charts.render_sweep_chart(tables["discount"], "discount", "hit_ratio@5", "The discount"),
        "learning_rate": charts.render_heat_map(
            sweep_cells, "batch", "learning_rate", "hits", "Hit ratio at 5, the paper's recipe"
        ),
        "attention": charts.render_heat_map(attention_cells, "likes ago", "user", "attention", "What each mode reads"),
    }


def _generate_learning_rate_sweep(setup: ExperimentSetup) -> Iterator[RunSpec]:
    learning_rates = QUICK_LEARNING_RATES if setup.is_quick else SWEEP_LEARNING_RATES
    batch_sizes = QUICK_BATCH_SIZES if setup.is_quick else SWEEP_BATCH_SIZES
    for learning_rate, batch_size in itertools.product(learning_rates, batch_sizes):
        swept_settings = {"learning_rate": learning_rate, "batch": batch_size}
        variants: AgentVariants = {PAPER_RECIPE_LABEL: ("drrm", {"recipe": "paper", **swept_settings})}
        yield from setup.generate_runs("learning_rate", OFFLINE_METRICS, variants, **swept_settings)


def _generate_discount_sweep(setup: ExperimentSetup) -> Iterator[RunSpec]:
    discounts = QUICK_DISCOUNTS if setup.is_quick else SWEEP_DISCOUNTS
    for discount in discounts:
        variants: AgentVariants = {
            "drrm": ("drrm", {"discount": discount}),
            PAPER_RECIPE_LABEL: ("drrm", {"recipe": "paper", "discount": discount}),
        }
        yield from setup.generate_runs("discount", OFFLINE_METRICS, variants, value=discount)


def _compute_attention_cells(setup: ExperimentSetup) -> list[dict[str, Any]]:
    """Returns each read mode's attention weights over the memory slots of the first `HEAT_MAP_USER_COUNT` users."""
    model = setup.runner.trainer.train("drrm", **setup.get_tuned_settings("drrm", {}))
    memory_scorer = get_memory_scorer(model.agent)
    assert memory_scorer is not None
    user_indices = np.arange(1, HEAT_MAP_USER_COUNT + 1)  # index 0 is the unknown user
    attention = compute_memory_explanations(memory_scorer, model.predictor.get_states(user_indices)).attention

    cells = []
    for (row_index, mode_index, slot), weight in np.ndenumerate(attention):
        if slot == 0:
            continue  # slot 0 is the latest like, which attention excludes
        panel = f"{setup.name}, {READ_MODES[mode_index]}"
        cells.append({charts.PANEL_FIELD: panel, "user": row_index + 1, "likes ago": slot, "attention": float(weight)})
    return cells
