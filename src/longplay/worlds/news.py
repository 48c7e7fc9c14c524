"""`news`: articles arrive and expire, tastes drift, and users come back sooner when what they click is worth reading.

These numbers were fixed before any agent was tuned. Do not move them to suit an agent.
"""

import numpy as np
import scipy

from longplay.arrays import SECONDS_PER_DAY
from longplay.worlds.live import TICK_SECONDS, IndexVector, LiveWorld
from longplay.worlds.world import SIMULATION_DAYS

NEWS_TOPIC_COUNT = 10
PROVIDER_COUNT = 12
ARTICLES_PER_DAY = 60
ARTICLE_LIFETIME_SECONDS = 2 * SECONDS_PER_DAY
PREFERENCE_STD = 0.8
PREFERENCE_HALF_LIFE = 7 * SECONDS_PER_DAY
SATIATION_LOGIT = 0.3  # each click on a topic lowers the logit of the next by this
SATIATION_HALF_LIFE = SECONDS_PER_DAY / 2
AGE_LOGIT_PER_DAY = 0.5
LEAVE_PROBABILITIES = (0.14, 0.07)  # after a skip and after a click
SATISFACTION_PER_CLICK = 0.15
SATISFACTION_DECAY = 0.3  # the share that remains after a visit


class NewsWorld(LiveWorld):
    """Providers whose articles are clicked most tend to have the lowest quality. The items file shows neither."""

    def __init__(self, user_count: int, seed: int) -> None:
        rng = np.random.default_rng([seed, 5])
        item_count = ARTICLES_PER_DAY * (2 * SIMULATION_DAYS + 2)
        super().__init__(user_count, item_count, rng)
        publication_times = rng.uniform(-ARTICLE_LIFETIME_SECONDS, 2 * SIMULATION_DAYS * SECONDS_PER_DAY, item_count)
        publication_times = np.sort(publication_times).round()
        self.availability = np.column_stack([publication_times, publication_times + ARTICLE_LIFETIME_SECONDS])
        self.topics = rng.integers(NEWS_TOPIC_COUNT, size=item_count)
        providers = rng.integers(PROVIDER_COUNT, size=item_count)
        self.item_features = {"provider": np.char.add("provider ", providers.astype(str))}
        provider_click_effects, provider_noise = rng.normal(0, 1, (2, PROVIDER_COUNT))
        provider_quality = 0.87 * provider_noise - 0.5 * provider_click_effects
        self.item_click_logits = 0.4 * provider_click_effects[providers] + rng.normal(0, 0.5, item_count)
        self.item_quality = 0.3 + 0.8 * provider_quality[providers] + rng.normal(0, 0.3, item_count)
        self.user_click_logits = rng.normal(-1.6, 0.4, user_count)
        self.topic_preferences = rng.normal(0, PREFERENCE_STD, (user_count, NEWS_TOPIC_COUNT))
        self.topic_satiation = np.zeros((user_count, NEWS_TOPIC_COUNT))
        self.satisfaction = np.zeros(user_count)

    def advance_tick(self) -> None:
        super().advance_tick()
        decay = 0.5 ** (TICK_SECONDS / PREFERENCE_HALF_LIFE)
        drift = self.rng.normal(0, PREFERENCE_STD * (1 - decay**2) ** 0.5, self.topic_preferences.shape)
        self.topic_preferences = decay * self.topic_preferences + drift
        self.topic_satiation *= 0.5 ** (TICK_SECONDS / SATIATION_HALF_LIFE)

    def compute_click_probability(self, users: IndexVector, items: IndexVector) -> np.ndarray:
        """Returns the probability that each of `users` clicks their one of `items` now."""
        topics = self.topics[items]
        age_days = (self.now - self.availability[items, 0]) / SECONDS_PER_DAY
        user_logits = self.user_click_logits[users] + self.topic_preferences[users, topics]
        user_logits = user_logits - SATIATION_LOGIT * self.topic_satiation[users, topics]
        logits = user_logits + self.item_click_logits[items] - AGE_LOGIT_PER_DAY * age_days
        return scipy.special.expit(logits) * ~self.is_seen[users, items]

    def simulate_response(
        self, users: IndexVector, items: IndexVector, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        is_clicked = draws < self.compute_click_probability(users, items)
        self.topic_satiation[users, self.topics[items]] += is_clicked
        self.satisfaction[users] += SATISFACTION_PER_CLICK * self.item_quality[items] * is_clicked
        return is_clicked, np.take(LEAVE_PROBABILITIES, is_clicked)

    def end_visits(self, users: IndexVector, draws: np.ndarray) -> np.ndarray:
        log_rate_factors = self.satisfaction[users]
        self.satisfaction[users] *= SATISFACTION_DECAY
        return log_rate_factors
