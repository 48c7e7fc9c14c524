"""The public API for custom agents and worlds. See docs/how-to/run-simulations.md and examples/."""

from longplay.agents.base import Agent, Slate, SlotBySlot, best
from longplay.state.transition import likeness
from longplay.state.types import Catalogue, State
from longplay.worlds.behaviours import generated_tastes
from longplay.worlds.leave_rules import DistanceRule, Rule, TagRule
from longplay.worlds.slate_environment import SlateEnvironment
from longplay.worlds.world import World

__all__ = [
    "Agent",
    "Catalogue",
    "DistanceRule",
    "Rule",
    "Slate",
    "SlateEnvironment",
    "SlotBySlot",
    "State",
    "TagRule",
    "World",
    "best",
    "generated_tastes",
    "likeness",
]
