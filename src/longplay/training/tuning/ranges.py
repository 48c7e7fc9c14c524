"""The search space of `tune`: the keys that it varies, and the values that each may take."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from longplay.errors import InputError
from longplay.settings import ReadingSettings, Settings, get_agent_spec
from longplay.settings.listing import list_agent_keys

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

LOG_READING_KEYS = (*ReadingSettings.model_fields, "rows")  # not tunable, because they change what is measured


class NumericRange(NamedTuple):
    """The numbers from `low` to `high` inclusive."""

    low: float
    high: float
    step: int | None  # None for real numbers

    def build_distribution(self) -> BaseDistribution:
        """Returns an Optuna distribution, which is log-uniform if `high` is at least ten times a positive `low`."""
        from optuna.distributions import FloatDistribution, IntDistribution

        is_log_scale = 0 < 10 * self.low <= self.high
        if self.step is None:
            return FloatDistribution(self.low, self.high, log=is_log_scale)
        return IntDistribution(int(self.low), int(self.high), log=is_log_scale and self.step == 1, step=self.step)

    def has_value(self, value: Any) -> bool:
        """Returns whether `value` is a number in the range."""
        return not isinstance(value, str) and self.low <= value <= self.high

    def round_value(self, value: float) -> float:
        """Rounds a real `value` to three significant digits within the range, so that it is short enough to type."""
        if self.step:
            return value
        rounded_value = float(f"{value:.3g}")
        return min(max(rounded_value, self.low), self.high)


class CategoricalRange(NamedTuple):
    """An explicit list of values."""

    values: tuple[Any, ...]

    def build_distribution(self) -> BaseDistribution:
        """Returns an Optuna distribution over `values`."""
        from optuna.distributions import CategoricalDistribution

        return CategoricalDistribution(self.values)

    def has_value(self, value: Any) -> bool:
        """Returns whether `value` is one of `values`."""
        return value in self.values

    def round_value(self, value: Any) -> Any:
        """Returns `value` unchanged."""
        return value


SearchSpace = dict[str, NumericRange | CategoricalRange]


def get_setting_value(settings: Settings, key: str) -> Any:
    """Returns the value of `key` in `settings` as a scalar, which `--set`, JSON and Optuna all accept."""
    value = getattr(settings, key)
    return ",".join(value) if isinstance(value, tuple) else value


def build_search_space(agent: str, settings: Settings, ranges: Mapping[str, Any] | None) -> SearchSpace:
    """Returns the range of each key to search, in alphabetical order.

    Args:
        agent: The name of the agent to tune.
        settings: The keys that are set here stay fixed.
        ranges: A list of values, "A,B,C" or "LOW..HIGH" by key. Without any, the agent's registered ones are used.

    Raises:
        InputError: If a range is invalid, its key cannot be tuned, or no key is left to search.
    """
    if not isinstance(ranges, Mapping | None):
        raise InputError(f"The ranges cannot be {ranges!r}. Give a dict, such as {{'width': [32, 64]}}.")
    if ranges:
        _validate_range_keys(agent, settings, ranges)
    else:
        default_ranges = get_agent_spec(agent).search_space
        ranges = {key: default_ranges[key] for key in default_ranges.keys() - settings.model_fields_set}
    if not ranges:
        raise InputError(
            f"Agent {agent} has no setting left to search. Choose another --agent, or give --range KEY=VALUES."
        )
    return {key: _parse_range(key, ranges[key]) for key in sorted(ranges)}


def _validate_range_keys(agent: str, settings: Settings, ranges: Mapping[str, Any]) -> None:
    tunable_keys = [key for key in list_agent_keys(agent) if key not in LOG_READING_KEYS]
    for key in ranges:
        if key not in tunable_keys:
            raise InputError(f"Setting {key!r} cannot be tuned for {agent}. Use one of: {', '.join(tunable_keys)}.")
        if key in settings.model_fields_set:
            raise InputError(f"Setting {key} has both a value and a range. Keep one.")


def _parse_range(key: str, range_argument: Any) -> NumericRange | CategoricalRange:
    if isinstance(range_argument, str) and ".." in range_argument:
        return _parse_numeric_range(key, range_argument)
    values = range_argument.split(",") if isinstance(range_argument, str) else range_argument
    if not isinstance(values, list | tuple | range) or not values:
        raise InputError(f"The range of {key} cannot be {range_argument!r}. Give 'LOW..HIGH', or a list of values.")
    unique_values = dict.fromkeys(_parse_value(key, value) for value in values)
    return CategoricalRange(tuple(unique_values))


def _parse_numeric_range(key: str, range_text: str) -> NumericRange:
    low_text, high_text = range_text.split("..", 1)
    low = _parse_value(key, low_text)
    high = _parse_value(key, high_text)
    is_numeric = {type(low), type(high)} <= {int, float}  # `isinstance` would accept booleans
    if not is_numeric or low >= high:
        raise InputError(f"The range of {key} cannot be {range_text!r}. Give LOW..HIGH in rising numbers, or A,B,C.")
    if isinstance(low, float):
        return NumericRange(low, high, step=None)
    key_schema = Settings.model_json_schema()["properties"][key]
    return NumericRange(low, high, step=key_schema.get("multipleOf", 1))


def _parse_value(key: str, value: Any) -> Any:
    return get_setting_value(Settings().apply_overrides({key: value}), key)
