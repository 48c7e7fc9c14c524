"""The logs that the logging policy generates in each behaviour world."""

import jax
import numpy as np
import pytest
from scipy.special import expit
from worlds.sample_worlds import PREFERENCES

from longplay.arrays import SECONDS_PER_DAY
from longplay.experiments.datasets.reward_matrices import load_kuairec_preferences
from longplay.worlds.behaviours import BEHAVIOUR_NAMES, build_behaviour_world
from longplay.worlds.leave_rules import MAX_VISIT_STEPS
from longplay.worlds.logging_policy import generate_world_log
from longplay.worlds.world import MIN_ABSENCE_SECONDS, SIMULATION_DAYS, WORLD_STEP_SECONDS


def compute_reference_leave_probability(world, user, earlier_items, item):
    """A pure Python implementation of `LogisticLeaveRule`. `earlier_items` are the visit's, in chronological order."""
    rule = world.rule
    is_repeat = any((world.tags[item] & world.tags[earlier_item]).any() for earlier_item in earlier_items[-3:])
    repeat_effect = rule.repeat_effects[user]
    logit = rule.user_leave_logits[user] + rule.item_leave_effects[item]
    if repeat_effect > 0 and is_repeat:
        logit += repeat_effect
    if repeat_effect < 0 and earlier_items and not is_repeat:
        logit -= repeat_effect
    if not world.rewards[user, item]:
        logit += rule.skip_effect
    return expit(logit)


@pytest.mark.parametrize("behaviour", BEHAVIOUR_NAMES)
def test_log_matches_reference_implementation(behaviour):
    world = jax.device_get(build_behaviour_world(behaviour, PREFERENCES))
    users, events = generate_world_log(world, seed=0)
    assert (events.reward == world.rewards[users, events.item]).all()
    distinct_pairs = set(zip(users, events.item, strict=True))
    assert len(distinct_pairs) == len(users)
    assert events.step.max() < MAX_VISIT_STEPS
    assert events.time.max() < SIMULATION_DAYS * SECONDS_PER_DAY

    leave_probabilities = []
    has_left = []
    normalised_absences = []  # multiplied by their rates, so that their expectation is 1
    has_next_event = users[:-1] == users[1:]
    for row in np.flatnonzero(has_next_event):
        user = users[row]
        item = events.item[row]
        step = events.step[row]
        earlier_items = events.item[row - step : row].tolist()
        gap_seconds = events.time[row + 1] - events.time[row]
        is_visit_end = events.step[row + 1] == 0
        if is_visit_end:
            assert gap_seconds >= MIN_ABSENCE_SECONDS - 1
        else:
            assert abs(gap_seconds - WORLD_STEP_SECONDS) < 1
        if step < MAX_VISIT_STEPS - 1:
            leave_probabilities.append(compute_reference_leave_probability(world, user, earlier_items, item))
            has_left.append(is_visit_end)
        # The end of the log rarely censors an absence that starts in the first week.
        if is_visit_end and events.time[row] < 7 * SECONDS_PER_DAY:
            mean_return_effect = world.item_return_effects[[*earlier_items, item]].mean()
            visits_per_day = world.visit_rates[user] * np.exp(mean_return_effect)
            absence_days = (gap_seconds - MIN_ABSENCE_SECONDS) / SECONDS_PER_DAY
            normalised_absences.append(absence_days * visits_per_day)

    for quartile_indices in np.array_split(np.argsort(leave_probabilities), 4):
        expected_count = np.take(leave_probabilities, quartile_indices).sum()
        observed_count = np.take(has_left, quartile_indices).sum()
        assert abs(observed_count - expected_count) < 4 * expected_count**0.5
    assert np.mean(normalised_absences) == pytest.approx(1, abs=0.12)


@pytest.mark.heavy
def test_kuairec_log_has_about_150_000_rows_and_mean_visit_length_of_6_to_12(shared_data):
    world = build_behaviour_world("mixed", load_kuairec_preferences(shared_data))
    users, events = generate_world_log(world, seed=0)
    row_count = len(users)
    visit_count = (events.step == 0).sum()
    assert 130_000 < row_count < 170_000
    assert 6 < row_count / visit_count < 12
