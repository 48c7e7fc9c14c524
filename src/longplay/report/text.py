"""Findings as sentences, which report.json, report.html and the terminal share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from longplay.report.types import (
    HeadMetrics,
    IndexReport,
    Interval,
    LeavingReport,
    ResponseChannelReport,
    ReturningReport,
)

MAX_LISTED_NAMES = 3
MAX_DESCRIBED_RETURN_EFFECTS = 3
MIN_DESCRIBED_VISIT_CHANGE = 0.005  # a smaller relative change would be printed as 0%


def _describe_effect(cause: str, effect: Interval, outcome: str) -> str:
    """Returns a sentence on the `effect` of `cause` on the probability named `outcome`, in percentage points."""
    low = effect["low"]
    high = effect["high"]
    if low is None or high is None:
        return f"{cause} varies too little in this log to show its effect on {outcome}."
    if low <= 0 <= high:
        return f"{cause} makes no clear difference to {outcome}."
    verb = "raises" if effect["mean"] > 0 else "lowers"
    points = 100 * abs(effect["mean"])
    min_points, max_points = sorted([100 * abs(low), 100 * abs(high)])
    return f"{cause} {verb} {outcome} by {points:.1f} points ({min_points:.1f} to {max_points:.1f})."


def _format_names(names: Sequence[str]) -> str:
    text = ", ".join(names[:MAX_LISTED_NAMES])
    if len(names) > MAX_LISTED_NAMES:
        text += " and others"
    return text


def describe_leaving(leaving: LeavingReport) -> Iterator[str]:
    """Yields the sentences for the report's section `leaving`."""
    yield f"A visit ends after {leaving['chance']:.0%} of steps."
    yield _describe_effect("A skip in place of a like", leaving["skip"], "the chance of leaving")
    if "repeat" in leaving:
        yield _describe_effect("Repeating a tag of the last three items", leaving["repeat"], "the chance of leaving")
    has_clickbait = False
    for kind, effects in (("tags", leaving["tags"]), ("items", leaving["items"])):
        names = [effect["name"] for effect in effects if effect["bait"]]
        if names:
            has_clickbait = True
            yield f"These {kind} win clicks but end visits: {_format_names(names)}."
    if not has_clickbait:
        yield "No tag or item clearly wins clicks and ends visits."


def describe_returning(returning: ReturningReport) -> Iterator[str]:
    """Yields the sentences for the report's section `returning`."""
    days = returning["within_days"]
    period = f"{days:.1f} days" if days >= 1.5 else f"{24 * days:.1f} hours"
    yield f"{returning['chance']:.0%} of visits are followed by another within {period}."
    significant_effects = [effect for effect in returning["causes"] if effect["stands_out"]]
    for effect in significant_effects[:MAX_DESCRIBED_RETURN_EFFECTS]:
        # `str.capitalize` would lower the case of a tag's name.
        cause = effect["name"][0].upper() + effect["name"][1:]
        yield _describe_effect(cause, effect["returning"], "that chance")
    if not significant_effects:
        yield "Nothing that varies between a user's visits, of likes, length and the common tags, clearly changes that."


def describe_permutation_check(heads: Mapping[str, HeadMetrics]) -> Iterator[str]:
    """Yields the result of the permutation check for each of `heads` that had one."""
    response_head = heads.get("response", {})
    if "order_gain_nats" in response_head:
        conclusion = "so the effect counts" if response_head["items_matter"] else "which is too little to count"
        yield (
            f"The order of the items shown gains {response_head['order_gain_nats']['mean']:+.4f} nats in predicting "
            f"later responses, against the same items permuted, {conclusion}."
        )
    for name, outcome in (("stay", "leaving"), ("return", "returning")):
        head = heads.get(name, {})
        check = head.get("permutation")
        if not check:
            continue
        gain = head["item_gain_nats"]["mean"]
        permuted_gain = check["item_gain_nats"]["mean"]
        conclusion = "so the effect counts" if check["passed"] else "which is not clearly less, so no effect counts"
        yield (
            f"Items gain {gain:+.4f} nats in predicting {outcome}, and {permuted_gain:+.4f} when permuted within "
            f"time and context, {conclusion}."
        )


def describe_trade_off(changes: Mapping[str, Interval]) -> Iterator[str]:
    """Yields a description of the planner's simulated relative `changes` against the myopic agent."""
    reward_change = changes["reward_per_item"]["mean"]
    length_change = changes["items_per_visit"]["mean"]
    frequency_change = changes["visits"]["mean"]
    reward_verb = "gives up" if reward_change < 0 else "gains"
    length_direction = "longer" if length_change > 0 else "shorter"
    frequency_clause = ""
    if abs(frequency_change) >= MIN_DESCRIBED_VISIT_CHANGE:
        frequency_direction = "more" if frequency_change > 0 else "less"
        frequency_clause = f", and they come {abs(frequency_change):.0%} {frequency_direction} often"
    yield (
        f"In simulation, the planner {reward_verb} {abs(reward_change):.0%} of an item's reward. "
        f"Visits are {abs(length_change):.0%} {length_direction}{frequency_clause}."
    )


def describe_response_channel(responses: ResponseChannelReport) -> Iterator[str]:
    """Yields how planning for later `responses` changes the simulated lists."""
    repeat_rates = responses["repeat_rates"]
    yield (
        f"When it plans for later responses, {repeat_rates['planner']:.0%} of the planner's items resemble one of the "
        f"step before, against {repeat_rates['myopic']:.0%} of myopic's."
    )
    for direction, sign in (("more", 1), ("less", -1)):
        names = [name for name, shift in responses["tag_shifts"].items() if sign * shift > 0]
        if names:
            yield f"It shows {direction} of these tags: {_format_names(names)}."


def describe_index(index: IndexReport) -> Iterator[str]:
    """Yields the recall of the approximate `index`."""
    yield (
        f"Lists come through an approximate index. It finds {index['recall']:.0%} of the exact top ten "
        f"for the {index['users']} users that it was set on; --set search=exact ranks every item instead."
    )


def describe_findings(report: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the sentences for each section of the training `report`, omitting sections that have none."""
    sections = (
        ("leaving", describe_leaving, report.get("leaving")),
        ("returning", describe_returning, report.get("returning")),
        ("permutation", describe_permutation_check, report.get("user_model")),
        ("trade", describe_trade_off, report["verdict"].get("changes")),
        ("responses", describe_response_channel, report["verdict"].get("responses")),
        ("index", describe_index, report.get("index")),
    )
    findings = {}
    for name, describe_section, section in sections:
        if not section:
            continue
        sentences = list(describe_section(section))
        if sentences:
            findings[name] = sentences
    return findings


def describe_warnings(held_out: Mapping[str, Any]) -> Iterator[str]:
    """Yields warnings about the events behind the `held_out` results."""
    dropped_counts = held_out.get("dropped")
    if dropped_counts:
        reasons = ", ".join(f"{row_count:,} ({reason})" for reason, row_count in dropped_counts.items())
        yield f"Rows left out or merged: {reasons}."
    out_of_order_count = held_out.get("out_of_order")
    if out_of_order_count:
        yield (
            f"{out_of_order_count:,} events are older than their user's last in training, so the model knew what "
            "came after them."
        )
    for name, user_count in held_out.get("users_with_no_list", {}).items():
        if user_count:
            yield f"{name} has no list for {user_count:,} of these users, and each is a miss."
