"""The test for an old recommender that knew more than the log."""

import numpy as np
import pytest
from user_simulator import UserSimulator

import longplay
from longplay.evaluation.long_term.targeting import measure_hidden_targeting
from longplay.evaluation.long_term.verdict import HIDDEN_TARGETING_WARNING, add_hidden_targeting
from longplay.training.data import prepare_training_data


@pytest.mark.parametrize(("policy_name", "expected"), [("random", False), ("adaptive", False), ("informed", True)])
def test_warns_only_if_the_logging_policy_knew_the_tastes(policy_name, expected):
    simulator = UserSimulator(users=1500, items=400, tags=12)
    simulator.like_probabilities **= 2
    tag_indicators = np.eye(12)[simulator.tag]
    tastes = (simulator.like_probabilities @ tag_indicators / tag_indicators.sum(0))[:, simulator.tag]
    like_counts = np.zeros((1500, 12))

    def select_items(request):
        weights = {"random": 1.0, "adaptive": 1 + 3 * like_counts[:, simulator.tag], "informed": tastes**2}
        return simulator.sample_items(request, np.broadcast_to(weights[policy_name], tastes.shape)[request.user])

    def compute_leave_logits(request):
        like_counts[request.user, simulator.tag[request.item]] += request.liked
        return np.full(len(request.user), -2.0)

    events = simulator.generate_log(compute_leave_logits, select_items)
    data = prepare_training_data(longplay.read_log(events, items=simulator.build_items_frame()))
    report = add_hidden_targeting({"next_steps": []}, measure_hidden_targeting(data, 0))
    assert (report["next_steps"] == [HIDDEN_TARGETING_WARNING]) is expected
