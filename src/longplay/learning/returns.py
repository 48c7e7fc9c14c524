"""Expected returns of a visit that continues after each slot with some probability."""

import numpy as np
from jaxtyping import Bool, Float

SlotArray = Float[np.ndarray, "... slots"]


def compute_survival_probabilities(stay_probabilities: SlotArray) -> SlotArray:
    """Returns the probability of reaching each slot: the product of the earlier slots' `stay_probabilities`."""
    first_slot = np.ones_like(stay_probabilities[..., :1])
    shifted_probabilities = np.concatenate([first_slot, stay_probabilities[..., :-1]], axis=-1)
    return np.cumprod(shifted_probabilities, axis=-1)


def compute_continuation_values(
    rewards: SlotArray,
    stay_probabilities: SlotArray,
    is_step_end: Bool[np.ndarray, " slots"],
    terminal_value: Float[np.ndarray, "..."],
) -> SlotArray:
    """Returns, for each slot, the expected return from the next step onwards, conditional on the user's staying.

    Args:
        rewards: The expected reward of each slot.
        stay_probabilities: The probability that the visit continues after each slot.
        is_step_end: Marks the last slot of each step: every slot of a feed, or the last slot of a page.
        terminal_value: The expected return after the final step.
    """
    continuation_values = np.empty_like(rewards)
    next_slot_value = terminal_value
    next_step_value = terminal_value
    for slot in reversed(range(len(is_step_end))):
        if is_step_end[slot]:
            next_step_value = next_slot_value
        continuation_values[..., slot] = next_step_value
        next_slot_value = rewards[..., slot] + stay_probabilities[..., slot] * next_slot_value
    return continuation_values
