"""Long-term and time-decayed popularity."""

from tiny_logs import build_events_frame

import longplay


def test_only_recent_popularity_tracks_a_shift_in_demand():
    rows = [(str(user), "old" if user < 200 else "new", user * 3600, 1) for user in range(300)]
    log = longplay.read_log(build_events_frame([*rows, ("me", "other", 0, 1)]))

    popularity_model = longplay.train(log, "popularity")
    recent_model = longplay.train(log, "recent")

    assert popularity_model.recommend("me", k=1)["item"][0] == "old"
    assert recent_model.recommend("me", k=1)["item"][0] == "new"
