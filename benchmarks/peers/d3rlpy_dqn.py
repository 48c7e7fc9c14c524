"""Times d3rlpy's double DQN on the transitions in arrays.npz, with a plain network or with DRN's."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import d3rlpy
import numpy as np
import torch
from torch import nn

EMBEDDING_WIDTH = 16
HIDDEN_WIDTH = 64


def _build_stream() -> nn.Module:
    return nn.Sequential(nn.Linear(HIDDEN_WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))


@dataclass
class DuelingEncoderFactory(d3rlpy.models.EncoderFactory):
    """The sizes of a `DuelingEncoder`."""

    item_count: int
    request_width: int
    candidate_count: int
    candidate_width: int
    history_length: int

    def create(self, observation_shape):
        return DuelingEncoder(self)

    @staticmethod
    def get_type():
        return "dueling"


class DuelingEncoder(nn.Module):
    """DRN's network. An observation is the request's features, the candidates' features, the likes and candidates."""

    def __init__(self, sizes: DuelingEncoderFactory):
        super().__init__()
        self.candidate_shape = (sizes.candidate_count, sizes.candidate_width)
        self.section_widths = [
            sizes.request_width,
            sizes.candidate_count * sizes.candidate_width,
            sizes.history_length,
            sizes.candidate_count,
        ]
        self.embeddings = nn.Embedding(sizes.item_count, EMBEDDING_WIDTH)
        self.state_layer = nn.Linear(sizes.request_width + EMBEDDING_WIDTH, HIDDEN_WIDTH)
        self.action_layer = nn.Linear(sizes.candidate_width + EMBEDDING_WIDTH, HIDDEN_WIDTH)
        self.state_to_action = nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.query_projection = nn.Linear(HIDDEN_WIDTH + EMBEDDING_WIDTH, EMBEDDING_WIDTH)
        self.value_stream = _build_stream()
        self.advantage_stream = _build_stream()

    def forward(self, observations):
        request_features, candidate_features, liked_items, candidate_items = observations.split(self.section_widths, 1)
        candidate_features = candidate_features.reshape(-1, *self.candidate_shape)
        history_embedding = self.embeddings(liked_items.long()).sum(1) / liked_items.shape[1] ** 0.5
        candidate_embeddings = self.embeddings(candidate_items.long())
        state = self.state_layer(torch.cat([request_features, history_embedding], 1)).relu()
        actions = self.action_layer(torch.cat([candidate_features, candidate_embeddings], 2))
        query = history_embedding + self.query_projection(torch.cat([state, history_embedding], 1))
        similarities = candidate_embeddings @ query[..., None]
        hidden = (self.state_to_action(state)[:, None] + actions).relu()
        advantages = (self.advantage_stream(hidden) + similarities)[..., 0]
        return self.value_stream(state) + advantages - advantages.mean(1, keepdim=True)


def main() -> None:
    """The options are `network` ("plain" or "DRN's"), `batch_size` and `transition_count`."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    arrays = dict(np.load(directory / "arrays.npz"))
    row_count, candidate_count, candidate_width = arrays["candidate_features"].shape
    item_count = len(arrays["item_vectors"])
    torch.set_num_threads(1)

    if options["network"] == "plain":
        encoder_factory = d3rlpy.models.VectorEncoderFactory([HIDDEN_WIDTH, HIDDEN_WIDTH])
        action_count = item_count
        last_liked_items = arrays["liked_items"][:, 0]
        observations = np.column_stack([arrays["item_vectors"][last_liked_items], np.zeros(row_count)])
        actions = arrays["candidate_items"][:, 0]
    else:
        encoder_factory = DuelingEncoderFactory(
            item_count=item_count,
            request_width=arrays["request_features"].shape[1],
            candidate_count=candidate_count,
            candidate_width=candidate_width,
            history_length=arrays["liked_items"].shape[1],
        )
        action_count = candidate_count
        candidate_features = arrays["candidate_features"].reshape(row_count, -1)
        observations = np.column_stack(
            [arrays["request_features"], candidate_features, arrays["liked_items"], arrays["candidate_items"]]
        )
        actions = np.zeros(row_count, int)
    dataset = d3rlpy.dataset.MDPDataset(
        observations.astype(np.float32),
        actions,
        arrays["reward"],
        arrays["is_terminal"],
        action_space=d3rlpy.ActionSpace.DISCRETE,
        action_size=action_count,
    )
    config = d3rlpy.algos.DoubleDQNConfig(batch_size=options["batch_size"], gamma=0.4, encoder_factory=encoder_factory)
    agent = config.create("cpu:0")
    step_count = options["transition_count"] // options["batch_size"]

    start_time = time.process_time()
    agent.fit(dataset, step_count, step_count, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    seconds = time.process_time() - start_time
    (directory / "result.json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
