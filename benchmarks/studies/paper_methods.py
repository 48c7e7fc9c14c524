"""Evaluates DRN, IDQN and DRRM on MovieLens, and DRN against its closest baselines in `news`."""

from collections.abc import Iterator

from benchmarks.processes import TRAINING_SCRIPT
from benchmarks.splits import load_movielens_split
from benchmarks.studies import ResultRow
from benchmarks.studies.ranking import evaluate_ranking_script
from longplay.experiments.papers import drn
from longplay.experiments.papers.claims import evaluate_claim
from longplay.experiments.papers.runs import ExperimentSetup, select_variants
from longplay.experiments.simulate import summarise_seeds

MOVIELENS_AGENTS = ("popularity", "drn", "idqn", "drrm")
NEWS_LABELS = ("drn", drn.NO_FUTURE_LABEL, "wide-deep", "linucb")
NEWS_SEED_COUNT = 10


def run_movielens_study() -> Iterator[ResultRow]:
    """Yields each agent's accuracy with its defaults, scored as the peers are. `reproduce` covers the other logs."""
    for agent in MOVIELENS_AGENTS:
        yield {"agent": agent, **evaluate_ranking_script(TRAINING_SCRIPT, load_movielens_split(), 10, agent=agent)}


def run_news_study() -> Iterator[ResultRow]:
    """Yields four rows of `reproduce drn` over more seeds. Each difference from DRN is paired by seed."""
    variants = select_variants(drn.ONLINE_VARIANTS, *NEWS_LABELS)
    seed_metrics: dict[str, list] = {label: [] for label in variants}
    for seed in range(NEWS_SEED_COUNT):
        setup = ExperimentSetup("news", None, False, seed)
        for run in setup.generate_runs("online", drn.ONLINE_METRICS, variants):
            seed_metrics[run.labels["agent"]].append(run.compute_result())

    summaries = {}
    for label, metrics in seed_metrics.items():
        summaries[label] = {"world": "news", "protocol": "online", **summarise_seeds(metrics)}
    for label, summary in summaries.items():
        difference = evaluate_claim("", summaries["drn"], summary, "reward")["gap"]
        yield {
            "agent": label,
            "by seed": " ".join(f"{reward:.1f}" for reward in summary["by_seed"]["reward"]),
            **{metric: round(summary[metric], 3) for metric in ("reward", "ctr", "visits", "retention")},
            **{f"drn's lead, {key}": round(value, 2) for key, value in difference.items()},
        }
