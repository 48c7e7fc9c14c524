"""Trains the planner on simulated logs, and checks its lists."""

import numpy as np
import polars as pl
import pytest
from user_simulator import DAY, START_TIMESTAMP, UserSimulator

import longplay

PAGE_SIZE = 4
POSITION_BIAS = [1, 0.8, 0.6, 0.4]


def get_list_tags(lists, items):
    """Returns the tag of each item of `lists`, with shape [users, slots]."""
    tag_by_item = dict(items.select(pl.col("item_id").cast(str), "tags").iter_rows())
    tags = np.array([tag_by_item[item] for item in lists["item"]])
    return tags.reshape(lists["user"].n_unique(), -1)


def compute_tag_repeat_rate(tags):
    """Returns the fraction of slots whose tag occurs in either of the two preceding slots."""
    return np.mean((tags[:, 2:] == tags[:, 1:-1]) | (tags[:, 2:] == tags[:, :-2]))


def generate_page_events(simulator, is_clickbait):
    """Returns a log of random pages with `POSITION_BIAS`. Each `is_clickbait` item raises the leave probability."""
    rng = np.random.default_rng(0)
    rows = []
    for user in simulator.users:
        timestamp = START_TIMESTAMP
        for page_items in rng.permutation(simulator.items).reshape(-1, PAGE_SIZE):
            is_liked = rng.random(PAGE_SIZE) < simulator.like_probabilities[user, page_items] * POSITION_BIAS
            for slot, item in enumerate(page_items):
                rows.append((user, item, timestamp, slot + 1, int(is_liked[slot])))
            leave_logit = -2.5 + 2 * is_clickbait[page_items].sum()
            if rng.logistic() > leave_logit:
                timestamp += 30
            else:
                timestamp += 3000 + int(rng.exponential(DAY))
    events = pl.DataFrame(rows, ["user_id", "item_id", "timestamp", "position", "reward"], orient="row")
    # The log ends before nearly any user has exhausted the catalogue.
    end_time = events.group_by("user_id").last()["timestamp"].quantile(0.02)
    return events.filter(pl.col("timestamp") < end_time)


def test_feed_avoids_tags_of_preceding_slots(trained, feed):
    """These users tend to leave after a tag that occurred in either of the two preceding steps."""
    events, items = feed
    request_time = events["timestamp"].max() + DAY
    planner_tags = get_list_tags(trained("planner").recommend(range(16), at=request_time), items)
    myopic_tags = get_list_tags(trained("myopic").recommend(range(16), at=request_time), items)
    assert compute_tag_repeat_rate(planner_tags) < 0.05
    assert compute_tag_repeat_rate(myopic_tags) > 0.2


def test_request_time_determines_whether_visit_continues(trained, feed):
    events, items = feed
    model = trained("planner")
    visit_time = events["timestamp"].max() + DAY
    first_lists = model.recommend(range(16), k=1, at=visit_time)
    first_tags = get_list_tags(first_lists, items)
    recent_events = first_lists.select(user_id="user", item_id="item", timestamp=visit_time, reward=1)

    second_lists = model.recommend(range(16), 1, recent_events, visit_time + 20)
    assert not (get_list_tags(second_lists, items) == first_tags).any()

    def get_repeated_tag_score(delay_seconds):
        return model.recommend(0, 1, recent_events, visit_time + delay_seconds, tags=first_tags[0])["score"][0]

    assert get_repeated_tag_score(20) < 0.8 * get_repeated_tag_score(DAY)


def test_list_can_cover_whole_catalogue(trained, feed):
    events, _ = feed
    liked_items = events.filter(user_id=1, reward=1)["item_id"]
    lists = trained("planner").recommend(1, k=1000)
    assert sorted(lists["item"].cast(int)) == sorted(set(range(200)) - set(liked_items))


@pytest.mark.heavy
@pytest.mark.usefixtures("no_networks")
def test_page_planner_avoids_clickbait_and_learns_position_bias():
    simulator = UserSimulator(users=300)
    is_clickbait = simulator.quality > np.quantile(simulator.quality, 0.85)
    events = generate_page_events(simulator, is_clickbait)
    model = longplay.train(longplay.read_log(events, settings={"surface": "page"}), settings={"effort": 0.5})
    assert model.report["chosen"] == "planner"
    assert model.report["verdict"]["long_term"] == "better"

    recommended_items = model.recommend(range(16), k=PAGE_SIZE)["item"].cast(int)
    assert is_clickbait[recommended_items].mean() < 0.05

    def predict_mean_reward(position):
        return model.predict(events[:500].with_columns(position=pl.lit(position))).mean()

    assert predict_mean_reward(PAGE_SIZE) / predict_mean_reward(1) == pytest.approx(0.4, abs=0.1)


@pytest.mark.heavy
def test_logged_propensities_add_a_doubly_robust_judge(monkeypatch):
    """Of four uniformly random items, the most liked one ends half of its visits.

    A list has all four. With that item first, it earns 0.6 + 0.5 x (0.5 + 0.9 x (0.2 + 0.9 x 0.1)) = 0.98. With it
    last, it earns 0.5 + 0.9 x (0.2 + 0.9 x (0.1 + 0.9 x 0.6)) = 1.2, which is 22% more.
    """
    monkeypatch.setattr("longplay.training.algorithms.heads.get_candidate_scorer_names", lambda _: ["popularity"])
    simulator = UserSimulator(users=1000, items=4)
    simulator.like_probabilities[:] = [0.6, 0.5, 0.2, 0.1]
    events = simulator.generate_log(
        lambda request: np.where(request.item == 0, 0, -2.2),
        lambda request: simulator.rng.integers(4, size=len(request.user)),
    )
    log = longplay.read_log(events.with_columns(propensity=pl.lit(0.25)), settings={"repeats": "allow", "effort": 0.3})
    verdict = longplay.train(log).report["verdict"]
    assert verdict["long_term"] == "better"
    assert 0 < verdict["judges"]["doubly_robust"]["low"] < 0.22 < verdict["judges"]["doubly_robust"]["high"]
    assert verdict["judges"]["doubly_robust"] != verdict["judges"]["other_users"]


def test_planner_on_implicit_feedback_trains_with_inconclusive_verdict(feed):
    events, _ = feed
    log = longplay.read_log(events.filter(reward=1).drop("reward"))
    model = longplay.train(log, "planner")
    assert model.report["chosen"] == "planner"
    assert model.report["verdict"]["long_term"] == "inconclusive"
    lists = model.recommend(range(16), k=1)
    # An item with a low choice probability has a low value, whatever its long-term effects.
    choice_probabilities = model.predict(lists.select(user_id="user", item_id="item"))
    assert (lists["score"] > choice_probabilities).all()
    assert choice_probabilities.mean() > 1.3 / 190
