"""`shop`: users skip, view, cart or purchase. Each is after one category at a time, and a purchase moves them on.

These numbers were fixed before any agent was tuned. Do not move them to suit an agent.
"""

import numpy as np
import scipy

from longplay.worlds.live import IndexVector, LiveWorld

PRODUCT_COUNT = 1200
CATEGORY_COUNT = 12
BRAND_COUNT = 20
SHOP_EVENT_REWARDS = (("skip", 0.0), ("view", 1.0), ("cart", 2.0), ("purchase", 5.0))  # by stage of the funnel
TARGET_CATEGORY_LOGIT = 1.5  # added for the category that the user seeks
TARGET_CHANGE_PROBABILITY = 0.25  # that this category is drawn again after a visit
SKIP_PENALTY_LOGIT = 0.25  # each skip lowers the logit of its category by this
SKIP_PENALTY_DECAY = 0.6  # the share of that which remains after a visit
BASE_LEAVE_LOGIT = -2.8
SKIP_LEAVE_LOGIT = 0.3  # added for each consecutive skip
PURCHASE_LEAVE_LOGIT = 1.0


class ShopWorld(LiveWorld):
    """After a purchase, a user seeks the category that goes with it. So both skips and order carry information."""

    event_rewards = SHOP_EVENT_REWARDS

    def __init__(self, user_count: int, seed: int) -> None:
        rng = np.random.default_rng([seed, 6])
        super().__init__(user_count, PRODUCT_COUNT, rng)
        self.availability = np.tile([-np.inf, np.inf], (PRODUCT_COUNT, 1))
        self.topics = rng.integers(CATEGORY_COUNT, size=PRODUCT_COUNT)
        brands = rng.integers(BRAND_COUNT, size=PRODUCT_COUNT)
        self.log_prices = rng.normal(0, 1, PRODUCT_COUNT)
        self.preferred_log_prices = rng.normal(0, 0.7, user_count)
        self.item_features = {
            "brand": np.char.add("brand ", brands.astype(str)),
            "price": (30 * np.exp(self.log_prices)).round(2),
        }
        brand_effects = rng.normal(0, 0.3, (2, BRAND_COUNT))
        self.item_click_logits, self.item_quality = brand_effects[:, brands] + rng.normal(0, 0.4, (2, PRODUCT_COUNT))
        user_logits = rng.normal(-1.8, 0.3, (user_count, 1))
        self.topic_preferences = user_logits + rng.normal(0, 0.6, (user_count, CATEGORY_COUNT))
        self.target_categories = rng.integers(CATEGORY_COUNT, size=user_count)
        self.next_categories = rng.permutation(CATEGORY_COUNT)
        self.skip_penalties = np.zeros((user_count, CATEGORY_COUNT))
        self.consecutive_skips = np.zeros(user_count)

    def compute_funnel_probabilities(self, users: IndexVector, items: IndexVector) -> np.ndarray:
        """Returns the probabilities, of shape (3, n), that `users` view, cart and purchase their one of `items`."""
        categories = self.topics[items]
        price_excess = self.log_prices[items] - self.preferred_log_prices[users]
        is_target = categories == self.target_categories[users]
        preference = self.topic_preferences[users, categories] - self.skip_penalties[users, categories]
        view_logits = preference + TARGET_CATEGORY_LOGIT * is_target + self.item_click_logits[items]
        cart_logits = -0.8 + is_target + self.item_quality[items] - 0.5 * np.abs(price_excess)
        purchase_logits = self.item_quality[items] - 0.5 * price_excess
        probabilities = scipy.special.expit([view_logits, cart_logits, purchase_logits]).cumprod(0)
        return probabilities * ~self.is_seen[users, items]

    def simulate_response(
        self, users: IndexVector, items: IndexVector, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        stages = (draws < self.compute_funnel_probabilities(users, items)).sum(0)
        is_skip = stages == 0
        is_purchase = stages == 3
        categories = self.topics[items]
        self.skip_penalties[users, categories] += SKIP_PENALTY_LOGIT * is_skip
        self.consecutive_skips[users] = np.where(is_skip, self.consecutive_skips[users] + 1, 0)
        self.target_categories[users[is_purchase]] = self.next_categories[categories[is_purchase]]
        leave_logits = BASE_LEAVE_LOGIT + SKIP_LEAVE_LOGIT * self.consecutive_skips[users]
        leave_logits = leave_logits + PURCHASE_LEAVE_LOGIT * is_purchase
        rewards = np.take([reward for _, reward in SHOP_EVENT_REWARDS], stages)
        return rewards, scipy.special.expit(leave_logits)

    def end_visits(self, users: IndexVector, draws: np.ndarray) -> np.ndarray:
        # One draw decides both whether the target changes and to which category.
        new_targets = (draws / TARGET_CHANGE_PROBABILITY * CATEGORY_COUNT).astype(int)
        changes = new_targets < CATEGORY_COUNT
        self.target_categories[users[changes]] = new_targets[changes]
        self.skip_penalties[users] *= SKIP_PENALTY_DECAY
        self.consecutive_skips[users] = 0
        return np.zeros(len(users))
