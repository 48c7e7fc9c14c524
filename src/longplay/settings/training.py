"""`Settings`: the flat record of all training keys, derived from the registered config classes."""

from typing import Annotated, Any, Literal, Self, get_type_hints

from pydantic import Field, create_model

from longplay.settings.base import SettingsBase
from longplay.settings.reading import ReadingSettings
from longplay.settings.registry import ALGORITHMS
from longplay.settings.spec import AlgorithmConfig

# The order of the rows in `longplay settings`. A key that is not here follows these.
_KEY_ORDER = """
    width search ease_memory_mb horizon_days candidates also pessimism negatives encoder history personal actions
    discount learning_rate uncertainty_weight entropy_weight entropy_over conservatism support epsilon optimism
    no_repeat recipe warm_start cautious retrieve vote batch weight_decay dueling skips time_order activeness_weight
    read level exploration temperature minor_minutes major_minutes major_requests
""".split()  # noqa: SIM905


class CommonSettings(ReadingSettings):
    """The keys that apply to every agent."""

    rows: Literal["auto", "shown", "chosen"] = Field(
        default="auto",
        description="shown: each row is a response to an item that was shown. chosen: users chose each row's item.",
    )
    repeats: Literal["auto", "allow", "forbid"] = Field(
        default="auto",
        description="Whether consumed items are recommended again. auto: inferred from the log.",
    )
    rest_days: Annotated[float, Field(ge=0)] | Literal["auto"] = Field(
        default="auto",
        description="Days before a skipped item is recommended again. auto: 0 if users often like such items, or 30.",
    )
    effort: float = Field(default=1, gt=0, le=100, description="Multiplies every count of training steps.")


def collect_key_annotations(config_classes: list[type[AlgorithmConfig]]) -> dict[str, Any]:
    """Returns the annotation of each key that `config_classes` declare, in the order of `longplay settings`.

    Raises:
        TypeError: If two classes annotate a key differently, as one flat key cannot have two validators.
    """
    annotations: dict[str, Any] = {}
    for config_class in config_classes:
        type_hints = get_type_hints(config_class, include_extras=True)
        for key in config_class.model_fields:
            if key in CommonSettings.model_fields or annotations.setdefault(key, type_hints[key]) != type_hints[key]:
                raise TypeError(
                    f"{config_class.__name__} redefines the key {key!r}. "
                    "Rename the field, or share one annotation through longplay.settings.keys."
                )
    ordered_annotations = {key: annotations[key] for key in _KEY_ORDER if key in annotations}
    return ordered_annotations | annotations


_CONFIG_CLASSES = list(dict.fromkeys(spec.config_class for spec in ALGORITHMS.values()))
_AlgorithmKeys: Any = create_model("_AlgorithmKeys", __base__=SettingsBase, **collect_key_annotations(_CONFIG_CLASSES))


class Settings(_AlgorithmKeys, CommonSettings):
    """The common keys and every algorithm's keys. A log holds one, and a model file stores it."""

    def build_config[Config: AlgorithmConfig](self, config_class: type[Config]) -> Config:
        """Returns a `config_class` with the values that the user set, and its own defaults for the other keys."""
        values: dict[str, Any] = {}
        if self.recipe == "paper":
            values.update(config_class.paper_defaults)
        for key in self.model_fields_set & config_class.model_fields.keys():
            values[key] = getattr(self, key)
        return config_class.model_construct(**values)

    def record_config(self, config: AlgorithmConfig) -> Self:
        """Returns a copy that holds the values of `config`, for a model's file and its report.

        Defaults stay unset, so that another agent trained on the same log gets its own.
        """
        values = dict(self) | dict(config)
        return self.model_construct(self.model_fields_set, **values)
