"""The logs, random draws and metrics that all live worlds share."""

import pytest
from worlds.sample_worlds import run_static_policy

import longplay
from longplay.experiments.live_run import build_live_events_frame, build_live_items_frame
from longplay.worlds.news import NewsWorld
from longplay.worlds.shop import ShopWorld


@pytest.mark.parametrize("world_class", [NewsWorld, ShopWorld])
def test_generated_visits_round_trip_through_read_log(world_class):
    world = world_class(50, 0)
    visits = world.generate_log(3)
    events = build_live_events_frame(world, visits)
    items = build_live_items_frame(world)
    event_rewards = dict(world.event_rewards) if world.event_rewards else None

    log = longplay.read_log(events, items=items, rewards=event_rewards)

    assert log.events.is_visit_start.sum() == len(visits.users)
    assert log.events.reward.sum() == visits.rewards.sum()
    assert not events.select("user_id", "item_id").is_duplicated().any()
    available_from, available_until = log.availability_windows[log.events.item].T
    assert (available_from <= log.events.time).all()
    # Availability is checked at the start of a visit, which lasts less than 200 seconds.
    assert (log.events.time < available_until + 200).all()


def test_different_policies_get_common_random_numbers():
    world = ShopWorld(50, 0)
    best_item_visits = run_static_policy(world, world.item_click_logits, days=2)
    worst_item_visits = run_static_policy(world, -world.item_click_logits, days=2)
    assert best_item_visits.users.tolist() == worst_item_visits.users.tolist()
