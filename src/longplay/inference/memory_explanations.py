"""Explains a DRRM slate by its memory read: the read mode, and the items in memory with their attention weights."""

from typing import cast

import equinox as eqx
import jax
import numpy as np
import polars as pl

from longplay.agents.base import Agent
from longplay.agents.drrm.actor import ActorScorer, MemoryExplanation
from longplay.agents.drrm.memory import READ_MODES
from longplay.agents.rankers.ranker import NETWORK_SCORER_NAME
from longplay.logs.ids import Vocabulary
from longplay.state.replay import USER_BATCH_SIZES, map_batches, take_rows
from longplay.state.types import State

MEMORY_EXPLANATION_SCHEMA = pl.Schema(
    {"mode": pl.String(), "remembered": pl.List(pl.String), "attention": pl.List(pl.Float64)}
)


@eqx.filter_jit
def _explain_batch(scorer: ActorScorer, states: State) -> MemoryExplanation:
    return jax.vmap(scorer.explain_memory_read)(states)


def get_memory_scorer(agent: Agent) -> ActorScorer | None:
    """Returns the scorer of `agent` that reads DRRM's memory, or None if it has none."""
    scorer = agent.head.members.get(NETWORK_SCORER_NAME)
    if scorer is not None and scorer.has_memory_explanation:
        return cast(ActorScorer, scorer)
    return None


def compute_memory_explanations(scorer: ActorScorer, states: State) -> MemoryExplanation:
    """Returns the memory read of `scorer` in each of `states`."""
    return map_batches(lambda rows: _explain_batch(scorer, take_rows(states, rows)), len(states.user), USER_BATCH_SIZES)


def explain_memory_reads(scorer: ActorScorer, states: State, item_vocabulary: Vocabulary) -> pl.DataFrame:
    """Returns the memory read of `scorer` as one row for each of `states`, which is null if the memory is empty.

    The column `remembered` holds ids from `item_vocabulary`, most recent like first. `attention` holds their weights.
    """
    if not len(states.user):
        return pl.DataFrame(schema=MEMORY_EXPLANATION_SCHEMA)
    modes, memory_items, attention = compute_memory_explanations(scorer, states)
    rows, slots = np.nonzero(memory_items)
    filled_slots = pl.DataFrame(
        {
            "row": rows,
            "remembered": item_vocabulary.decode(memory_items[rows, slots]),
            "attention": attention[rows, modes[rows], slots].astype(float),
        }
    )
    mode_names = pl.Series(READ_MODES).gather(modes)
    reads = filled_slots.group_by("row").all()
    reads = reads.with_columns(mode=pl.lit(mode_names).gather("row"))
    all_rows = pl.DataFrame({"row": np.arange(len(modes))})
    return all_rows.join(reads, on="row", how="left", maintain_order="left").select(MEMORY_EXPLANATION_SCHEMA.names())
