"""The base class of all settings: immutable, validated, and closed to unknown keys."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from longplay.errors import InputError


class SettingsBase(BaseModel):
    """A set of `--set` keys. Each field's description is its row in `longplay settings`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def apply_overrides(self, overrides: Mapping[str, Any] | None) -> Self:
        """Returns a copy with `overrides` applied. A value may be a string, as typed after `--set`.

        Raises:
            InputError: If `overrides` has an unknown key or an invalid value.
        """
        if not isinstance(overrides, Mapping | None):
            raise InputError(f"The settings cannot be {overrides!r}. Give a dict, such as {{'effort': 2}}.")
        values = self.model_dump(exclude_unset=True)
        values.update(overrides or {})
        try:
            return self.model_validate(values)
        except ValidationError as error:
            raise InputError(self._format_validation_error(error)) from None

    @classmethod
    def _format_validation_error(cls, error: ValidationError) -> str:
        first_error = error.errors()[0]
        key = first_error["loc"][0]
        if first_error["type"] == "extra_forbidden":
            return f"Unknown setting {key!r}. Use one of: {', '.join(cls.model_fields)}."
        return f"Setting {key} cannot be {first_error['input']!r}. {first_error['msg']}; see `longplay settings`."
