"""Normalizes the names of columns and event types, and looks them up in columns.toml and event_types.toml."""

import re
import tomllib
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

# The roles that identify an event, and those that determine its reward.
STRUCTURAL_ROLES = (
    *("user", "item", "time", "visit", "request", "position", "propensity"),
    *("shown", "item_list", "device", "date", "bot"),
)
REWARD_ROLES = ("reward", "event", "rating", "watched", "duration", "quantity")
MULTI_COLUMN_ROLES = ("context", "feature")
COLUMN_ROLES = (*STRUCTURAL_ROLES, *REWARD_ROLES, *MULTI_COLUMN_ROLES, "tags")

# The columns of a server's log, by role. Every model reads these names, whatever its training log used.
SERVER_LOG_COLUMNS = {
    "user": "user_id",
    "item": "item_id",
    "time": "timestamp",
    "reward": "reward",
    "visit": "visit_id",
    "request": "request_id",
    "position": "position",
    "propensity": "propensity",
}
PROPENSITY_KIND_COLUMN = "propensity_kind"

SECONDS_PER_DURATION_UNIT = {
    **dict.fromkeys(("milliseconds", "millis", "ms"), 1e-3),
    **dict.fromkeys(("seconds", "secs", "sec", "s"), 1),
    **dict.fromkeys(("minutes", "mins", "min"), 60),
}
ZERO_REWARD_KINDS = ("impression", "skip", "return", "dislike")  # the event kinds whose default weight is 0


