"""The stay and return heads, fitted together on simulated logs with known causes of leaving or returning."""

from functools import partial

import equinox as eqx
import jax
import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from tiny_logs import build_log_and_data
from user_simulator import DAY, UserSimulator

from longplay.logs.events.outcomes import compute_visit_outcomes
from longplay.logs.splits import assign_user_folds
from longplay.runtime.budget import TimeBudget
from longplay.state.replay import build_cached_states, take_rows
from longplay.state.transition import apply_feedback, apply_request
from longplay.state.types import ItemResponse, RequestTiming
from longplay.user_model.engagement import fit_engagement_model
from longplay.user_model.features import build_engagement_rows, compute_history_features

USER_COUNT = 400
IS_EVEN_USER = np.arange(USER_COUNT) % 2 == 0
VISIT_GAP_SECONDS = 1800


@eqx.filter_jit
def _predict_after_visit_prefix(model, catalogue, states, prefix_items, prefix_likes):
    def apply_prefix_event(state, event):
        item, liked = event
        state = apply_feedback(catalogue, state, ItemResponse(item, reward=liked, liked=liked))
        state = apply_request(state, RequestTiming(20.0, is_visit_start=np.False_, is_same_page=np.False_))
        return state, None

    def predict_for_user(state):
        state = apply_request(state, RequestTiming(86_400.0, is_visit_start=np.True_, is_same_page=np.False_))
        state, _ = jax.lax.scan(apply_prefix_event, state, (prefix_items, prefix_likes))
        context = np.zeros(0, int)
        history_features = compute_history_features(catalogue, state)
        items = np.arange(catalogue.n_items)
        return model.predict_engagement(catalogue, state, context, history_features, items, like_probability=0.5)

    return jax.vmap(predict_for_user)(states)


class FittedEngagement:
    """An engagement model that is fitted on the `events` of `simulator`."""

    def __init__(self, simulator, events):
        self.log, self.data = build_log_and_data(events, simulator.build_items_frame())
        rng = np.random.default_rng(0)
        outcomes = compute_visit_outcomes(self.data.events, end_time=self.log.end_time, gap_seconds=VISIT_GAP_SECONDS)
        folds = assign_user_folds(self.data.events, 8, 0)
        rows = build_engagement_rows(self.data, outcomes, folds, rng)
        self.model, self.metrics = fit_engagement_model(self.data, rows, rng, TimeBudget())
        self.item_indices = self.log.items.encode_exact(simulator.items)

    def predict_engagement(self, prefix_items=(0, 0, 0), prefix_likes=(1, 1, 1)):
        """Returns each user's forecast in a new visit that started with `prefix_items` and `prefix_likes`."""
        catalogue = self.data.catalogue
        user_indices = self.log.users.encode_exact(np.arange(USER_COUNT))
        states = take_rows(build_cached_states(catalogue, self.data.events), user_indices)
        prefix_indices = self.item_indices[list(prefix_items)]
        return _predict_after_visit_prefix(self.model, catalogue, states, prefix_indices, np.float32(prefix_likes))

    def predict_leave_probabilities(self, **visit_prefix):
        """Returns the ensemble's mean, of shape [users, items, 2]: after a skip and after a like."""
        leave_logits = self.predict_engagement(**visit_prefix).leave_logits
        leave_probabilities = np.asarray(jax.nn.sigmoid(leave_logits).mean(1))
        return leave_probabilities[:, self.item_indices]


@pytest.fixture
def simulator():
    return UserSimulator(USER_COUNT, items=300)


def test_stay_head_recovers_item_effects(simulator):
    is_bait = simulator.items % 5 == 0
    events = simulator.generate_log(lambda request: -2.8 + 2.5 * is_bait[request.item])
    fitted = FittedEngagement(simulator, events)

    leave_probabilities = fitted.predict_leave_probabilities().mean((0, 2))
    assert leave_probabilities[is_bait].mean() == pytest.approx(expit(-0.3), abs=0.05)
    assert leave_probabilities[~is_bait].mean() == pytest.approx(expit(-2.8), abs=0.05)
    stay_metrics = fitted.metrics["stay"]
    assert stay_metrics["log_loss"] < 0.9 * stay_metrics["constant_log_loss"]
    assert stay_metrics["calibration_error"] < 0.02
    assert stay_metrics["permutation"]["item_gain_nats"]["high"] < 0
    assert not fitted.metrics["return"]["items_matter"]


