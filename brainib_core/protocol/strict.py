"""The base of all settings."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Strict(BaseModel):
    """Immutable settings in which a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def unwritten(default: object, **bounds: Any) -> Any:
    """Declare a field that is left out of the JSON while it has its default, so that stored studies keep their hash."""
    return Field(default=default, exclude_if=lambda value: value == default, **bounds)


def in_any_case(given: object) -> object:
    """Take a choice however it is capitalised or padded."""
    return given.strip().casefold() if isinstance(given, str) else given
