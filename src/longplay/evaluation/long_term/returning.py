"""Model-free statistics of why users return.

Effects are estimated within user, time and context, and are reported between two values that are common in the log.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import SECONDS_PER_DAY, EventOutcomes, Events
from longplay.evaluation.intervals import serialize_interval
from longplay.evaluation.long_term.effects import MAX_REPORTED_EFFECTS, MIN_GROUP_ROWS, NameDecoder, estimate_effect
from longplay.report.types import ReturnEffect, ReturningReport
from longplay.settings import MIN_RETURN_VISIT_COUNT
from longplay.state.replay import take_rows
from longplay.user_model.confounders import encode_confounders

MAX_CONTROLLED_STEPS = 32  # longer visits share one fixed effect
TESTED_TAG_COUNT = 2 * MAX_REPORTED_EFFECTS


class _Treatment(NamedTuple):
    """A property of visits whose effect on returning is estimated."""

    name_template: str  # with the fields {low} and {high}
    values: Float[np.ndarray, " visits"]
    is_length: bool = False
    is_tag: bool = False


def choose_contrast(values: Float[np.ndarray, " n"]) -> tuple[float, float] | None:
    """Returns a low and a high value that both occur in `values`, or None if too few of them differ.

    They are the 10th and 90th percentiles. If those are equal, the other is the median of the values that differ.
    """
    low, high = np.quantile(values, [0.1, 0.9], method="nearest")
    if low < high:
        return float(low), float(high)
    other_values = values[values != low]
    if len(other_values) < MIN_GROUP_ROWS:
        return None
    other_median = np.quantile(other_values, 0.5, method="nearest")
    return float(min(low, other_median)), float(max(low, other_median))


def _generate_treatments(
    events: Events, is_liked: np.ndarray, tags: np.ndarray, decode_tags: NameDecoder
) -> Iterator[_Treatment]:
    visit_indices = np.cumsum(events.is_visit_start) - 1
    item_counts = np.bincount(visit_indices)
    step_counts = np.bincount(visit_indices, ~events.is_same_page).clip(1)
    # Likes are counted per step: on pages, their fraction of the items would measure the page length.
    like_rates = np.bincount(visit_indices, is_liked) / step_counts
    if events.is_same_page.any():
        yield _Treatment("a visit with {high:.3g} likes a page rather than {low:.3g}", like_rates)
        yield _Treatment("a visit of {high:.0f} pages rather than {low:.0f}", step_counts, is_length=True)
    else:
        yield _Treatment("a visit with {high:.0%} likes rather than {low:.0%}", like_rates)
        yield _Treatment("a visit of {high:.0f} items rather than {low:.0f}", step_counts, is_length=True)
    common_tags = np.arange(1, min(tags.max(), TESTED_TAG_COUNT) + 1)
    for tag, name in zip(common_tags, decode_tags(common_tags), strict=True):
        has_tag = (tags == tag).any(axis=1)
        tag_fractions = np.bincount(visit_indices, has_tag[events.item]) / item_counts
        escaped_name = name.replace("{", "{{").replace("}", "}}")
        name_template = f"a visit with {{high:.0%}} \u201c{escaped_name}\u201d rather than {{low:.0%}}"
        yield _Treatment(name_template, tag_fractions, is_tag=True)


def analyse_returning(
    events: Events,
    outcomes: EventOutcomes,
    is_liked: Bool[np.ndarray, " n"],
    tags: Int[np.ndarray, "items tags"],
    decode_tags: NameDecoder,
) -> ReturningReport | None:
    """Returns the effects on returning within the median absence, or None if there are too few returns.

    Args:
        events: The events. A visit counts only if they extend at least the median absence beyond its end.
        outcomes: What followed each event.
        is_liked: Marks the likes.
        tags: Each item's tag indices.
        decode_tags: Gives the display names of tag indices.
    """
    last_rows = np.flatnonzero(np.roll(events.is_visit_start, -1))
    has_returned = outcomes.has_returned[last_rows]
    if has_returned.sum() < MIN_RETURN_VISIT_COUNT:
        return None
    absence_seconds = outcomes.absence_seconds[last_rows]
    window_seconds = float(np.median(absence_seconds[has_returned]))
    is_uncensored = outcomes.has_left[last_rows] & (events.time[last_rows] + window_seconds <= events.time.max())
    if not is_uncensored.any():
        return None

    has_returned_in_window = (has_returned & (absence_seconds <= window_seconds))[is_uncensored]
    last_rows = last_rows[is_uncensored]
    users = np.unique(events.user[last_rows], return_inverse=True)[1]
    visit_indices = np.cumsum(events.is_visit_start) - 1
    step_counts = np.bincount(visit_indices, ~events.is_same_page)[is_uncensored].clip(1).astype(int)
    mean_page_lengths = np.bincount(visit_indices)[is_uncensored] // step_counts
    confounders = take_rows(encode_confounders(events), last_rows)._replace(page_length=mean_page_lengths)
    confounder_groups = list(confounders.get_groups().values())

    treatments = list(_generate_treatments(events, is_liked, tags, decode_tags))
    bonferroni_level = 1 - 0.05 / len(treatments)
    general_effects: list[ReturnEffect] = []
    tag_effects: list[ReturnEffect] = []
    for treatment in treatments:
        values = treatment.values[is_uncensored]
        contrast = choose_contrast(values)
        if contrast is None:
            continue
        low, high = contrast
        # The values are scaled so that the slope is the difference between `high` and `low`.
        if treatment.is_length:
            scaled_values = np.log(values) / np.log(high / low)
            controls = confounder_groups
        else:
            scaled_values = values / (high - low)
            controls = [*confounder_groups, step_counts.clip(max=MAX_CONTROLLED_STEPS)]
        interval = estimate_effect(has_returned_in_window, scaled_values, users, *controls)
        corrected = estimate_effect(has_returned_in_window, scaled_values, users, *controls, level=bonferroni_level)
        effect: ReturnEffect = {
            "name": treatment.name_template.format(low=low, high=high),
            "low": low,
            "high": high,
            "returning": serialize_interval(interval),
            "stands_out": bool(corrected.low > 0 or corrected.high < 0),
        }
        if treatment.is_tag:
            tag_effects.append(effect)
        else:
            general_effects.append(effect)
    tag_effects.sort(key=lambda effect: (not effect["stands_out"], -abs(effect["returning"]["mean"])))
    return {
        "within_days": window_seconds / SECONDS_PER_DAY,
        "chance": float(has_returned_in_window.mean()),
        "causes": general_effects + tag_effects[:MAX_REPORTED_EFFECTS],
    }
