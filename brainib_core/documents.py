"""Reading TOML and JSON files into checked objects, with errors that a user can act on."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from brainib_core.errors import BrainibError
from brainib_core.files import is_present

MAX_DOCUMENT_BYTES = 1_000_000
_MOST_PROBLEMS, _LONGEST_PROBLEM = 30, 600
_TYPING_SLIPS = {
    r'"[^"]*\\': "Put a Windows path in single quotes, or write it with /",
    "[\u2018\u2019\u201c\u201d\u201e]": "Use straight quotes, not a word processor's",
    r"=\s*\d+,\d": "Write a decimal point, not a comma",
    r"=\s*(True|False|TRUE|FALSE)": "Write true and false in lower case",
}


def read_document(path: Path, kind: str) -> str:
    """Return the text of a small file that a user named. ``kind`` says what it should be."""
    if not (is_present(path) and path.is_file()):
        raise BrainibError(f"There is no {kind} at {path}. Check the path.")
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise BrainibError(f"{path} is larger than {MAX_DOCUMENT_BYTES:,} bytes, so it is no {kind}.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BrainibError(f"{path} is not UTF-8 text, which a {kind} must be. Save it as UTF-8.") from None


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    """Parse a TOML file."""
    text = read_document(path, kind)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = "".join(text.split("\n")[getattr(error, "lineno", 0) - 1 :][:1])
        remedy = next((advice for mark, advice in _TYPING_SLIPS.items() if re.search(mark, line)), "Correct that line")
        raise BrainibError(f"{path} is not valid TOML: {error}. {remedy}.") from None


def read_json[Model: BaseModel](model: type[Model], path: Path, kind: str) -> Model:
    """Read a file that one party wrote for another."""
    try:
        return model.model_validate_json(read_document(path, kind))
    except ValidationError:
        raise BrainibError(
            f"{path} is no {kind}, was altered, or comes from a newer version. Ask its sender for it again."
        ) from None


def read_stored[Model: BaseModel](model: type[Model], path: Path) -> Model:
    """Read a file that this program keeps for itself."""
    try:
        return model.model_validate_json(path.read_bytes())
    except ValidationError:
        raise BrainibError(f"{path} is damaged, or a newer version wrote it. Restore it, or upgrade.") from None


def validate[Model: BaseModel](model: type[Model], given: dict[str, Any], subject: str = "These settings") -> Model:
    """Check settings, reporting every mistake at once."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problems = "".join(
            f"\n  {_describe(problem)[:_LONGEST_PROBLEM]}" for problem in error.errors()[:_MOST_PROBLEMS]
        )
        raise BrainibError(f"{subject} are wrong (see docs/settings.md):{problems}") from None


def overlay(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """Merge nested settings. None in ``top`` stands for a flag that was not given."""
    merged = dict(base)
    for key, value in top.items():
        if not isinstance(value, dict):
            merged |= {} if value is None else {key: value}
        elif isinstance(merged.get(key, {}), dict):  # Otherwise validation will name the wrong type.
            merged[key] = overlay(merged.get(key, {}), value)
    return merged


def with_defaults(given: dict[str, Any], defaults: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Fill in keys of some of the tables in ``given``, and leave all else as it is."""
    return given | {
        name: own | given.get(name, {}) for name, own in defaults.items() if isinstance(given.get(name, {}), dict)
    }


def _describe(problem: Any) -> str:
    place = list(map(str, problem["loc"]))
    if place[:1] == ["model"]:
        del place[1:2]  # pydantic inserts the kind of model.
    unknown = problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
    message = "there is no such setting" if unknown else problem["msg"].removeprefix("Value error, ")
    return f"{'.'.join(place) or 'study'}: {message}"
