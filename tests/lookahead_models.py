"""A small model of the planner for later responses, whose V is random."""

import dataclasses

import jax
import numpy as np

import longplay
from longplay.agents.planner.response_planner import ResponsePlanner
from longplay.agents.planner.value_iteration import create_lookahead
from longplay.nets.layers import to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.scorers.base import FitContext
from longplay.scorers.fitters import build_scorer_fitters
from longplay.training.data import prepare_training_data


def add_noise(network, rng, scale=0.2):
    return jax.tree.map(lambda leaf: to_device_float32(leaf + rng.normal(0, scale, np.shape(leaf))), network)


def build_lookahead_model(log, rng, member_name="dynamics"):
    model = longplay.train(log, "popularity")
    data = prepare_training_data(log)
    scorer = (
        build_scorer_fitters([member_name], log.settings)[member_name]
        .fit(data, FitContext(None, rng, TimeBudget()))
        .scorer
    )
    lookahead = create_lookahead(data, member_name, scorer.features, rng)
    lookahead = dataclasses.replace(lookahead, network=add_noise(lookahead.network, rng))
    head = model.agent.head.add_member(member_name, scorer, 1)
    agent = ResponsePlanner(
        head, lookahead, to_device_float32(20), 16, ranks_by_response_model=False, assumes_skips=True
    )
    return dataclasses.replace(model, agent=agent, report=model.report | {"chosen": "planner"})
