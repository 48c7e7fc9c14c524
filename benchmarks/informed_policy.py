"""A reference policy for the worlds of later responses. It is told the items and the rule, but no user's tastes."""

import numpy as np
import scipy

from longplay.worlds.response_worlds import GROWTH_TOPIC, RESPONSE_TOPIC_COUNT, TASTE_STD, ResponseEnvironment

TASTE_GRID = np.linspace(-3, 3, 25) * TASTE_STD
EFFECT_WEIGHTS = (0, 0.25, 0.5, 1, 2)
TUNING_SEEDS = np.arange(200)  # those of evaluated users start at 2**30


def _run_episode(environment: ResponseEnvironment, seed: int, effect_weight: float) -> float:
    environment.reset(seed=seed)
    topics = environment.topics
    posteriors = np.tile(scipy.stats.norm.pdf(TASTE_GRID, scale=TASTE_STD), (RESPONSE_TOPIC_COUNT, 1))
    is_growth_item = (topics == GROWTH_TOPIC) & (environment.effect == "growth")
    total_reward = 0.0
    is_finished = False
    while not is_finished:
        logits = environment.item_logits + environment.effect_logits[topics]
        likelihoods = scipy.special.expit(logits[:, None] + TASTE_GRID)
        probabilities = np.average(likelihoods, 1, posteriors[topics])
        later_effects = is_growth_item - probabilities * environment.is_bait
        item = int(np.argmax(probabilities + effect_weight * later_effects))
        click, reward, _, is_finished, _ = environment.step(item)
        posteriors[topics[item]] *= likelihoods[item] if click else 1 - likelihoods[item]
        total_reward += reward
    return total_reward


def evaluate_informed_policy(environment: ResponseEnvironment, seeds: np.ndarray) -> float:
    """Returns the mean reward of the users with `seeds`. The weight of an item's later effect is tuned on others."""

    def compute_mean_reward(episode_seeds: np.ndarray, effect_weight: float) -> float:
        return float(np.mean([_run_episode(environment, int(seed), effect_weight) for seed in episode_seeds]))

    best_weight = max(EFFECT_WEIGHTS, key=lambda weight: compute_mean_reward(TUNING_SEEDS, weight))
    return compute_mean_reward(seeds, best_weight)
