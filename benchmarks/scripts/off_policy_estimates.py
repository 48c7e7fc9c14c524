"""Times Longplay's one-step estimates and their intervals, on the arrays that peers/obp_estimates.py gets."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import scipy.special  # noqa: F401  Longplay imports it lazily, and no system's imports are timed

from longplay.evaluation.off_policy.estimators import (
    Episodes,
    compute_estimator_terms,
    compute_policy_estimates,
    compute_policy_overlap,
)


def main() -> None:
    """Treats each row as a one-step episode of a distinct user."""
    directory = Path(sys.argv[1])
    arrays = dict(np.load(directory / "arrays.npz"))
    items = arrays["item"]
    positions = arrays["position"]
    target_policy = arrays["target_policy"]
    reward_model = arrays["reward_model"]

    start_time = time.perf_counter()
    episodes = Episodes(np.arange(len(items)), np.ones(len(items), bool), arrays["reward"])
    importance_ratios = target_policy[items, positions] / arrays["propensity"]
    target_q = (reward_model @ target_policy)[positions]
    terms = compute_estimator_terms(episodes, importance_ratios, reward_model[items], target_q)
    intervals = compute_policy_estimates(terms, episodes.user)
    seconds = time.perf_counter() - start_time

    payload = {
        "seconds": seconds,
        "values": {estimator: interval["mean"] for estimator, interval in intervals.items()},
        "intervals": intervals,
        "declined": bool(compute_policy_overlap(episodes, importance_ratios).declined),
    }
    (directory / "result.json").write_text(json.dumps(payload))


if __name__ == "__main__":
    main()
