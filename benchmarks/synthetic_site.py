"""Generates a log of any size with learnable structure, and gives its ground truth.

Each item is in one of many small communities, under one of 24 tags. A user prefers two communities and their tags,
and is more likely to leave when a tag repeats. The logging policy shows popular items, half from those communities.
"""

import numpy as np
import polars as pl
from scipy.special import expit

START_TIMESTAMP = 1_767_225_600
SECONDS_PER_DAY = 86_400
SECONDS_PER_EVENT = 20
DAY_COUNT = 20
TAG_COUNT = 24
ITEMS_PER_COMMUNITY = 1000


class SyntheticSite:
    """`user_count` users and about `item_count` items, drawn from `seed`."""

    def __init__(self, user_count: int, item_count: int, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        self.rng = rng
        self.community_count = max(item_count // ITEMS_PER_COMMUNITY, 2 * TAG_COUNT)
        self.community_size = item_count // self.community_count
        item_count = self.community_count * self.community_size
        # Item ids carry no information. Each row lists one community's items, the most often shown first.
        self.community_items = rng.permutation(item_count).reshape(self.community_count, -1)
        self.item_communities = np.argsort(self.community_items.ravel()) // self.community_size
        self.item_tags = self.item_communities % TAG_COUNT
        self.item_biases = rng.normal(-1.5, 0.8, item_count)
        self.is_bait = rng.random(item_count) < 0.1
        self.preferred_communities = rng.integers(self.community_count, size=(user_count, 2))
        self.user_biases = rng.normal(0, 0.4, user_count)
        self.visit_rates = rng.lognormal(0, 0.7, user_count)

    def build_items_frame(self) -> pl.DataFrame:
        """Returns the items file, with the columns `item_id` and `tags`."""
        frame = pl.DataFrame({"item_id": np.arange(len(self.item_tags)), "tags": self.item_tags})
        return frame.with_columns(tags=pl.format("t{}", "tags"))

    def compute_like_probabilities(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Returns the probability that each of `users` likes the corresponding element of `items`."""
        communities = self.preferred_communities[users]
        has_preferred_community = (communities == self.item_communities[items, None]).any(1)
        has_preferred_tag = (communities % TAG_COUNT == self.item_tags[items, None]).any(1)
        logits = self.item_biases[items] + self.user_biases[users] + 0.5 * self.is_bait[items]
        return expit(logits + 1.2 * has_preferred_community + 0.8 * has_preferred_tag)

    def compute_expected_likes(self, users: np.ndarray, lists: np.ndarray) -> np.ndarray:
        """Returns the expected likes of a visit in which each of `users` sees their row of `lists` until they leave."""
        expected_likes = np.zeros(len(users))
        survival_probabilities = np.ones(len(users))
        recent_tags = np.full((len(users), 2), -1)
        for items in lists.T:
            like_probabilities = self.compute_like_probabilities(users, items)
            stay_after_skip = expit(-self._compute_leave_logits(items, recent_tags, False))
            stay_after_like = expit(-self._compute_leave_logits(items, recent_tags, True))
            stay_probabilities = like_probabilities * stay_after_like + (1 - like_probabilities) * stay_after_skip
            expected_likes += survival_probabilities * like_probabilities
            survival_probabilities *= stay_probabilities
            recent_tags = np.column_stack([self.item_tags[items], recent_tags[:, 0]])
        return expected_likes

    def rank_next_likes(self, users: np.ndarray) -> np.ndarray:
        """Returns the ten items of each of `users`' preferred communities that they most often like in the log."""
        rank_count = 40
        exposures = np.diff((np.arange(rank_count + 1) / self.community_size) ** (1 / 3))
        items = self.community_items[self.preferred_communities[users], :rank_count].reshape(len(users), -1)
        like_probabilities = self.compute_like_probabilities(users.repeat(items.shape[1]), items.ravel())
        like_rates = like_probabilities.reshape(items.shape) * np.tile(exposures, 2)
        return np.take_along_axis(items, np.argsort(-like_rates, axis=1)[:, :10], axis=1)

    def generate_log(self, event_count: int) -> pl.DataFrame:
        """Returns `event_count` events in time order. Every user has a visit, if that count allows."""
        user_count = len(self.visit_rates)
        extra_visit_count = max(event_count // 5 - user_count, 0)
        returning_users = self.rng.choice(user_count, extra_visit_count, p=self.visit_rates / self.visit_rates.sum())
        users = np.concatenate([np.arange(user_count), returning_users])
        timestamps = START_TIMESTAMP + self.rng.integers(DAY_COUNT * SECONDS_PER_DAY, size=len(users))
        recent_tags = np.full((len(users), 2), -1)
        frames = []
        while len(users):
            items = self._sample_logged_items(users)
            is_liked = self.rng.random(len(users)) < self.compute_like_probabilities(users, items)
            columns = {"user_id": users, "item_id": items, "timestamp": timestamps, "reward": is_liked.astype(np.int8)}
            frames.append(pl.DataFrame(columns))
            stays = self.rng.logistic(size=len(users)) > self._compute_leave_logits(items, recent_tags, is_liked)
            users = users[stays]
            timestamps = timestamps[stays] + SECONDS_PER_EVENT
            recent_tags = np.column_stack([self.item_tags[items], recent_tags[:, 0]])[stays]
        return pl.concat(frames).sort("timestamp", maintain_order=True).head(event_count)

    def _compute_leave_logits(
        self, items: np.ndarray, recent_tags: np.ndarray, is_liked: np.ndarray | bool
    ) -> np.ndarray:
        """`recent_tags` has the tags of each visit's last two items."""
        is_repeated_tag = (recent_tags == self.item_tags[items, None]).any(1)
        return -2.0 + 1.5 * is_repeated_tag + 1.0 * self.is_bait[items] - 0.4 * is_liked

    def _sample_logged_items(self, users: np.ndarray) -> np.ndarray:
        row_count = len(users)
        preferred_communities = self.preferred_communities[users, self.rng.integers(2, size=row_count)]
        is_personalised = self.rng.random(row_count) < 0.5
        random_communities = self.rng.integers(self.community_count, size=row_count)
        communities = np.where(is_personalised, preferred_communities, random_communities)
        popularity_ranks = (self.rng.random(row_count) ** 3 * self.community_size).astype(int)
        return self.community_items[communities, popularity_ranks]
