"""The corrections of a simulation, on a log whose items are uniformly random with known propensities."""

import numpy as np
import polars as pl
import pytest
from user_simulator import UserSimulator

import longplay
from longplay.agents.base import Myopic
from longplay.evaluation.long_term.corrections import ReweightedEvents, fit_reward_correction
from longplay.runtime.budget import TimeBudget
from longplay.scorers.fitters import build_scorer_fitters
from longplay.scorers.selection import select_model
from longplay.training.shared import SharedState
from longplay.user_model.engagement import EngagementForecast

ITEM_COUNT = 4
LIKE_PROBABILITIES = np.array([0.6, 0.3, 0.2, 0.1])
LEAVE_PROBABILITIES = np.array([0.4, 0.1, 0.1, 0.1])


class ConstantJudge:
    """Predicts that a fifth of the users leave after any item."""

    def predict_engagement(self, *_):
        return EngagementForecast(np.full((4, 1, 2), np.log(0.2 / 0.8)), None)


@pytest.fixture(scope="module")
def shared():
    simulator = UserSimulator(users=1000, items=ITEM_COUNT)
    simulator.like_probabilities[:] = LIKE_PROBABILITIES
    events = simulator.generate_log(
        lambda request: np.log(LEAVE_PROBABILITIES / (1 - LEAVE_PROBABILITIES))[request.item],
        lambda request: simulator.rng.integers(ITEM_COUNT, size=len(request.user)),
    )
    events = events.with_columns(propensity=pl.lit(1 / ITEM_COUNT))
    return SharedState(longplay.read_log(events, settings={"repeats": "allow", "rest_days": 0}), 0, None, 0.2)


@pytest.fixture(scope="module")
def selection(shared):
    fitters = build_scorer_fitters(["popularity"], shared.data.settings)
    return select_model(shared.data, shared.validation_mask, "popularity", 0, TimeBudget(), fitters)


def test_reward_correction_recovers_what_the_head_missed(shared, selection):
    constant_outputs = np.full_like(selection.validation_outputs, 0.5)
    correction = fit_reward_correction(selection._replace(validation_outputs=constant_outputs))
    items = shared.log.items.encode_exact(np.arange(ITEM_COUNT + 1))  # the last is unknown
    rewards = correction.correct_rewards(np.full(len(items), 0.5), items)
    assert rewards.mean(0) == pytest.approx([*LIKE_PROBABILITIES, 0], abs=0.04)


def test_residuals_are_the_errors_on_the_item_that_the_agent_chooses(shared, selection):
    correction = fit_reward_correction(selection)
    # The logit of item 0 rises by 1, from a probability of 0.6 to one of 0.8.
    correction = correction._replace(item_terms=correction.item_terms + 1)
    events = ReweightedEvents.from_selection(selection, shared.log.impressions, shared.outcomes)
    residuals = events.estimate_residuals(Myopic(selection.validation_head), None, ConstantJudge(), correction)
    assert residuals.reward_offsets.mean() == pytest.approx(-0.2, abs=0.03)
    assert residuals.leave_ratios.mean() == pytest.approx(0.4 / 0.2, abs=0.2)


def test_small_propensities_support_no_estimate(shared, selection):
    impressions = shared.log.impressions
    impressions = impressions._replace(propensity=impressions.propensity / 1000)
    assert ReweightedEvents.from_selection(selection, impressions, shared.outcomes) is None
