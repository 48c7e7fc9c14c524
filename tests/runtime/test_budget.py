import math
import pickle
from types import SimpleNamespace

from longplay.runtime import budget
from longplay.runtime.budget import TimeBudget


def test_pickled_budget_preserves_the_remaining_time_on_another_clock(monkeypatch):
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: 1000))
    payload = pickle.dumps([TimeBudget(deadline=1030), TimeBudget()])
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: 5))
    limited_budget, unlimited_budget = pickle.loads(payload)
    assert limited_budget.remaining_seconds == 30
    assert unlimited_budget.remaining_seconds == math.inf
