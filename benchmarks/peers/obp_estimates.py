"""Times obp's one-step estimates and their bootstrap intervals."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from obp import ope

BOOTSTRAP_SAMPLE_COUNT = 100  # the default of `OffPolicyEvaluation`


def main() -> None:
    """Writes each estimator's value, and the seconds that all the intervals take."""
    directory = Path(sys.argv[1])
    arrays = np.load(directory / "arrays.npz")
    row_count = len(arrays["item"])
    position_count = arrays["target_policy"].shape[1]
    inputs = {
        "reward": arrays["reward"].astype(int),
        "action": arrays["item"].astype(int),
        "pscore": arrays["propensity"],
        "position": arrays["position"].astype(int),
        "action_dist": np.tile(arrays["target_policy"], (row_count, 1, 1)),
        "estimated_rewards_by_reg_model": np.tile(arrays["reward_model"][:, None], (row_count, 1, position_count)),
    }
    estimators = {
        "ips": ope.InverseProbabilityWeighting(),
        "self_normalised": ope.SelfNormalizedInverseProbabilityWeighting(),
        "direct": ope.DirectMethod(),
        "doubly_robust": ope.DoublyRobust(),
    }
    values = {name: float(estimator.estimate_policy_value(**inputs)) for name, estimator in estimators.items()}

    start_time = time.perf_counter()
    for estimator in estimators.values():
        estimator.estimate_interval(**inputs, n_bootstrap_samples=BOOTSTRAP_SAMPLE_COUNT)
    seconds = time.perf_counter() - start_time
    (directory / "result.json").write_text(json.dumps({"values": values, "seconds": seconds}))


if __name__ == "__main__":
    main()
