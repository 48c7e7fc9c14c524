"""The construction of a world from a reward matrix."""

from worlds.sample_worlds import REWARDS, TAGS

from longplay.worlds.leave_rules import NeverLeaveRule
from longplay.worlds.world import World


def test_maximum_reward_is_a_like_when_it_equals_median():
    world = World.of(REWARDS > 1, TAGS, NeverLeaveRule())
    assert world.like_threshold == 0
