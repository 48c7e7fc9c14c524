"""Matches the columns of a new table to the roles and the reward rule of an existing log."""

from collections.abc import Mapping
from dataclasses import replace

from longplay.logs.io.table import SourceTable
from longplay.logs.log import ParserState
from longplay.logs.parsing.list_columns import IS_CHOSEN_COLUMN
from longplay.logs.parsing.rewards import RewardRule
from longplay.logs.schema.roles import find_standard_column


def match_role_columns(parser_state: ParserState, table: SourceTable) -> dict[str, str]:
    """Returns the column of `table` for each role in `parser_state`: by the log's name, or else by a standard name."""
    log_roles = parser_state.roles
    required_roles = ("item", "user" if "user" in log_roles else "visit")
    roles = {}
    for role, log_column in log_roles.items():
        column = table.find_column(log_column)
        if column:
            roles[role] = column
    for role, log_column in log_roles.items():
        if role in roles:
            continue
        column = find_standard_column(table, role, list(roles.values()))
        if column:
            roles[role] = column
        elif role in required_roles:
            table.require_column(log_column, f"the {role}")
    if "date" in roles and "time" not in roles:
        roles["time"] = roles.pop("date")
    if "user" in log_roles and "device" not in roles:  # new rows may lack user ids even if the log's rows did not
        column = find_standard_column(table, "device", list(roles.values()))
        if column:
            roles["device"] = column
    return roles


def add_impression_roles(parser_state: ParserState, table: SourceTable, roles: Mapping[str, str]) -> dict[str, str]:
    """Returns `roles` with the columns of `table` that off-policy evaluation uses, even if the log had none.

    If `parser_state` is for pages, no request column is added, because it would change the page boundaries.
    """
    extended_roles = dict(roles)
    for role in ("propensity", "request", "position"):
        if role in roles or (role == "request" and parser_state.position_encoder):
            continue
        column = find_standard_column(table, role)
        if column:
            extended_roles[role] = column
    return extended_roles


def adapt_reward_rule(rule: RewardRule, table: SourceTable) -> RewardRule:
    """Returns `rule` adapted to `table`, which may have a standard reward column instead of the rule's columns."""
    rule_columns = list(rule.column_weights)
    if rule.event_column:
        rule_columns.append(rule.event_column)
    if IS_CHOSEN_COLUMN not in table.frame.columns and not any(map(table.find_column, rule_columns)):
        reward_column = find_standard_column(table, "reward")
        if reward_column:
            return rule.adapt_to_reward_column(reward_column)
    if rule.event_column and rule.rating_column and not table.find_column(rule.rating_column):
        rule = replace(rule, rating_column=find_standard_column(table, "reward") or rule.rating_column)
    if rule.is_implicit and not rule.quantity_column:  # the new rows may have returns even if the log had none
        rule = replace(rule, quantity_column=find_standard_column(table, "quantity", rule_columns))
    return rule
