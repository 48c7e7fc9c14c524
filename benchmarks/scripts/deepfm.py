"""Times one epoch of Longplay's DeepFM on random rows with KuaiRec's numbers of users and items."""

import json
import sys
import time
from pathlib import Path

import jax
import numpy as np

from longplay.learning.optimizer import TrainingSchedule, fit_by_gradient_descent
from longplay.nets.deepfm import DeepFM
from longplay.nets.layers import to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.scorers.deepfm import DeepFMBatch, DeepFMFeatureCodes, compute_deepfm_loss

USER_COUNT = 7176
ITEM_COUNT = 10_728
FIELD_COUNT = 7  # the user, the item, four tags and one feature
SIDE_CODE_COUNT = 64  # half for tags, and half for the feature
BATCH_SIZE = 1024
HIDDEN_WIDTH = 128
MATMUL_REPEAT_COUNT = 2000


def _generate_feature_codes(rng: np.random.Generator) -> DeepFMFeatureCodes:
    tag_codes = rng.integers(1, SIDE_CODE_COUNT // 2, (ITEM_COUNT, 4))
    feature_codes = rng.integers(SIDE_CODE_COUNT // 2, SIDE_CODE_COUNT, ITEM_COUNT)
    side_codes = USER_COUNT + ITEM_COUNT + np.column_stack([tag_codes, feature_codes])
    user_codes = np.arange(USER_COUNT)[:, None]
    item_codes = np.column_stack([USER_COUNT + np.arange(ITEM_COUNT), side_codes])
    return DeepFMFeatureCodes(jax.device_put(user_codes.astype(np.int32)), jax.device_put(item_codes.astype(np.int32)))


def _measure_max_throughput(network: DeepFM, rng: np.random.Generator) -> float:
    """Returns the rows per CPU second if only the matrix products took time, at NumPy's rate for the largest one."""
    inputs = rng.random((BATCH_SIZE, HIDDEN_WIDTH), np.float32)
    weights = rng.random((HIDDEN_WIDTH, HIDDEN_WIDTH), np.float32)
    outputs = np.empty_like(inputs)
    start_time = time.process_time()
    for _ in range(MATMUL_REPEAT_COUNT):
        np.matmul(inputs, weights, out=outputs)
    multiplications_per_second = MATMUL_REPEAT_COUNT * inputs.size * HIDDEN_WIDTH / (time.process_time() - start_time)
    # Each layer has one forward and two backward products.
    multiplications_per_row = 3 * sum(layer.weight.size for layer in network.deep_network.layers)
    return multiplications_per_second / multiplications_per_row


def time_deepfm(row_count: int) -> dict[str, float]:
    """Returns the CPU `seconds` of training on `row_count` rows, and the `max_rows_per_second` of the network."""
    rng = np.random.default_rng(0)
    codes = _generate_feature_codes(rng)
    users, items = rng.integers((USER_COUNT, ITEM_COUNT), size=(row_count, 2), dtype=np.int32).T
    rows = DeepFMBatch(users, items, rng.random(row_count, np.float32), np.ones(row_count, np.float32))
    network = DeepFM.initialize(rng, USER_COUNT + ITEM_COUNT + SIDE_CODE_COUNT, FIELD_COUNT, 0.5, 0.1)
    schedule = TrainingSchedule(row_count // BATCH_SIZE, BATCH_SIZE, 3e-3, 0.1, validation_count=1)

    start_time = time.process_time()
    l2_weights = (to_device_float32(1e-5), None)
    fit_by_gradient_descent(
        compute_deepfm_loss, network, rows, schedule, rng, constants=(codes, l2_weights), budget=TimeBudget(), label=""
    )
    seconds = time.process_time() - start_time
    return {"seconds": seconds, "max_rows_per_second": _measure_max_throughput(network, rng)}


def main() -> None:
    """The only option is `row_count`."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    (directory / "result.json").write_text(json.dumps(time_deepfm(options["row_count"])))


if __name__ == "__main__":
    main()
