"""The stratified permutation test of item effects."""

import numpy as np
from user_model.confounded_logs import build_data_and_rows, generate_confounded_log, get_device, is_night

from longplay.evaluation.long_term.verdict import build_no_effect_verdict
from longplay.report.page import Report
from longplay.report.text import describe_permutation_check
from longplay.user_model.confounders import Confounders
from longplay.user_model.permutation import build_strata
from longplay.user_model.return_time import fit_return_head


def test_permutation_rejects_interaction_that_additive_controls_miss():
    """One device's users return sooner at night and the other's by day, so hour and device have no main effects."""
    log = generate_confounded_log(lambda users, times: is_night(times) == get_device(users))
    data, rows = build_data_and_rows(log)
    evidence = fit_return_head(data, rows, np.random.default_rng(0)).evidence
    assert evidence.gain.low > 0
    assert not evidence.has_item_effects

    metrics_by_head = {"return": evidence.as_dict() | {"log_loss": 0.5, "constant_log_loss": 0.5, "auc": 0.5}}
    verdict = build_no_effect_verdict(metrics_by_head)
    assert "not clearly more than items permuted" in verdict.reason
    assert "so no effect counts" in next(describe_permutation_check(metrics_by_head))
    html = Report(verdict=verdict._asdict(), user_model=metrics_by_head).render_html()
    _, _, permutation_section = html.partition("The permutation check")
    assert f"{1000 * evidence.permuted_gain.mean:+.2f}" in permutation_section


def test_stratum_is_split_only_into_substrata_with_enough_visits():
    """In period 0, devices 1 and 2 have four visits each, and devices 3 and 4 one each. Period 1 has one visit."""
    devices = np.array([1, 1, 1, 1, 2, 2, 2, 2, 3, 4, 1])
    visit_indices = np.arange(11)
    ones = np.ones(11, int)
    confounders = Confounders(
        hour=ones, weekday=ones, trend=ones, page_length=ones, period=visit_indices // 10, context=devices[:, None]
    )
    assert build_strata(confounders, visit_indices).tolist() == [1, 1, 1, 1, 2, 2, 2, 2, 0, 0, 3]