@pytest.mark.parametrize(("feature_name", "effect"), [("tag", 2), ("tag", -1.5), ("author", 2)])
def test_stay_head_recovers_effect_of_repeated_feature(simulator, feature_name, effect):
    feature_values = getattr(simulator, feature_name)

    def compute_leave_logits(request):
        has_same_value = (feature_values[request.last_items] == feature_values[request.item, None]) & (
            request.last_items >= 0
        )
        is_repeat = has_same_value[:, :3].any(1)
        return -2 + effect * is_repeat

    fitted = FittedEngagement(simulator, simulator.generate_log(compute_leave_logits))

    leave_probabilities = fitted.predict_leave_probabilities(prefix_items=(0, 1, 2)).mean((0, 2))
    is_repeat = np.isin(feature_values, feature_values[:3])
    assert leave_probabilities[is_repeat].mean() == pytest.approx(expit(effect - 2), abs=0.05)
    assert leave_probabilities[~is_repeat].mean() == pytest.approx(expit(-2), abs=0.05)


def test_100_events_identify_sign_of_user_repeat_sensitivity(simulator):
    """Even users leave after a repeated tag, and odd users after a new tag."""

    def compute_leave_logits(request):
        is_repeat = request.same_tag[:, :3].any(1)
        is_disliked = (is_repeat == IS_EVEN_USER[request.user]) & (request.step > 0)
        return -3.5 + 3 * is_disliked

    events = simulator.generate_log(compute_leave_logits, visit_count=24)
    assert 80 < len(events) / USER_COUNT < 120

    leave_probabilities = FittedEngagement(simulator, events).predict_leave_probabilities().mean(2)
    is_repeat = simulator.tag == simulator.tag[0]
    leaves_after_repeats = leave_probabilities[:, is_repeat].mean(1) > leave_probabilities[:, ~is_repeat].mean(1)
    assert np.mean(leaves_after_repeats == IS_EVEN_USER) > 0.97


def test_stay_head_learns_response_and_user_effects_without_item_effects(simulator):
    def compute_leave_logits(request):
        follows_skip = ~request.last_liked[:, 0] & (request.step > 0)
        return -3.2 + IS_EVEN_USER[request.user] + 1.0 * ~request.liked + 0.8 * follows_skip

    fitted = FittedEngagement(simulator, simulator.generate_log(compute_leave_logits))

    after_like = fitted.predict_leave_probabilities()
    after_skip = fitted.predict_leave_probabilities(prefix_likes=(1, 1, 0))
    assert after_like[..., 0].mean() > 1.8 * after_like[..., 1].mean()
    assert after_skip.mean() > 1.5 * after_like.mean()
    assert after_like[IS_EVEN_USER].mean() > 1.3 * after_like[~IS_EVEN_USER].mean()
    assert not fitted.model.has_item_effects
    assert np.ptp(after_like, axis=1).max() < 1e-6


def test_step_effect_is_not_attributed_to_items_shown_late(simulator):
    is_late_item = simulator.tag < 3

    def select_items(request):
        is_late_step = request.step > 4
        return simulator.sample_items(request, np.where(is_late_item == is_late_step, 20, 1))

    events = simulator.generate_log(lambda request: -3.5 + 0.3 * request.step, select_items)
    fitted = FittedEngagement(simulator, events)

    assert not fitted.model.has_item_effects
    leave_probabilities = fitted.predict_leave_probabilities(prefix_items=[0] * 8, prefix_likes=[1] * 8)
    assert leave_probabilities.mean() == pytest.approx(expit(-1.1), abs=0.06)


def test_hour_effect_is_not_attributed_to_items_shown_at_night(simulator):
    is_night_item = simulator.tag < 3

    def is_night(request):
        return request.time % DAY < DAY // 2

    def select_items(request):
        return simulator.sample_items(request, np.where(is_night_item == is_night(request)[:, None], 10, 1))

    events = simulator.generate_log(lambda request: -2.5 + 1.5 * is_night(request), select_items)
    fitted = FittedEngagement(simulator, events)

    assert fitted.metrics["stay"]["item_gain_nats"]["low"] <= 0


