"""The value of the next state: its targets, its shortcut for candidates, and the agent that ranks by it."""

import dataclasses

import equinox as eqx
import jax
import numpy as np
import polars as pl
import pytest
from lookahead_models import build_lookahead_model
from polars.testing import assert_frame_equal

import longplay
from longplay.agents.planner.value_iteration import compute_value_targets
from longplay.state.replay import take_rows
from longplay.state.transition import apply_feedback
from longplay.state.types import ItemResponse


@pytest.fixture(scope="module", params=["dynamics", "aftereffects"])
def model(feed, request):
    events, items = feed
    items = items.with_columns(tags=pl.format("{}|extra {}", "tags", pl.col("item_id") % 2))
    log = longplay.read_log(events[:-50], items=items, settings={"effort": 0.2})
    return build_lookahead_model(log, np.random.default_rng(0), request.param)


def test_value_targets_carry_back_the_later_errors():
    targets = compute_value_targets(np.array([[9.0, 2, 3, 4]]), np.array([[9.0, 1, 2, 9]]), discount=0.5)
    # With a trace decay of 0.7: 4; 3 + 0.35 * (4 - 2); 2 + 0.35 * (3.7 - 1).
    np.testing.assert_allclose(targets, [[2.945, 3.7, 4]])


def test_candidate_values_equal_the_value_of_each_next_state(model):
    lookahead = model.agent.lookahead
    features = lookahead.get_features(model.agent.head)
    state = take_rows(model.predictor.get_states(np.array([3])), 0)
    items = np.arange(1, 20)

    @eqx.filter_jit
    def compute_both(catalogue, state):
        def compute_next_value(item, reward):
            next_state = apply_feedback(catalogue, state, ItemResponse(item, reward, reward))
            weights = features._compute_event_weights(next_state, lag_offset=0)
            return lookahead.compute_value(features._sum_events(catalogue, next_state.items, weights))

        rewards = np.array([0, 1], np.float32)
        summary = features.summarise_earlier_events(catalogue, state)
        expected = jax.vmap(jax.vmap(compute_next_value, (None, 0)), (0, None))(items, rewards)
        return lookahead.compute_next_values(features, catalogue, summary, items, rewards), expected

    state.steps[-1] = -1  # the next state drops the oldest event
    actual, expected = compute_both(model.catalogue, state)
    assert np.ptp(expected) > 0.1
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_lists_are_explained_and_equal_the_myopic_ones_without_a_discount(model):
    users = model.users[:5]
    lists = model.recommend(users, explain=True)
    assert lists["now"].is_between(0, 1).all()
    assert lists["staying"].abs().max() > 0.01

    myopic_items = dataclasses.replace(model, agent=model.agent.build_myopic_agent()).recommend(users)["item"]
    assert not lists["item"].equals(myopic_items)
    agent = eqx.tree_at(lambda agent: agent.lookahead.discount, model.agent, replace_fn=jax.numpy.zeros_like)
    assert dataclasses.replace(model, agent=agent).recommend(users)["item"].equals(myopic_items)


def test_model_survives_saving_and_learns_new_items(model, feed, tmp_path):
    model.save(tmp_path / "model")
    loaded_model = longplay.load(tmp_path / "model")
    assert_frame_equal(loaded_model.recommend(model.users[:5]), model.recommend(model.users[:5]))

    new_events = feed[0][-50:].with_columns(pl.col("item_id") + 1000)
    new_items = new_events.select("item_id", tags=pl.lit("new tag")).unique()
    updated_model = longplay.train_from(loaded_model, new_events, items=new_items)
    features = updated_model.agent.lookahead.get_features(updated_model.agent.head)
    assert len(features.profiles.effects) == model.catalogue.n_items + len(new_items)
    assert updated_model.recommend(model.users[:5])["score"].is_finite().all()


def test_planner_for_visits_adds_the_lookahead_to_its_scores(trained):
    planner_model = trained("planner")
    log = planner_model.log
    lookahead_model = build_lookahead_model(log, np.random.default_rng(0))
    planner = dataclasses.replace(planner_model.agent, head=lookahead_model.agent.head)

    def recommend(lookahead):
        agent = dataclasses.replace(planner, lookahead=lookahead)
        return dataclasses.replace(lookahead_model, agent=agent).recommend(log.users.names[:5], k=1)["item"]

    assert not recommend(lookahead_model.agent.lookahead).equals(recommend(None))
