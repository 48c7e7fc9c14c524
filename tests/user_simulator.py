"""A plain NumPy simulator, apart from the package's worlds, in which each test writes its own reason to leave."""

from types import SimpleNamespace

import numpy as np
import polars as pl

START_TIMESTAMP = 1_767_225_600
DAY = 86_400
HISTORY_LENGTH = 6
STEP_SECONDS = 20


class UserSimulator:
    """`users`, `items` and `tags` are counts. Each user likes each item with a fixed probability."""

    def __init__(self, users=300, items=200, tags=6, seed=0):
        self.rng = np.random.default_rng(seed)
        self.users = np.arange(users)
        self.items = np.arange(items)
        self.tag = self.rng.integers(tags, size=items)
        self.author = self.rng.integers(12, size=items)
        self.length = self.rng.integers(10, 600, size=items)
        self.quality = self.rng.normal(-0.7, 0.9, items)
        tag_preferences = self.rng.normal(0, 0.7, (users, tags))
        self.like_probabilities = 1 / (1 + np.exp(-self.quality - tag_preferences[:, self.tag]))
        self.is_seen = np.zeros((users, items), bool)

    def build_items_frame(self):
        tags = [f"t{tag}" for tag in self.tag]
        return pl.DataFrame({"item_id": self.items, "tags": tags, "author_id": self.author, "length": self.length})

    def sample_items(self, request, weights=1.0):
        """A logging policy: samples by `weights`, and repeats an item only when the user has seen all the others."""
        is_seen = self.is_seen[request.user]
        scores = np.log(np.broadcast_to(weights, is_seen.shape) + 1e-9) + self.rng.gumbel(size=is_seen.shape)
        return np.argmax(scores - 100 * is_seen, 1)

    def simulate_visit(self, compute_leave_logits, policy, times, steps=30):
        """Returns one visit of every user, starting at `times`.

        `policy(request)` returns the items and `compute_leave_logits(request)` the logits of leaving.
        `request` describes the current step.
        """
        user = self.users
        rows = []
        last_items = np.full((len(user), HISTORY_LENGTH), -1)
        last_liked = np.zeros((len(user), HISTORY_LENGTH), bool)
        for step in range(steps):
            request = SimpleNamespace(user=user, step=step, time=times[user], rows=rows)
            request.last_items = last_items
            request.last_liked = last_liked
            request.item = policy(request)
            request.liked = self.rng.random(len(user)) < self.like_probabilities[user, request.item]
            request.same_tag = (self.tag[last_items] == self.tag[request.item][:, None]) & (last_items >= 0)
            self.is_seen[user, request.item] = True
            timestamps = times[user] + STEP_SECONDS * step
            rewards = request.liked.astype(int)
            rows.append(
                pl.DataFrame({"user_id": user, "item_id": request.item, "timestamp": timestamps, "reward": rewards})
            )
            stays = self.rng.logistic(size=len(user)) > compute_leave_logits(request)
            user = user[stays]
            last_items = np.column_stack([request.item, last_items[:, :-1]])[stays]
            last_liked = np.column_stack([request.liked, last_liked[:, :-1]])[stays]
            if not len(user):
                break
        return pl.concat(rows)

    def generate_log(self, compute_leave_logits, policy=None, visit_count=10, compute_log_return_rates=None):
        """Returns up to `visit_count` visits for each user.

        `compute_log_return_rates(visit)` returns the logarithm of each user's rate of returning.
        """
        times = START_TIMESTAMP + self.rng.integers(DAY, size=len(self.users))
        frames = []
        for _ in range(visit_count):
            frames.append(self.simulate_visit(compute_leave_logits, policy or self.sample_items, times))
            absences = self.rng.exponential(DAY, len(times))
            if compute_log_return_rates:
                absences = absences / np.exp(compute_log_return_rates(frames[-1]))
            times = times + 3000 + absences.astype(int)
        # A real export ends at one time. A tenth of the users have had all their visits by then.
        return pl.concat(frames).filter(pl.col("timestamp") < np.quantile(times, 0.1)).sort("timestamp")
