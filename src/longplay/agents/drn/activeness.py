"""User activeness (DRN, section 4.4), which decays while a user is absent and increases at each return."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from longplay.arrays import Array
from longplay.state.types import State

INITIAL_ACTIVENESS = 0.5  # S_0
ACTIVENESS_DECAY_RATE = 1.2e-5  # lambda_0, per second
ACTIVENESS_GAIN = 0.32  # S_a, added at each return


def compute_survival_probability(elapsed_seconds: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns the survival function S(t) = exp(-lambda_0 * t) at t = `elapsed_seconds` (DRN, equation 4).

    The hazard function (equation 3) is the constant lambda_0. The expected life span (equation 5) is therefore
    1 / lambda_0, about 23 hours.
    """
    return jnp.exp(-ACTIVENESS_DECAY_RATE * elapsed_seconds)


def compute_activeness(state: State) -> Float[Array, ""]:
    """Returns the user activeness at the request of `state`, between 0 and 1 (DRN, section 4.4).

    It is S_0 at the earliest visit in the state's window, decays by the survival function (equation 4), and increases
    by S_a at each later visit, to a maximum of 1.
    """
    # Index 0 is the request. The events follow it, latest first.
    steps = jnp.append(state.step, state.steps)
    ages = jnp.append(0, state.ages)
    previous_steps = jnp.append(steps[1:], -1)
    previous_ages = jnp.append(ages[1:], 0)
    # Consecutive one-step visits are all at step 0, so only their times distinguish them from the slots of a page.
    is_visit_start = (steps == 0) & ((previous_steps != 0) | (previous_ages > ages))

    # This unrolls the recursion S <- min(1, S * decay + S_a). Its result either started at S_0 at the earliest visit,
    # or was last capped at 1 at some visit, so it is the minimum over those cases.
    visit_decays = compute_survival_probability(ages) * is_visit_start
    later_gains = ACTIVENESS_GAIN * (jnp.cumsum(visit_decays) - visit_decays)
    is_earliest_visit = jnp.cumsum(is_visit_start) == is_visit_start.sum()
    start_activeness = jnp.where(is_earliest_visit, INITIAL_ACTIVENESS, 1)
    return jnp.min(start_activeness * visit_decays + later_gains, where=is_visit_start, initial=1)


def compute_activeness_reward(
    activeness: Float[np.ndarray, " rows"], absence_seconds: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """Returns r_active of the total reward (DRN, equation 6): `activeness * (S(absence_seconds) - 1)`.

    S is the survival function, so this is the change in user activeness until the user returns. It is never positive,
    and is closest to 0 for a quick return.
    """
    return activeness * np.expm1(-ACTIVENESS_DECAY_RATE * absence_seconds)
