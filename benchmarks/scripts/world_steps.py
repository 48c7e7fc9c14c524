"""Times random actions in the `fatigue` world, through Gymnasium's vector interface."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import longplay.gym  # noqa: F401  registers the environments


def main() -> None:
    """The options are `step_count` (over all environments), `environment_count` and `data_directory`."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    environment_count = options["environment_count"]
    environments: Any = gymnasium.make_vec("longplay/fatigue-v0", environment_count, data=options["data_directory"])
    shape = (options["step_count"] // environment_count, environment_count)
    actions = np.random.default_rng(0).integers(environments.single_action_space.n, size=shape)

    start_time = time.perf_counter()
    environments.reset(seed=0)
    for step_actions in actions:
        environments.step(step_actions)
    seconds = time.perf_counter() - start_time
    (directory / "result.json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
