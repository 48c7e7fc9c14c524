"""The tag and distance rules, compared at each step of a Gymnasium environment with a pure Python reference."""

import dataclasses

import gymnasium
import numpy as np
import pytest
from worlds.sample_worlds import REWARDS, TAGS

import longplay.gym  # noqa: F401
from longplay.worlds.leave_rules import DistanceRule, TagRule
from longplay.worlds.world import World

MAX_STEPS = 8


def select_window_items(visit_items, window, published):
    """Returns the latest of `visit_items`, which are in chronological order, that a rule reads."""
    step = len(visit_items)
    item_count = min(step, window)
    if published and step < window:
        item_count = min(step, window - step)
    return visit_items[step - item_count :]


def build_tag_case(window, limit, published):
    """Returns a `TagRule` and its reference implementation."""

    def should_leave(visit_items, item):
        window_items = select_window_items(visit_items, window, published)
        for tag in np.flatnonzero(TAGS[item]):
            tag_count = sum(TAGS[window_item, tag] for window_item in window_items)
            if tag_count > limit:
                return True
        return False

    return TagRule(TAGS, window, limit, published), should_leave


def build_distance_case(window, distance, published):
    """Returns a `DistanceRule` and its reference implementation."""

    def should_leave(visit_items, item):
        window_items = select_window_items(visit_items, window, published)
        distances = [np.linalg.norm(REWARDS[:, item] - REWARDS[:, window_item]) for window_item in window_items]
        return min(distances, default=np.inf) < distance

    return DistanceRule.of(REWARDS, distance, window, published), should_leave


@pytest.mark.parametrize("allows_repeats", [False, True])
@pytest.mark.parametrize(
    ("rule", "should_leave"),
    [
        build_tag_case(window=4, limit=0, published=False),
        build_tag_case(window=4, limit=0, published=True),
        build_tag_case(window=5, limit=1, published=False),
        build_distance_case(window=7, distance=2.5, published=False),
        build_distance_case(window=7, distance=2.5, published=True),
    ],
)
def test_rule_matches_reference_implementation(rule, should_leave, allows_repeats):
    world = dataclasses.replace(World.of(REWARDS, TAGS, rule), max_steps=MAX_STEPS, allows_repeats=allows_repeats)
    environment = gymnasium.make("longplay/world-v0", world=world)
    rng = np.random.default_rng(0)
    final_flags = set()
    for episode in range(100):
        _, info = environment.reset(seed=episode)
        user = info["user"]
        visit_items = []
        terminated = False
        truncated = False
        while not (terminated or truncated):
            item = int(rng.integers(40))
            is_allowed = allows_repeats or item not in visit_items
            assert environment.unwrapped.action_masks()[item] == is_allowed

            observation, reward, terminated, truncated, _ = environment.step(item)
            expected_reward = REWARDS[user, item] if is_allowed else 0
            assert reward == expected_reward
            assert terminated == should_leave(visit_items, item)
            visit_items.append(item)
            assert truncated == (not terminated and len(visit_items) == MAX_STEPS)
            assert observation[:12].tolist() == TAGS[item].tolist()
            assert observation[12] == REWARDS[user, item]
            assert observation[-1] == len(visit_items) / MAX_STEPS
        final_flags.add((terminated, truncated))
    assert final_flags == {(True, False), (False, True)}


def test_unknown_item_occupies_window_position_and_matches_no_tag():
    rule = TagRule(np.eye(4, dtype=bool), window=2)
    visit_history = np.int32([-1, 0, 1] + [-1] * 27)
    assert rule.chance(0, visit_history, np.arange(4), 0).tolist() == [1, 0, 0, 0]
