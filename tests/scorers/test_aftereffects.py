"""The additive response model: its equations against dense algebra, and what it learns from a known world."""

import jax
import numpy as np
import pytest
import scipy
from tiny_logs import build_events_frame, build_log_and_data

import longplay
from longplay.experiments.environment_run import generate_environment_log
from longplay.runtime.budget import TimeBudget
from longplay.scorers.aftereffects import AftereffectParameters, EventWindow
from longplay.scorers.aftereffects_fit import build_windows, fit_aftereffects
from longplay.scorers.base import FitContext
from longplay.scorers.item_appeal import add_item_appeals
from longplay.training.data import prepare_training_data
from longplay.user_model.response_effects import build_order_check, measure_window_gain
from longplay.worlds.response_worlds import ResponseEnvironment, build_response_world

TASTE_VARIANCES = np.array([0.3, 0.5, 0.2])
WINDOW = EventWindow(
    items=np.array([1, 2, 1, 3, 4, 0]),
    groups=np.array([1, 1, 1, 2, 2, 0]),
    rewards=np.array([1.0, 0, 1, 0, 1, 0]),
    is_event=np.array([True] * 5 + [False]),
)
# Every kernel is the one that halves with each lag, which starts at sqrt(0.75).
PARAMETERS = AftereffectParameters(np.tile(np.eye(6)[1], (3, 2, 1)), np.log(TASTE_VARIANCES), np.log(np.array(2.0)))


def build_taste_covariance():
    matches = [np.equal.outer(codes[:5], codes[:5]) for codes in (WINDOW.is_event, WINDOW.groups, WINDOW.items)]
    return np.tensordot(TASTE_VARIANCES, matches, 1)


def infer_loss(family):
    return jax.jit(lambda window: PARAMETERS.infer_tastes(family, window, np.zeros((6, 7)))[1])(WINDOW)


def test_likelihood_of_real_rewards_is_that_of_the_joint_gaussian():
    density = scipy.stats.multivariate_normal(cov=build_taste_covariance() + np.eye(5) / 2)
    assert infer_loss("real") == pytest.approx(-density.logpdf(WINDOW.rewards[:5]) - 2.5 * np.log(2 * np.pi), abs=1e-4)


def test_likelihood_of_likes_is_close_to_the_integral_over_tastes():
    tastes = np.random.default_rng(0).multivariate_normal(np.zeros(5), build_taste_covariance(), 100_000)
    likelihood = scipy.special.expit(tastes * (2 * WINDOW.rewards[:5] - 1)).prod(1).mean()
    assert infer_loss("binary") == pytest.approx(-np.log(likelihood), abs=0.05)


def test_aftereffects_match_worked_example():
    """Items 1 and 3 follow the window. Any like costs 1, an event of the group costs 2, and one of the item adds 4."""
    terms = np.tile([9.0, 0, -1, -2, 0, 4, 0], (6, 1))
    matches = WINDOW.match_scopes(np.array([1, 3]), np.array([1, 2]))
    effects = PARAMETERS.sum_aftereffects(WINDOW, terms, matches, np.arange(1, 7)[:, None])
    like_cost = 1 + 1 / 4 + 1 / 16
    expected = [-like_cost - 2 * (1 + 1 / 2 + 1 / 4) + 4 * (1 + 1 / 4), -like_cost - 2 * (1 / 8 + 1 / 16) + 4 / 8]
    np.testing.assert_allclose(effects, np.sqrt(0.75) * np.array(expected), rtol=1e-5)


def test_windows_hold_each_event_once_and_latest_first():
    rows = [("a", item, 60 * item, 1) for item in range(3)] + [("b", 3, 0, 1), ("b", 4, 60, 0)]
    _, data = build_log_and_data(build_events_frame(rows))
    windows, users = build_windows(data.events, np.arange(1.0, 6), np.zeros(6, int), 2)
    assert windows.rewards.tolist() == [[2, 1], [3, 0], [5, 4]]
    assert windows.is_event.sum(1).tolist() == [2, 1, 2]
    assert users.tolist() == [1, 1, 2]


def fit_world(world_name):
    rng = np.random.default_rng(0)
    events, items = generate_environment_log(build_response_world(world_name, 0), 60_000, rng)
    log = longplay.read_log(events, items=items)
    data = add_item_appeals(prepare_training_data(log), np.ones(len(events), bool))
    scorer = fit_aftereffects(data, FitContext(None, rng, TimeBudget()), None).scorer
    item_terms = np.array(scorer.item_terms[-1])[log.items.encode_exact(np.arange(len(items)))]
    return item_terms, build_order_check(measure_window_gain(data, scorer, rng))["items_matter"]


def test_finds_the_delayed_cost_of_bait():
    """A like of bait lowers later logits by 0.4 x 0.93^k, whose norm is 1.09."""
    item_terms, items_matter = fit_world("trust")
    is_bait = ResponseEnvironment("trust", 0).is_bait
    assert item_terms[is_bait, 2].mean() == pytest.approx(-1.09, abs=0.3)
    assert item_terms[~is_bait, 2].mean() == pytest.approx(0, abs=0.15)
    assert items_matter


def test_fixed_tastes_leave_no_item_with_aftereffects_of_its_own():
    item_terms, items_matter = fit_world("steady")
    assert item_terms[:, 1:].std(0).max() < 0.02
    assert not items_matter
