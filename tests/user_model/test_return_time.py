"""The return head, on censored and confounded data."""

import numpy as np
import pytest
from user_model.confounded_logs import VISIT_GAP_SECONDS, build_data_and_rows, generate_night_log
from user_simulator import UserSimulator

import longplay
from longplay.logs.events.outcomes import compute_visit_outcomes
from longplay.user_model.confounders import Confounders, encode_confounders
from longplay.user_model.return_time import fit_return_head, fit_weibull_shape


def test_weibull_shape_is_recovered_from_censored_absences():
    absence_days = np.random.default_rng(0).weibull(0.7, 5000)
    shape = fit_weibull_shape(np.minimum(absence_days, 1), has_returned=absence_days < 1)
    assert shape == pytest.approx(0.7, abs=0.03)


def test_hour_effect_is_not_attributed_to_items_shown_at_night():
    data, rows = build_data_and_rows(generate_night_log())
    constant_confounders = Confounders(*(np.ones_like(codes) for codes in rows.confounders))
    uncontrolled_rows = rows._replace(confounders=constant_confounders)

    uncontrolled_fit = fit_return_head(data, uncontrolled_rows, np.random.default_rng(0), run_permutation_test=False)
    controlled_fit = fit_return_head(data, rows, np.random.default_rng(0), run_permutation_test=False)

    assert uncontrolled_fit.evidence.has_item_effects
    assert not controlled_fit.evidence.has_item_effects


def test_true_effect_is_detected_despite_controls_permutation_and_outlying_timestamp():
    data, rows = build_data_and_rows(generate_night_log(tag_effect=2.0))
    fit = fit_return_head(data, rows, np.random.default_rng(0))
    assert fit.evidence.has_item_effects
    assert fit.evidence.permuted_gain.high < 0

    is_first_visit = np.cumsum(rows.is_visit_start) == 1
    events = data.events._replace(time=np.where(is_first_visit, 0, rows.time))
    outlier_rows = rows._replace(
        time=events.time,
        confounders=encode_confounders(events),
        outcomes=compute_visit_outcomes(events, end_time=events.time.max(), gap_seconds=VISIT_GAP_SECONDS),
    )
    outlier_fit = fit_return_head(data, outlier_rows, np.random.default_rng(0))
    assert float(outlier_fit.head.weibull_shape) == pytest.approx(float(fit.head.weibull_shape), rel=0.01)
    assert outlier_fit.evidence.gain.mean == pytest.approx(fit.evidence.gain.mean, rel=0.1)


def estimate_tag_effect(carry_over):
    """Each item of tag 0 raises the log rate of returning by 0.3, and that of the next return by a share of it."""
    simulator = UserSimulator(users=1000)
    visit_effects = [0]

    def compute_log_return_rates(visit):
        visit_effects.append(0.3 * np.bincount(visit["user_id"], simulator.tag[visit["item_id"]] == 0))
        return visit_effects[-1] + carry_over * visit_effects[-2]

    events = simulator.generate_log(
        lambda request: np.full(len(request.user), 99 * (request.step - 3.5)),
        visit_count=16,
        compute_log_return_rates=compute_log_return_rates,
    )
    log = longplay.read_log(events, items=simulator.build_items_frame().select("item_id", "tags"))
    fit = fit_return_head(*build_data_and_rows(log), np.random.default_rng(0), run_permutation_test=False)
    effects = np.mean(fit.head.item_return_effects, 0)[log.items.encode_exact(simulator.items)]
    tag_effect = effects[simulator.tag == 0].mean() - effects[simulator.tag > 0].mean()
    return tag_effect * fit.head.compute_pooling_weight(5, 0.2)


def test_effect_includes_what_carries_over_to_the_next_absence():
    assert estimate_tag_effect(0.6) / estimate_tag_effect(0) == pytest.approx(1.6, abs=0.2)