def load_package_toml(file_name: str) -> dict[str, Any]:
    """Parses the TOML file `file_name` in this package."""
    return tomllib.loads(files(__package__).joinpath(file_name).read_text())


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Removes case, spaces and punctuation from `name`, so that `User ID`, `userId` and `user_id` are equal."""
    if not any(map(str.isalpha, name)):
        return name.strip().removesuffix(".0")  # a numeric code, whose sign and decimal point are significant
    name = re.sub(r"#$", "no", name)  # `Item #` is a line number, and must differ from `Item`
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name).casefold()  # RecBole appends a type to each name


def get_name_keys(name: str) -> set[str]:
    """Returns the normalized forms of the column `name`: whole, without a prefix, and without a bracketed suffix.

    `properties.sku` also has the key `sku`, and `Watch time (s)` has `watchtime`.
    """
    without_prefix = name.rpartition(".")[2]
    without_suffix = re.sub(r"\s*[(\[].*[)\]]$", "", name)
    return {normalize_name(name), normalize_name(without_prefix), normalize_name(without_suffix)} - {""}


def split_name_words(name: str) -> list[str]:
    """Returns the lower-case words of `name`, which may be in snake case, camel case or prose."""
    spaced_name = re.sub(r"([a-z])([A-Z])", r"\1 \2", name)
    return re.findall(r"[a-z]+", spaced_name.lower())


# Column names


def _expand_tier(tier: str) -> frozenset[str]:
    """Returns the normalized names in a `tier` of columns.toml, with every substitution for `{unit}`."""
    units = ("", *SECONDS_PER_DURATION_UNIT)
    return frozenset(normalize_name(name.format(unit=unit)) for name in tier.split() for unit in units)


_COLUMNS_CONFIG = load_package_toml("columns.toml")
STANDARD_NAMES_BY_ROLE = {role: tuple(map(_expand_tier, tiers)) for role, tiers in _COLUMNS_CONFIG["names"].items()}
USER_COLUMN_NAMES = {kind: _expand_tier(names) for kind, names in _COLUMNS_CONFIG["user_columns"].items()}
INFERRED_ROLES = tuple(_COLUMNS_CONFIG["inferred"])


def get_standard_names(*roles: str) -> frozenset[str]:
    """Returns the normalized standard column names of `roles`, from all tiers."""
    return frozenset().union(*(tier for role in roles for tier in STANDARD_NAMES_BY_ROLE[role]))


STANDARD_COLUMN_NAMES = get_standard_names(*STANDARD_NAMES_BY_ROLE)


def _matches_pattern(name: str, pattern: str) -> bool:
    snake_case_name = "_".join(split_name_words(name))
    return bool(re.search(pattern, snake_case_name, re.VERBOSE))


def has_name_pattern(name: str, pattern_key: str) -> bool:
    """Returns whether the column `name` matches the pattern `pattern_key` of columns.toml, such as "outcome"."""
    return _matches_pattern(name, _COLUMNS_CONFIG["patterns"][pattern_key])


def list_inferred_names(names: Iterable[str], role: str) -> list[str]:
    """Returns the column `names` that match a pattern of `role` in columns.toml, in order of priority."""
    role_config = _COLUMNS_CONFIG["inferred"][role]
    candidates = list(names)
    if "exclude_pattern" in role_config:
        candidates = [name for name in candidates if not _matches_pattern(name, role_config["exclude_pattern"])]
    matches = [name for pattern in role_config["patterns"] for name in candidates if _matches_pattern(name, pattern)]
    return list(dict.fromkeys(matches))


# Event types


class _EventKind(NamedTuple):
    """A `[[kind]]` entry of event_types.toml."""

    name: str
    normalized_names: set[str]
    stemmed_phrases: list[str]
    exclude_words: set[str]


def _stem_phrase(phrase: str) -> str:
    """Returns the stems of the words of `phrase`, enclosed in spaces: `Skipped` and `skips` both give ` skip `."""
    stems = []
    for word in split_name_words(phrase):
        stem = re.sub(r"(?<=..)(ing|ed|s)$", "", word)
        stems.append(re.sub(r"e$|(.)\1$", r"\1", stem))  # drops a final e, or undoubles the final letter
    return f" {' '.join(stems)} "


def _parse_event_kind(entry: dict[str, str]) -> _EventKind:
    return _EventKind(
        name=entry["name"],
        normalized_names=set(map(normalize_name, entry.get("names", "").split())),
        stemmed_phrases=list(map(_stem_phrase, entry.get("phrases", "").split())),
        exclude_words=set(entry.get("exclude_words", "").split()),
    )


_EVENT_TYPES_CONFIG = load_package_toml("event_types.toml")
_EVENT_KINDS = [_parse_event_kind(entry) for entry in _EVENT_TYPES_CONFIG["kind"]]
_IGNORED_TYPES = set(map(normalize_name, _EVENT_TYPES_CONFIG["ignored"].split()))
_ZERO_REWARD_PHRASES = [
    normalize_name(phrase)
    for entry in _EVENT_TYPES_CONFIG["kind"]
    if entry["name"] in ZERO_REWARD_KINDS
    for phrase in entry.get("phrases", "").split()
]


@lru_cache(maxsize=4096)
def get_event_kind(event_type: str) -> str | None:
    """Returns the kind that event_types.toml gives `event_type`, or None if it matches none."""
    event_type = unicodedata.normalize("NFKC", event_type)
    normalized_type = normalize_name(event_type)
    for kind in _EVENT_KINDS:
        if normalized_type in kind.normalized_names:
            return kind.name

    words = split_name_words(event_type)
    stemmed_type = _stem_phrase(event_type)
    for kind in _EVENT_KINDS:
        if kind.exclude_words.isdisjoint(words) and any(phrase in stemmed_type for phrase in kind.stemmed_phrases):
            return kind.name
    return None


def is_known_event_type(event_type: str) -> bool:
    """Returns whether `event_type` has a kind, positive or not. A typo such as `impresion` has none."""
    return get_event_kind(event_type) is not None


def is_ignored_event_type(event_type: str) -> bool:
    """Returns whether `event_type` is not a user's response, or is a typo of a zero-reward type, as `impresion` is."""
    if is_known_event_type(event_type):
        return False
    normalized_type = normalize_name(event_type)
    if normalized_type in _IGNORED_TYPES:
        return True
    return bool(get_close_matches(normalized_type, _ZERO_REWARD_PHRASES, cutoff=0.85))