def test_user_effect_is_not_attributed_to_items_when_other_items_have_effects(simulator):
    is_confounded_item = simulator.tag < 3  # shown mostly to even users, who leave more often
    is_bait = simulator.items % 5 == 0

    def compute_leave_logits(request):
        return -3.2 + 1.8 * IS_EVEN_USER[request.user] + 2 * is_bait[request.item]

    def select_items(request):
        return simulator.sample_items(request, np.where(is_confounded_item == IS_EVEN_USER[request.user, None], 10, 1))

    events = simulator.generate_log(compute_leave_logits, select_items)

    # The raw leave rates are confounded.
    sorted_events = events.sort("user_id", "timestamp")
    seconds_to_next_event = sorted_events["timestamp"].diff(-1).abs()
    has_left = (seconds_to_next_event > VISIT_GAP_SECONDS).fill_null(True).to_numpy()
    is_confounded_row = is_confounded_item[sorted_events["item_id"]]
    assert has_left[is_confounded_row].mean() > 1.7 * has_left[~is_confounded_row].mean()

    leave_probabilities = FittedEngagement(simulator, events).predict_leave_probabilities().mean((0, 2))
    assert leave_probabilities[is_bait].mean() > 2 * leave_probabilities[~is_bait].mean()
    confounded_mean = leave_probabilities[is_confounded_item & ~is_bait].mean()
    unconfounded_mean = leave_probabilities[~is_confounded_item & ~is_bait].mean()
    assert confounded_mean == pytest.approx(unconfounded_mean, rel=0.15)


def test_return_head_finds_an_effect_that_only_a_liked_item_has(simulator):
    has_effect = simulator.tag < 2

    def compute_log_return_rates(visit_events):
        visit_events = visit_events.with_columns(has_effect=has_effect[visit_events["item_id"]])
        counts = visit_events.group_by("user_id").agg((pl.col("has_effect") * pl.col("reward")).sum()).sort("user_id")
        return 0.5 * counts["has_effect"].to_numpy()

    events = simulator.generate_log(
        lambda request: -1.5, visit_count=16, compute_log_return_rates=compute_log_return_rates
    )
    fitted = FittedEngagement(simulator, events)
    assert fitted.metrics["return"]["pooling"] == "likes"

    items = fitted.item_indices
    pair_features = np.zeros((len(items), 8))
    compute_effects = partial(fitted.model.return_head.compute_return_effects, items, pair_features)
    like_effects = np.mean(compute_effects(1.0), 0)
    assert like_effects[has_effect].mean() == pytest.approx(0.5, rel=0.25)
    assert like_effects[~has_effect].mean() == pytest.approx(0, abs=0.1)
    assert not np.any(compute_effects(0.0))


@pytest.mark.parametrize(("pooling", "effect"), [("mean", 2.0), ("last", 1.0)])
def test_return_head_recovers_item_effects_and_pooling(simulator, pooling, effect):
    has_effect = simulator.tag < 2

    def compute_log_return_rates(visit_events):
        visit_events = visit_events.with_columns(has_effect=has_effect[visit_events["item_id"]])
        pooling_expression = getattr(pl.col("has_effect"), pooling)()
        pooled = visit_events.group_by("user_id").agg(pooling_expression).sort("user_id")
        return effect * pooled["has_effect"].to_numpy()

    events = simulator.generate_log(
        lambda request: -1.5, visit_count=16, compute_log_return_rates=compute_log_return_rates
    )
    fitted = FittedEngagement(simulator, events)

    return_effects = np.asarray(fitted.predict_engagement().return_effects).mean((0, 1))[fitted.item_indices]
    estimated_effect = return_effects[has_effect].mean() - return_effects[~has_effect].mean()
    assert fitted.metrics["return"]["pooling"] == pooling
    assert estimated_effect == pytest.approx(effect, rel=0.25)
    assert not fitted.metrics["stay"]["items_matter"]
