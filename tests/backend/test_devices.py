import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import longplay

TRAINING_SCRIPT = """
import sys
from unittest import mock

import jax

import longplay

shard_shapes = set()
original_device_put = jax.device_put

def record_device_put(value, sharding=None, **options):
    array = original_device_put(value, sharding, **options)
    if sharding and not sharding.is_fully_replicated:
        shard_shapes.add(array.addressable_shards[0].data.shape)
    return array

jax.device_put = record_device_put
log_path, output_path = sys.argv[1:]
with mock.patch("longplay.training.trainer.evaluate_validation_split", return_value=None):
    model = longplay.train(log_path, "bpr", settings={"effort": 0.2, "width": 8})
model.recommend(range(12), k=3).write_parquet(output_path)
print(jax.device_count(), sorted(shard_shapes))
"""


def test_four_devices_shard_each_batch_and_match_one_device(tmp_path):
    log_path = tmp_path / "events.csv"
    output_path = tmp_path / "recommendations.parquet"
    users = np.arange(600) % 20
    items = np.arange(600) ** 2 % 37 * 2 + users % 2
    pl.DataFrame({"user_id": users, "item_id": items}).write_csv(log_path)
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": "",
    }
    command = [sys.executable, "-c", TRAINING_SCRIPT, log_path, output_path]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.startswith("4 ")
    assert "(32, 64)" in output  # a quarter of each batch of 256 in a training round
    assert "(4, 32)" in output  # a quarter of a batch of 16 states

    single_device_model = longplay.train(log_path, "bpr", settings={"effort": 0.2, "width": 8})
    expected = single_device_model.recommend(range(12), k=3)
    actual = pl.read_parquet(output_path)
    assert actual["item"].to_list() == expected["item"].to_list()
    assert actual["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), rel=1e-2)
