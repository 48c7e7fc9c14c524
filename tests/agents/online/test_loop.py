"""The online loop, on a log whose click rates are known."""

import numpy as np
import pytest
from ranker_logs import CLICK_RATES, HOUR, create_clickbait_trainer

from longplay.agents.online.loop import OnlineLearningLoop
from longplay.arrays import Events
from longplay.inference.slates import build_request_timing
from longplay.state.replay import take_rows

SERVED_USER_COUNT = 64
ITEM_ROW_COUNT = 4  # item 0 and the three items of the log


@pytest.fixture(scope="module")
def trainer():
    return create_clickbait_trainer()


def create_loop(trainer, model, agent_name):
    data = trainer.data._replace(settings=model.log.settings)
    return OnlineLearningLoop(model.agent, agent_name, data, np.random.default_rng(0))


def simulate_serving(loop, model, click_rates, hour_count):
    """Serves one item to each user every hour, and returns each item's fraction of the last hour's recommendations."""
    rng = np.random.default_rng(0)
    users = np.arange(1, SERVED_USER_COUNT + 1)
    item_ids = model.log.items.decode(np.arange(ITEM_ROW_COUNT)).to_list()
    states = take_rows(model.states, users)
    last_event_times = model.predictor.last_event_times[users]
    contexts = np.zeros((SERVED_USER_COUNT, 0), np.int32)
    allowed = np.tile(np.arange(ITEM_ROW_COUNT) > 0, (SERVED_USER_COUNT, 1))
    all_false = np.zeros(SERVED_USER_COUNT, bool)

    for now in model.log.end_time + HOUR * np.arange(1, hour_count + 1):
        loop.run_due_updates(now)
        times = np.full(SERVED_USER_COUNT, now)
        timings = build_request_timing(model.log, times, last_event_times, all_false)
        item_states = loop.item_timeline.compute_catalogue_states(ITEM_ROW_COUNT, now)
        slates = loop.push_slates(
            model.catalogue.replace_item_states(item_states), states, timings, contexts, allowed, 1
        )
        items = slates.items[:, 0]
        click_probabilities = [click_rates[item_ids[item]] for item in items]
        is_clicked = rng.random(SERVED_USER_COUNT) < click_probabilities
        events = Events(
            user=np.arange(SERVED_USER_COUNT, dtype=np.int32),
            item=items,
            reward=is_clicked.astype(np.float32),
            time=times,
            is_visit_start=np.ones(SERVED_USER_COUNT, bool),
            is_same_page=all_false,
            context=contexts,
        )
        states = loop.record_feedback(users, states, last_event_times, events, slates.explorer_credit[:, 0])
        last_event_times = times
    item_fractions = np.bincount(items, minlength=ITEM_ROW_COUNT) / SERVED_USER_COUNT
    return dict(zip(item_ids, item_fractions, strict=True))


@pytest.mark.parametrize(
    ("agent_name", "settings", "preferred_item"),
    [("drn", {"activeness_weight": 0}, "low_rate"), ("linucb", {}, "medium_rate")],
)
def test_loop_adapts_to_preference_drift(trainer, agent_name, settings, preferred_item):
    """LinUCB never discounts old examples, so it is tested with the smaller drift."""
    click_rates = dict.fromkeys(CLICK_RATES, 0.0) | {preferred_item: 1.0}
    model = trainer.train(agent_name, **settings)

    initial_fractions = simulate_serving(create_loop(trainer, model, agent_name), model, click_rates, hour_count=1)
    assert initial_fractions[preferred_item] < 0.3
    final_fractions = simulate_serving(create_loop(trainer, model, agent_name), model, click_rates, hour_count=100)
    assert final_fractions[preferred_item] > 0.7


@pytest.mark.parametrize(("reward_margin", "expected_step_size"), [(1.0, 0.05), (0.0, 0.0)])
def test_minor_update_steps_towards_explorer_with_higher_reward(trainer, reward_margin, expected_step_size):
    model = trainer.train("linucb", exploration="dbgd", major_minutes=0)
    loop = create_loop(trainer, model, "linucb")
    initial_embeddings = np.asarray(loop.agent.weights[0].embeddings)
    explorer_embeddings = np.asarray(loop.explorer_weights[0].embeddings)
    loop.explorer_reward_margin = reward_margin
    loop.has_explorer_feedback = True

    loop.run_due_updates(model.log.end_time + 29 * 60)
    np.testing.assert_array_equal(loop.agent.weights[0].embeddings, initial_embeddings)

    loop.run_due_updates(model.log.end_time + 30 * 60)
    expected_embeddings = initial_embeddings + expected_step_size * (explorer_embeddings - initial_embeddings)
    np.testing.assert_allclose(loop.agent.weights[0].embeddings, expected_embeddings, rtol=1e-5)
    assert (loop.explorer_weights[0].embeddings != explorer_embeddings).all()
