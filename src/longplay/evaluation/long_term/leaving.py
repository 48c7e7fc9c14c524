"""Model-free statistics of why users leave.

Effects are estimated within user, step, time, context and page length. So an item gets no effect from being shown
late in a visit, at night, or to users who leave often.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from longplay.arrays import EventOutcomes, Events, get_positions_in_group
from longplay.evaluation.intervals import serialize_interval
from longplay.evaluation.long_term.effects import MAX_REPORTED_EFFECTS, MIN_GROUP_ROWS, NameDecoder, estimate_effect
from longplay.evaluation.pair_keys import pack_pairs, unpack_pairs
from longplay.learning.confidence_intervals import compute_t_interval, compute_wilson_interval
from longplay.learning.random_effects import subtract_group_means
from longplay.report.types import GroupEffect, Interval, LeaveRate, LeavingReport
from longplay.state.replay import take_rows
from longplay.user_model.confounders import encode_confounders

REPORTED_STEP_COUNT = 20
MAX_CONTROLLED_STEP = 63  # later steps share one fixed effect
TAG_REPEAT_LOOKBACK = 3  # the number of previous items in which a repeated tag is sought


class _GroupContrasts(NamedTuple):
    """For each group, the mean of its rows minus the mean of all other rows."""

    row_counts: Int[np.ndarray, " groups"]
    differences: Float[np.ndarray, " groups"]
    standard_errors: Float[np.ndarray, " groups"]

    def get_interval(self, group: int) -> Interval:
        interval = compute_t_interval(self.differences[group], self.standard_errors[group], self.row_counts[group] - 1)
        return serialize_interval(interval.clip(-1, 1))


def count_tag_repeats(events: Events, tags: Int[np.ndarray, "items tags"]) -> Int[np.ndarray, " n"]:
    """Returns how many of the previous `TAG_REPEAT_LOOKBACK` items of its visit share `tags` with each of `events`."""
    event_tags = tags[events.item]
    positions = get_positions_in_group(events.is_visit_start)
    repeat_counts = np.zeros(events.row_count, int)
    for lag in range(1, TAG_REPEAT_LOOKBACK + 1):
        previous_tags = np.roll(event_tags, lag, axis=0)
        shares_tag = np.zeros(events.row_count, bool)
        for tag_column in event_tags.T:
            shares_tag |= ((tag_column[:, None] == previous_tags) & (previous_tags > 0)).any(axis=1)
        repeat_counts += shares_tag & (positions >= lag)
    return repeat_counts


def _compute_leave_rates(has_left: np.ndarray, users: np.ndarray, masks: Mapping[Any, np.ndarray]) -> list[LeaveRate]:
    """Returns the rate of `has_left` within each of `masks` that has enough rows."""
    rates: list[LeaveRate] = []
    for condition, mask in masks.items():
        if mask.sum() >= MIN_GROUP_ROWS:
            interval = compute_wilson_interval(has_left[mask], users[mask])
            rates.append({"when": condition, "chance": serialize_interval(interval)})
    return rates


def _compute_group_contrasts(
    residuals: Float[np.ndarray, " n"], users: Int[np.ndarray, " n"], group_codes: Int[np.ndarray, "n codes"]
) -> _GroupContrasts:
    """A row belongs to the group of each of its non-zero `group_codes`. `residuals` have a mean of zero."""
    rows, columns = np.nonzero(group_codes)
    groups = group_codes[rows, columns]
    row_counts = np.bincount(groups, minlength=1)
    outside_fractions = 1 - row_counts / len(residuals)
    sums = np.bincount(groups, residuals[rows], minlength=1)
    contrast_weights = 1 / (row_counts * outside_fractions).clip(1e-9)

    cluster_keys, clusters = np.unique(pack_pairs(groups, users[rows]), return_inverse=True)
    cluster_groups, _ = unpack_pairs(cluster_keys)
    group_means = sums / row_counts.clip(1)
    cluster_sums = np.bincount(clusters, residuals[rows] - group_means[groups])
    clustered_variances = np.bincount(cluster_groups, cluster_sums**2, minlength=1)
    # A small group's clustered variance can be low by chance, so the variance of independent rows is a lower bound.
    variances = np.maximum(clustered_variances, row_counts * residuals.var() * outside_fractions)
    return _GroupContrasts(row_counts, sums * contrast_weights, np.sqrt(variances) * contrast_weights)


def _find_group_effects(
    leave_residuals: Float[np.ndarray, " n"],
    like_residuals: Float[np.ndarray, " n"],
    users: Int[np.ndarray, " n"],
    group_codes: Int[np.ndarray, "n codes"],
    decode_names: NameDecoder,
) -> list[GroupEffect]:
    """Returns the items or tags with the most significant effects on leaving, clickbait first."""
    leaving = _compute_group_contrasts(leave_residuals, users, group_codes)
    liking = _compute_group_contrasts(like_residuals, users, group_codes)
    row_counts = leaving.row_counts
    tested_groups = np.flatnonzero((row_counts >= MIN_GROUP_ROWS) & (row_counts <= len(users) - MIN_GROUP_ROWS))
    bonferroni_z = -scipy.special.ndtri(0.025 / max(len(tested_groups), 1))
    is_significant = np.abs(leaving.differences) > leaving.standard_errors * bonferroni_z
    has_more_likes = liking.differences > 1.96 * liking.standard_errors
    is_clickbait = is_significant & (leaving.differences > 0) & has_more_likes

    z_scores = np.abs(leaving.differences / leaving.standard_errors.clip(1e-12))
    order = np.lexsort((-z_scores[tested_groups], ~is_clickbait[tested_groups]))
    reported_groups = tested_groups[order][:MAX_REPORTED_EFFECTS]
    return [
        {
            "name": name,
            "events": int(row_counts[group]),
            "leaving": leaving.get_interval(group),
            "liking": liking.get_interval(group),
            "stands_out": bool(is_significant[group]),
            "bait": bool(is_clickbait[group]),
        }
        for group, name in zip(reported_groups, decode_names(reported_groups), strict=True)
    ]


def analyse_leaving(
    events: Events,
    outcomes: EventOutcomes,
    is_liked: Bool[np.ndarray, " n"],
    tags: Int[np.ndarray, "items tags"],
    decode_items: NameDecoder,
    decode_tags: NameDecoder,
) -> LeavingReport:
    """Returns the probability of leaving, and the effects on it of skips, repeated tags, items and tags.

    Args:
        events: The events. Those with an unknown outcome are ignored.
        outcomes: What followed each event.
        is_liked: Marks the likes.
        tags: Each item's tag indices.
        decode_items: Gives the display names of item indices.
        decode_tags: Gives the display names of tag indices.
    """
    has_pages = events.is_same_page.any()
    page_indices = np.cumsum(~events.is_same_page)
    visit_indices = np.cumsum(events.is_visit_start) - 1
    first_page_indices = page_indices[np.flatnonzero(events.is_visit_start)]

    is_known = outcomes.is_known
    steps = (page_indices - first_page_indices[visit_indices])[is_known].clip(max=MAX_CONTROLLED_STEP)
    page_like_counts = np.bincount(page_indices, is_liked)[page_indices][is_known]
    users = np.unique(events.user[is_known], return_inverse=True)[1]
    has_left = outcomes.has_left[is_known].astype(float)
    is_liked = is_liked[is_known]
    items = events.item[is_known]
    repeat_counts = count_tag_repeats(events, tags)[is_known]
    is_repeat = repeat_counts > 0
    confounders = take_rows(encode_confounders(events), is_known).get_groups()
    controls = list(confounders.values())
    control_names = dict.fromkeys(name.partition(" ")[0] for name in confounders)
    # A page has one outcome, so its first row represents it. Counting every row would weight it by its length.
    is_page_start = ~events.is_same_page[is_known]

    step_masks = {step + 1: is_page_start & (steps == step) for step in range(REPORTED_STEP_COUNT)}
    has_like = page_like_counts > 0
    no_like_label = "after no like" if has_pages else "after a skip"
    response_masks = {"after a like": is_page_start & has_like, no_like_label: is_page_start & ~has_like}
    skip_controls = [steps, *controls] if has_pages else [steps, items, *controls]
    skip_effect = estimate_effect(*take_rows([has_left, -page_like_counts, users, *skip_controls], is_page_start))

    # One stratum for each combination of step, response and tag repetition.
    strata = 4 * steps + 2 * is_liked + is_repeat
    leave_residuals = subtract_group_means(has_left, users, strata, *controls)
    like_residuals = subtract_group_means(is_liked, users, steps, *controls)
    item_effects = _find_group_effects(leave_residuals, like_residuals, users, items[:, None], decode_items)
    report: LeavingReport = {
        "chance": float(has_left[is_page_start].mean()),
        "controls": list(control_names),
        "by_step": _compute_leave_rates(has_left, users, step_masks),
        "by_response": _compute_leave_rates(has_left, users, response_masks),
        "skip": serialize_interval(skip_effect),
        "items": [effect for effect in item_effects if effect["stands_out"]],
        "tags": _find_group_effects(leave_residuals, like_residuals, users, tags[items], decode_tags),
    }
    if is_repeat.any():
        is_mid_visit = ~events.is_visit_start[is_known]
        columns = [has_left, is_repeat, users, 2 * steps + is_liked, items, *controls]
        report["repeat"] = serialize_interval(estimate_effect(*take_rows(columns, is_mid_visit)))
        if not has_pages:  # a longer page has more repeats, so on pages these rates would measure its length
            repeat_masks = {count: is_mid_visit & (repeat_counts == count) for count in range(TAG_REPEAT_LOOKBACK + 1)}
            report["by_repeats"] = _compute_leave_rates(has_left, users, repeat_masks)
    return report
