"""DORL's equations against values computed by hand."""

import numpy as np
import polars as pl
import pytest
from tiny_logs import TAGGED_ITEMS, build_log_and_data

from longplay.agents.policy.dorl import EntropyBonus, compute_penalised_reward

THREE_TO_ONE_ENTROPY = 0.8113  # of the probabilities (3/4, 1/4), in bits


def build_entropy_function(histories, over_tags=False):
    """Returns H_1 + H_2 as a function of item ids. `histories` has a string of one-letter item ids for each user."""
    rows = [(user, item) for user, history in enumerate(histories) for item in history]
    log, data = build_log_and_data(pl.DataFrame(rows, ["user_id", "item_id"], orient="row"), TAGGED_ITEMS)
    item_labels = log.item_tags if over_tags else np.arange(log.items.size)[:, None]
    entropy_bonus = EntropyBonus.from_events(data.events, item_labels)

    def compute_entropy(item_id, previous_item_id="none"):
        item, previous_item = log.items.encode_exact([item_id, previous_item_id])
        return float(entropy_bonus(item, previous_item))

    return compute_entropy


def test_penalised_reward_matches_worked_example():
    reward = compute_penalised_reward(
        reward=0.15, uncertainty=0.0001, entropy=0.7872 + 0.4471, uncertainty_weight=0.01, entropy_weight=0.05
    )
    assert reward == pytest.approx(0.21171, abs=1e-5)


def test_entropy_over_items():
    compute_entropy = build_entropy_function(["abc", "bac", "abc", "abd"])
    # The successors of a are b, c, b, b.
    assert compute_entropy("a") == pytest.approx(THREE_TO_ONE_ENTROPY, abs=1e-3)
    # The successors of b are c, a, c, d, and those of {a, b} are c, c, c, d.
    entropy_after_b = -(0.5 * np.log(0.5) + 0.5 * np.log(0.25)) / np.log(3)
    assert compute_entropy("b", "a") == pytest.approx(entropy_after_b + THREE_TO_ONE_ENTROPY, abs=1e-3)
    assert compute_entropy("a", "b") == pytest.approx(2 * THREE_TO_ONE_ENTROPY, abs=1e-3)
    # Neither c nor {c, d} has a successor.
    assert compute_entropy("c", "d") == 2


def test_entropy_over_tags_is_averaged_over_an_items_tags():
    # The successors of tag x are z, z, z, y.
    compute_entropy = build_entropy_function(["ad", "ae", "fd", "ac"], over_tags=True)
    assert compute_entropy("f") == pytest.approx(THREE_TO_ONE_ENTROPY, abs=1e-3)
    assert compute_entropy("b") == pytest.approx((THREE_TO_ONE_ENTROPY + 1) / 2, abs=1e-3)
