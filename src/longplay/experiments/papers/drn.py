"""`reproduce drn`: the experiments of Zheng et al. (WWW 2018), offline on KuaiRand and online in `news`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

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

OFFLINE_METRICS = ("auc", "ctr", "hit_ratio@5", "precision@5", "ndcg@20", "similarity")
ONLINE_METRICS = ("reward", "ctr", "precision@5", "ndcg", "similarity", "visits", "retention")

NO_FUTURE_LABEL = "drn, no future"
NO_ACTIVENESS_LABEL = "drn, no activeness"
NO_EXPLORATION_LABEL = "drn, no exploration"
EPSILON_GREEDY_LABEL = "drn, epsilon-greedy"
PAPER_RECIPE_LABEL = "drn, paper's recipe"

BASELINE_VARIANTS = build_default_variants("lr", "fm", "wide-deep", "linucb")
ABLATION_VARIANTS: AgentVariants = {
    NO_FUTURE_LABEL: ("drn", {"discount": 0, "activeness_weight": 0, "exploration": "none"}),
    NO_ACTIVENESS_LABEL: ("drn", {"activeness_weight": 0, "exploration": "none"}),
    NO_EXPLORATION_LABEL: ("drn", {"exploration": "none"}),
    EPSILON_GREEDY_LABEL: ("drn", {"exploration": "epsilon-greedy"}),
    "drn": ("drn", {}),
    PAPER_RECIPE_LABEL: ("drn", {"recipe": "paper"}),
}
COMPONENT_VARIANTS: AgentVariants = {"myopic, also windows": ("myopic", {"also": "windows"})}
OFFLINE_VARIANTS: AgentVariants = {
    **build_default_variants(MOST_LIKED_AGENT),
    **REFERENCE_VARIANTS,
    **BASELINE_VARIANTS,
    **select_variants(ABLATION_VARIANTS, NO_FUTURE_LABEL, NO_ACTIVENESS_LABEL, "drn", PAPER_RECIPE_LABEL),
}
ONLINE_VARIANTS: AgentVariants = {**REFERENCE_VARIANTS, **COMPONENT_VARIANTS, **BASELINE_VARIANTS, **ABLATION_VARIANTS}


def generate_runs(data_directory: Path | None, quick: bool, seed: int) -> Iterator[RunSpec]:
    """Yields the runs for `seed`, with KuaiRand from `data_directory`. `quick` selects a few of the variants."""
    offline_variants = OFFLINE_VARIANTS
    online_variants = ONLINE_VARIANTS
    if quick:
        offline_variants = select_variants(offline_variants, "popularity", NO_FUTURE_LABEL)
        online_variants = select_variants(online_variants, "popularity", NO_FUTURE_LABEL, "drn")

    setup = ExperimentSetup("kuairand", data_directory, quick, seed)
    yield from setup.generate_runs("offline", OFFLINE_METRICS, offline_variants)
    setup = ExperimentSetup("news", data_directory, quick, seed)
    yield from setup.generate_runs("online", ONLINE_METRICS, online_variants)


def get_notes(data_directory: Path | None, quick: bool) -> list[str]:
    """Returns the caveats of the reproduction, which do not depend on `data_directory` or `quick`."""
    return ["The paper's news data is private, so its figures cannot be rerun. The users of `news` are generated."]


def evaluate_claims(tables: ResultTables) -> list[dict[str, Any]]:
    """Tests the paper's claims against `tables`."""
    baseline_pairs = [("drn", baseline) for baseline in BASELINE_VARIANTS]
    ablation_pairs = [("drn", NO_FUTURE_LABEL), (NO_ACTIVENESS_LABEL, NO_FUTURE_LABEL), ("drn", EPSILON_GREEDY_LABEL)]
    return [
        *evaluate_pairwise_claims(tables["offline"], "ctr", baseline_pairs),
        *evaluate_pairwise_claims(tables["online"], "reward", baseline_pairs + ablation_pairs),
        *evaluate_pairwise_claims(tables["online"], "retention", [(NO_EXPLORATION_LABEL, NO_ACTIVENESS_LABEL)]),
        *evaluate_pairwise_claims(tables["online"], "similarity", [(NO_EXPLORATION_LABEL, "drn")]),
    ]


def render_charts(tables: ResultTables, figures: ResultTables) -> dict[str, str]:
    """Returns SVG charts of `tables`, by name. This paper has no `figures`."""
    svg_by_name = {}
    for metric in ("reward", "ctr", "retention", "similarity"):
        svg_by_name[metric] = charts.render_bar_chart(tables["online"], metric, "Online")
    svg_by_name["offline"] = charts.render_bar_chart(tables["offline"], "auc", "Offline")
    return svg_by_name
