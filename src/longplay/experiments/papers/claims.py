"""Statistical tests of a paper's claims against the reproduced results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from longplay.learning.confidence_intervals import compute_mean_interval

ResultRow = Mapping[str, Any]
ResultTables = Mapping[str, Sequence[ResultRow]]


def evaluate_claim(description: str, higher_row: ResultRow, lower_row: ResultRow, metric: str) -> dict[str, Any]:
    """Tests the claim `description`, that `metric` is greater in `higher_row` than in `lower_row`.

    Returns:
        The claim's labels, `gap` (the 95% confidence interval of the difference, paired by seed) and `found`
        (the verdict, which is "not shown" unless that interval excludes 0).
    """
    differences = np.subtract(higher_row["by_seed"][metric], lower_row["by_seed"][metric])
    interval = compute_mean_interval(differences, np.arange(len(differences)))
    if interval.low > 0:
        verdict = "holds"
    elif interval.high < 0:
        verdict = "does not hold"
    else:
        verdict = "not shown"
    return {
        "world": higher_row["world"],
        "protocol": higher_row["protocol"],
        "claim": description,
        "found": verdict,
        "gap": interval.as_dict(),
    }


def evaluate_pairwise_claims(
    rows: Sequence[ResultRow], metric: str, agent_pairs: Iterable[tuple[str, str]]
) -> list[dict[str, Any]]:
    """Tests that `metric` is greater for the first of each of `agent_pairs`, in each world of `rows` that has both."""
    agent_pairs = list(agent_pairs)
    rows_by_world: dict[str, dict[str, ResultRow]] = {}
    for row in rows:
        rows_by_world.setdefault(row["world"], {})[row["agent"]] = row

    claims = []
    for row_by_agent in rows_by_world.values():
        for higher_agent, lower_agent in agent_pairs:
            if higher_agent in row_by_agent and lower_agent in row_by_agent:
                description = f"{higher_agent} has more {metric} than {lower_agent}"
                claims.append(
                    evaluate_claim(description, row_by_agent[higher_agent], row_by_agent[lower_agent], metric)
                )
    return claims
