import numpy as np

from longplay.arrays import Events, Impressions
from longplay.evaluation.policy_replay import get_static_list_actions


def test_static_list_omits_items_of_earlier_requests():
    users = np.array([0, 0, 0, 0, 1])
    unused = np.zeros(5)
    events = Events(users, np.array([7, 9, 5, 8, 7]), *[unused] * 5)
    impressions = Impressions(
        request_index=np.array([1, 2, 2, 3, 4]),
        position=np.array([0, 0, 1, 0, 0]),
        propensity=unused,
        is_marginal=False,
    )
    lists = np.array([[7, 5, 6], [7, 5, 6]])
    assert get_static_list_actions(lists, events, impressions).tolist() == [7, 5, 6, 6, 7]
