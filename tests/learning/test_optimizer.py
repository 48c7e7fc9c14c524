import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest

import longplay
from longplay.learning.optimizer import (
    STEPS_PER_ROUND,
    SparseEmbeddingSpec,
    TrainingSchedule,
    apply_adam_step,
    fit_by_gradient_descent,
    initialize_optimizer_state,
    polyak_update,
    run_optimizer_steps,
)
from longplay.runtime.budget import TimeBudget

INFERENCE_SCRIPT = """
import sys
import longplay
import longplay.learning.optimizer
longplay.load(sys.argv[1]).recommend([1])
print("optax" in sys.modules)
"""


def compute_squared_error(weight, constants, targets, key):
    return jnp.mean((weight - targets) ** 2)


def fit_scalar(targets, budget_seconds=None, compute_validation_loss=None):
    return fit_by_gradient_descent(
        compute_squared_error,
        jnp.zeros(()),
        np.float32(targets),
        TrainingSchedule(step_count=640, batch_size=8, learning_rate=0.02, validation_count=20),
        np.random.default_rng(0),
        compute_validation_loss=compute_validation_loss,
        budget=TimeBudget.from_seconds(budget_seconds),
        label="",
    )


def test_fit_converges_to_the_minimum():
    weight, _ = fit_scalar([2, 3, 4])
    assert weight == pytest.approx(3, abs=0.05)


def test_fit_returns_the_network_with_the_lowest_validation_loss():
    weight, step_count = fit_scalar([2, 3, 4], compute_validation_loss=lambda weight: abs(weight - 1))
    assert weight == pytest.approx(1, abs=0.3)
    assert step_count < 200


def test_fit_never_returns_a_diverged_network():
    weight, step_count = fit_scalar([np.nan])
    assert weight == 0
    assert step_count == 0


def test_expired_budget_stops_the_fit_after_one_round():
    _, step_count = fit_scalar([3], budget_seconds=0)
    assert step_count == STEPS_PER_ROUND


def compute_embedding_loss(network, constants, rows, key):
    return jnp.mean((network["table"][rows] * network["gain"] - 1) ** 2)


def fit_embedding_table(rows, sparse_embeddings):
    """Returns the initial table, as it is after the fit, and the trained table."""
    network = {"table": jnp.linspace(0.1, 0.9, 10).reshape(5, 2), "gain": jnp.ones(())}
    trained_network, _ = fit_by_gradient_descent(
        compute_embedding_loss,
        network,
        np.array(rows),
        TrainingSchedule(step_count=64, batch_size=len(rows), learning_rate=0.02, weight_decay=0.1, validation_count=2),
        np.random.default_rng(0),
        sparse_embeddings=sparse_embeddings,
        budget=TimeBudget(),
        label="",
    )
    return np.asarray(network["table"]), np.asarray(trained_network["table"])


def test_sparse_updates_match_dense_updates_on_read_rows_and_skip_the_others(monkeypatch):
    monkeypatch.setattr("longplay.learning.optimizer.SPARSE_UPDATE_MIN_WEIGHTS", 0)
    sparse_embeddings = SparseEmbeddingSpec(
        get_tables=lambda network: (network["table"],),
        get_row_indices=lambda network, constants, rows, key: (rows,),
    )
    initial_table, sparse_table = fit_embedding_table([3, 1, 3, 0], sparse_embeddings)
    _, dense_table = fit_embedding_table([3, 1, 3, 0], None)
    read_rows = [0, 1, 3]
    unread_rows = [2, 4]
    assert sparse_table[read_rows] == pytest.approx(dense_table[read_rows], abs=1e-5)
    assert (sparse_table[unread_rows] == initial_table[unread_rows]).all()
    assert (dense_table != initial_table).all()


def test_first_adamw_step_follows_the_gradient_sign_with_decoupled_weight_decay():
    weights = np.float32([2, 2])
    gradients = np.float32([5, -0.5])
    optimizer_state = initialize_optimizer_state(weights)
    weights, _ = apply_adam_step(weights, optimizer_state, gradients, learning_rate=0.1, weight_decay=0.25)
    np.testing.assert_allclose(weights, [2 - 0.1 * (1 + 0.5), 2 - 0.1 * (-1 + 0.5)], rtol=1e-5)


def test_polyak_update_moves_the_target_towards_the_online_network():
    assert polyak_update(np.float32(2), np.float32(10), np.float32(0.25)) == 4


def test_learning_rate_warms_up_stays_constant_and_decays(monkeypatch):
    learning_rates = []

    def record_learning_rates(loss_function, network, optimizer_state, constants, batches, round_rates, *_):
        learning_rates.extend(np.asarray(round_rates))
        return network, optimizer_state

    monkeypatch.setattr("longplay.learning.optimizer.run_optimizer_steps", record_learning_rates)
    fit_scalar([3])
    expected = np.interp(np.arange(1, 641), [0, 10, 0.52 * 640, 640], [0, 0.02, 0.02, 0.04 * 0.02])
    np.testing.assert_allclose(learning_rates, expected, rtol=1e-5)


def test_new_learning_rates_and_step_counts_need_no_compilation(caplog):
    def compute_loss(weight, constants, targets, key):
        """A new function, which no other test has compiled."""
        return compute_squared_error(weight, constants, targets, key)

    rng = np.random.default_rng(0)
    weight = jax.device_put(np.float32(0))
    targets = np.ones((3, 8), np.float32)

    def fit_weight(schedule):
        fit_by_gradient_descent(compute_loss, weight, targets.ravel(), schedule, rng, budget=TimeBudget(), label="")

    with jax.log_compiles():
        fit_weight(TrainingSchedule(step_count=64, batch_size=8, learning_rate=0.02))
        assert "Compiling" in caplog.text
        caplog.clear()
        fit_weight(TrainingSchedule(step_count=200, batch_size=8, learning_rate=1, weight_decay=0.1))
        optimizer_state = initialize_optimizer_state(weight)
        run_optimizer_steps(compute_loss, weight, optimizer_state, None, targets, np.full(3, 0.5), 0.0, rng)
        assert "Compiling" not in caplog.text


def test_inference_does_not_import_optax(tmp_path):
    events = pl.DataFrame({"user_id": np.arange(240) % 12, "item_id": np.arange(240) ** 2 % 31})
    longplay.train(events, "bpr", settings={"effort": 0.01}).save(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", INFERENCE_SCRIPT, tmp_path], text=True)
    assert output.strip() == "False"
