"""`Model.recommend` with `explain=True`."""

import numpy as np
from tiny_logs import build_events_frame


def test_planner_score_components_sum_and_repeated_tag_has_negative_influence(trained, feed):
    events, items = feed
    model = trained("auto")
    same_tag_item = items["tags"].index_of(items["tags"][190])
    recent = build_events_frame([("1", same_tag_item, events["timestamp"].max() + 9000, 1)])
    lists = model.recommend("1", recent=recent, candidates=range(190, 200), explain=True)

    np.testing.assert_allclose(lists["now"] + lists["staying"] + lists["returning"], lists["score"], atol=1e-9)
    assert lists["now"].is_between(0, 1).all()
    assert lists["staying"][0] > 1
    explanation = lists.filter(item="190").row(0, named=True)
    assert explanation["because"][0] == str(same_tag_item)
    assert explanation["influence"][0] < -1
    assert model.recommend([], explain=True).schema == lists.schema
