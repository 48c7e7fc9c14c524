"""The placebo for effects on later responses."""

import jax
import numpy as np
import pytest
from tiny_logs import build_events_frame, build_log_and_data

import longplay
from longplay.experiments.environment_run import generate_environment_log
from longplay.runtime.budget import TimeBudget
from longplay.scorers.base import FitContext
from longplay.scorers.dynamics_fit import fit_dynamics
from longplay.state.replay import get_states, take_rows
from longplay.training.data import prepare_training_data
from longplay.user_model.response_effects import build_order_check, measure_prediction_gain, permute_history
from longplay.worlds.response_worlds import build_response_world


def test_placebo_moves_items_only_among_equal_responses():
    rows = [("u", item, 60 * item, int(item % 3 == 0)) for item in range(24)]
    _, data = build_log_and_data(build_events_frame(rows))
    state = jax.device_put(take_rows(get_states(data.catalogue, data.events, np.array([1])), 0))
    permuted_items = np.array(permute_history(state, np.linspace(0.9, 0, 32)).items)
    is_liked = np.array(state.liked[:24]) > 0
    for mask in (is_liked, ~is_liked):
        assert permuted_items[:24][mask].tolist() == state.items[:24][mask].tolist()[::-1]
    assert not permuted_items[24:].any()


@pytest.mark.parametrize(("world_name", "expected"), [("boredom", True), ("steady", False)])
def test_order_matters_for_boredom_and_not_for_fixed_tastes(world_name, expected):
    rng = np.random.default_rng(0)
    events, items = generate_environment_log(build_response_world(world_name, 0), 30_000, rng)
    data = prepare_training_data(longplay.read_log(events, items=items))
    scorer = fit_dynamics(data, FitContext(None, rng, TimeBudget()), None).scorer
    assert build_order_check(measure_prediction_gain(data, scorer, rng))["items_matter"] is expected
