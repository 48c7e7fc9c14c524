"""Writes a small model of one agent in the current format. Run it once for each agent whose stored classes are new:

PYTHONPATH=tests python tests/model/formats/write.py AGENT

`reranked` writes `knn` with a ranking stage, trained on the likes alone. `sequential` writes `features` with
its lists filled slot by slot. `lookahead` writes the planner for later responses, and `aftereffects`
the same on that response model.
"""

import dataclasses
import sys
from pathlib import Path

import polars as pl
from lookahead_models import build_lookahead_model
from user_simulator import UserSimulator

import longplay
from longplay.agents.base import Myopic
from longplay.agents.planner.myopic import SequentialMyopic
from longplay.model.storage.model_file import FORMAT_VERSION, HTML_REPORT_FILE, REPORT_FILE
from longplay.nets.layers import to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.scorers import exposure, fitters, ranking_network_fit
from longplay.training.data import prepare_training_data

agent_name = sys.argv[1]
simulator = UserSimulator(users=60, items=30)
events = simulator.generate_log(lambda request: -2 + 3 * request.same_tag[:, 0], visit_count=6)
# Impressions and clicks as rows of their own, so that the model keeps unmerged rows.
clicks = events.filter(pl.col("reward") > 0).with_columns(pl.col("timestamp") + 1, event=pl.lit("click"))
impressions = events.with_columns(event=pl.lit("impression"))
rows = pl.concat([impressions, clicks]).drop("reward").sort("timestamp")
log = longplay.read_log(rows[:-20], items=simulator.build_items_frame(), settings={"effort": 0.1})
fitters.MAX_DEEPFM_ITEMS = 0
exposure.MAX_METRIC_LOSS = exposure.MAX_GAIN_LOSS = 100  # so that a selected head has the exposure correction
if agent_name == "reranked":
    model = longplay.train(longplay.read_log(clicks, items=simulator.build_items_frame()), "knn")
    data = prepare_training_data(model.log)
    ranking_network_fit.MIN_NETWORK_EVENTS = 1
    head = ranking_network_fit.add_ranking_network(model.agent.head, data, data.is_liked, simulator.rng, TimeBudget())
    model = dataclasses.replace(model, agent=Myopic(head), catalogue=data.catalogue)
elif agent_name == "sequential":
    model = longplay.train(log, "features")
    model = dataclasses.replace(model, agent=SequentialMyopic(model.agent.head, to_device_float32(20), 16))
elif agent_name == "lookahead":
    model = build_lookahead_model(log, simulator.rng)
elif agent_name == "aftereffects":
    model = build_lookahead_model(log, simulator.rng, agent_name)
else:
    model = longplay.train_from(longplay.train(log, agent_name), rows[-20:])
model_directory = Path(__file__).parent / str(FORMAT_VERSION) / agent_name
model_directory.mkdir(parents=True)  # fails if it exists, because a stored model must never change
model.save(model_directory)
for file_name in (REPORT_FILE, HTML_REPORT_FILE):
    (model_directory / file_name).unlink()
model.recommend(model.users[:8], k=3).write_csv(model_directory / "lists.csv")
