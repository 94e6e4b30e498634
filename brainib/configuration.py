"""A study's settings: a preset, then a study file, then the flags, each overriding the one before."""

import dataclasses
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import tomli_w
from pydantic import BeforeValidator, field_validator

from brainib_client.layout import Layout
from brainib_client.table import column_key, value_key
from brainib_core.connectome.regions import atlas_name
from brainib_core.documents import overlay, read_toml, validate
from brainib_core.errors import BrainibError, listed
from brainib_core.protocol.study import Label, Recipe, Strict, Study, View


def _as_codes(given: object) -> list[str]:
    """Take 1, "1,2" and [1, 2] alike."""
    items = given if isinstance(given, list | tuple) else str(given).split(",")
    return [str(item).strip() for item in items]


Codes = Annotated[tuple[str, ...], BeforeValidator(_as_codes)]


class ClassCodes(Strict):
    """The label column's values for each class, and those whose subjects are left out."""

    positive: Codes = ()
    negative: Codes = ()
    ignore: Codes = ()


class Reading(Strict):
    """How to read a table and its scans."""

    preset: str | None = None
    id_column: str | None = None
    site_column: str | None = None
    label: str | None = None
    atlas: str | None = None
    layout: Layout | None = None
    merge_sites: dict[str, str] = {}
    class_names: dict[str, dict[str, str]] = {}
    atlas_by_file_name: dict[str, str] = {}
    covariates: dict[Literal["age", "sex", "motion"], str] = {}

    @field_validator("atlas")
    @classmethod
    def _known_atlas(cls, name: str | None) -> str | None:
        return name and atlas_name(name)

    def names_of_codes(self, column: str) -> dict[str, str]:
        """Return the class that each code of a column stands for, the positive one first."""
        tables = {column_key(name): names for name, names in self.class_names.items()}
        return {value_key(code): name for code, name in tables.get(column_key(column), {}).items()}


class DataSettings(Reading, ClassCodes):
    """A simulation's ``[data]``: what each hospital would say in its own site file."""

    site_codes: dict[str, ClassCodes] = {}


class _StudyFile(Recipe):
    data: DataSettings = DataSettings()
    label: Label | None = None
    views: tuple[View, ...] = ()


class Configuration(NamedTuple):
    """Checked settings, to be completed from the data. ``recipe`` has only what the user gave."""

    recipe: dict[str, Any]
    data: DataSettings
    label: Label | None
    views: tuple[View, ...]


def configure(study: Path | None, flags: dict[str, Any]) -> Configuration:
    """Combine and check the settings, reporting every mistake at once.

    ``flags`` is shaped like a study file, with None for a flag that was not given.
    """
    given = read_toml(study, "study file") if study else {}
    in_file, flagged = given.get("model"), flags["model"]["name"]
    if isinstance(in_file, str):  # model = "linear" for [model] name = "linear"
        in_file = given["model"] = {"name": in_file}
    if isinstance(given.get("explain"), bool):  # explain = false for [explain] enabled = false
        given["explain"] = {"enabled": given["explain"]}
    if flagged and isinstance(in_file, dict) and in_file.get("name", flagged) != flagged:
        raise BrainibError(f"{study} has the settings of {in_file['name']}, but --model is {flagged}. Drop one.")
    if any(flags["data"].get(name) is not None for name in ("label", "positive", "negative")) and "views" in given:
        given.pop("label", None)  # A run's study.toml names the classes of its own mapping, not of this one.
    given = overlay(given, flags)
    parsed = validate(_StudyFile, given | {"data": with_preset(given["data"])})
    recipe = {name: value for name, value in given.items() if name in Recipe.model_fields}
    return Configuration(recipe, parsed.data, parsed.label, parsed.views)


def study_toml(study: Study, data: DataSettings | None = None) -> str:
    """Write every setting of a run, in a form that ``--study`` takes back."""
    settings = study.model_dump(exclude_none=True) | {"model": dataclasses.asdict(study.model)}
    return tomli_w.dumps(settings | ({"data": data.model_dump(exclude_defaults=True)} if data else {}))


def with_preset(data: object) -> object:
    """Put a ``[data]`` table on top of the preset that it names."""
    return overlay(_preset(str(data["preset"])), data) if isinstance(data, dict) and data.get("preset") else data


def _preset(name: str) -> dict[str, Any]:
    presets = {file.name.removesuffix(".toml"): file for file in files("brainib").joinpath("presets").iterdir()}
    if name.casefold() not in presets:
        raise BrainibError(f"Unknown preset {name!r}. Choose {listed(sorted(presets))}, or name the columns.")
    return tomllib.loads(presets[name.casefold()].read_text(encoding="utf-8"))
