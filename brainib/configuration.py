"""A study's settings: a preset, then a study file, then the flags, each overriding the one before."""

import dataclasses
import re
import tomllib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, ValidationInfo, field_validator

from brainib_client.finding.views import Choice
from brainib_client.images.sidecars import LONGEST, SHORTEST
from brainib_client.layout import Layout
from brainib_client.matrices import Values
from brainib_client.table import column_key, value_key
from brainib_core.connectome.regions import atlas_name
from brainib_core.documents import overlay, read_toml, validate
from brainib_core.errors import BrainibError, listed
from brainib_core.models.settings import SETTINGS, ModelSettings, model_names
from brainib_core.protocol.denoising import Denoising
from brainib_core.protocol.strict import Strict
from brainib_core.protocol.study import Label, Recipe, Study, View


def _as_codes(given: object) -> list[str]:
    """Take 1, "1,2" and [1, 2] alike."""
    items = given if isinstance(given, list | tuple) else str(given).split(",")
    return [str(item).strip() for item in items]


def _joined(given: object) -> object:
    return ",".join(_as_codes(given)) if isinstance(given, list | tuple | Path) else given


def _rising(columns: tuple[int, int]) -> tuple[int, int]:
    if columns[0] >= columns[1]:
        raise ValueError("give the first column, then the last")
    return columns


def is_atlas_file(name: str) -> bool:
    """Tell the path of a label image or of a table of coordinates from an atlas's name."""
    return name.casefold().endswith((".nii", ".nii.gz", ".csv", ".tsv", ".txt", ".xlsx"))


Codes = Annotated[tuple[str, ...], BeforeValidator(_as_codes)]
Texts = Annotated[tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
_Seconds = Annotated[float, Field(ge=SHORTEST, le=LONGEST)]
_XCPD_ATLAS = re.compile(r"seg-\w+|gordon|glasser|tian|hcp|4s\d+parcels|schaefer\d+\w*", re.IGNORECASE)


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
    group_column: str | None = None
    region_columns: dict[str, Annotated[tuple[PositiveInt, PositiveInt], AfterValidator(_rising)]] = {}
    atlas: Annotated[str | None, BeforeValidator(_joined)] = None
    layout: Layout | None = None
    values: Values | None = None
    merge_sites: dict[str, str] = {}
    class_names: dict[str, dict[str, str]] = {}
    atlas_by_file_name: dict[str, str] = {}
    covariates: dict[Literal["age", "sex", "motion"], str] = {}
    columns: dict[str, str] = {}
    files: Texts = ()
    tasks: Codes = ()
    raw: bool = False
    repetition_time: _Seconds | dict[str, _Seconds] | None = None
    sheets: Texts = ()
    id_pattern: str | None = Field(default=None, max_length=200)
    one_site: bool = False
    ignore_others: Texts = ()

    @field_validator("atlas")
    @classmethod
    def _known_atlas(cls, given: str | None, info: ValidationInfo) -> str | None:
        """Take one atlas or several, as in ``aal116,none``."""
        own = {column_key(name): name for name in info.data.get("region_columns", {})} | {"none": "none"}

        def known(name: str) -> str:
            if is_atlas_file(name) or _XCPD_ATLAS.fullmatch(name):
                return name
            return own.get(column_key(name)) or atlas_name(name)

        parts = given.split(",") if given else []
        return ",".join(known(part.strip()) for part in parts) or None

    @field_validator("id_pattern")
    @classmethod
    def _has_named_parts(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and not re.compile(pattern).groupindex:
                raise ValueError("name the parts that become columns, as in (?P<site>S\\d+)")
        except re.PatternError as error:
            raise ValueError(f"it is no regular expression: {error}") from None
        return pattern

    @property
    def atlases(self) -> list[str | None]:
        """The atlases that were named, with None for regions that are only numbered."""
        return [None if name == "none" else name for name in (self.atlas or "none").split(",")]

    @property
    def atlas_files(self) -> list[str]:
        """Those of the atlases that are files."""
        return [atlas for atlas in self.atlases if atlas and is_atlas_file(atlas)]

    def atlas_for_each(self, views: int) -> list[str | None]:
        """Return each view's atlas, of which one or as many were named."""
        if len(atlases := self.atlases) not in (1, views):
            raise BrainibError(f"--atlas names {len(atlases)} atlases for {views} views. Give one, or one for each.")
        return atlases * (views // len(atlases))

    @property
    def choice(self) -> Choice:
        """Which of a folder's files to take."""
        return Choice(self.files, self.tasks, self.raw, every_task=not self.preset)

    def columns_of(self, atlas: str | None) -> tuple[int, int] | None:
        """Return where an atlas lies in files that hold several."""
        return self.region_columns.get(atlas or "")

    def repetition_time_at(self, site: str) -> float | None:
        """Return the repetition time that was given for a site's scans."""
        if isinstance(given := self.repetition_time, dict):
            return {value_key(name): seconds for name, seconds in given.items()}.get(value_key(site))
        return given

    def ignores_others(self, column: str) -> bool:
        """Say whether a label's values that belong to neither class are left out, rather than refused."""
        return column_key(column) in map(column_key, self.ignore_others)

    def classes_of(self, column: str) -> list[str]:
        """Return the classes that a column's codes stand for, the positive one first."""
        return list(dict.fromkeys(self.names_of_codes(column).values()))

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

    @field_validator("model")
    @classmethod
    def _installed(cls, model: ModelSettings) -> ModelSettings:
        if model.name not in SETTINGS and model.name not in model_names():
            raise ValueError(f"{model.name!r} is not one of {listed(model_names(), 40)}")
        return model


class Configuration(NamedTuple):
    """Checked settings, to be completed from the data. ``recipe`` has only what the user gave."""

    recipe: dict[str, Any]
    data: DataSettings
    label: Label | None
    views: tuple[View, ...]

    @property
    def denoising(self) -> Denoising:
        """The recipe for images."""
        return Denoising.model_validate(self.recipe.get("denoising", {}))


def study_flags(
    model: str | None,
    evaluate: str | None,
    folds: int | None,
    repeats: int | None,
    group_column: str | None,
    rounds: int | None,
    seed: int | None,
    explain: bool | None,
    denoise: str | None = None,
    harmonize: str | None = None,
    regress: str | Sequence[str] | None = None,
    selection: bool | None = None,
) -> dict[str, Any]:
    """Shape the options that a simulation and a deployment share like a study file."""
    return {
        "seed": seed,
        "evaluate": evaluate,
        "folds": {"count": folds, "repeats": repeats, "group_column": group_column},
        "features": {"harmonize": harmonize, "regress": regress},
        "model": {"name": model},
        "training": {"rounds": rounds},
        "selection": {"enabled": selection},
        "explain": {"enabled": explain},
        "denoising": {"recipe": denoise},
    }


def privacy_flags(epsilon: float | None, delta: float | None, noise: str | None) -> dict[str, Any]:
    """Shape these options like a study file. Without any, there is no such table."""
    given = {"epsilon": epsilon, "delta": delta, "noise": noise}
    return {"privacy": given} if any(value is not None for value in given.values()) else {}


def configure(study: Path | dict[str, Any] | None, flags: dict[str, Any]) -> Configuration:
    """Combine and check the settings, reporting every mistake at once.

    ``flags`` is shaped like a study file, with None for a flag that was not given.
    """
    given = read_toml(study, "study file") if isinstance(study, Path) else dict(study or {})
    if "compare" in given:
        raise BrainibError(f"{study} lists models to compare. Run `brainib compare` on it, or delete its [compare].")
    in_file, flagged = given.get("model"), flags["model"]["name"]
    if isinstance(in_file, str):  # model = "linear" for [model] name = "linear"
        in_file = given["model"] = {"name": in_file}
    if type(given.get("folds")) is int:  # folds = 5 for [folds] count = 5
        given["folds"] = {"count": given["folds"]}
    for name in ("explain", "selection"):
        if isinstance(given.get(name), bool):  # explain = false for [explain] enabled = false
            given[name] = {"enabled": given[name]}
    if isinstance(given.get("denoising"), str):  # denoising = "mgin" for [denoising] recipe = "mgin"
        given["denoising"] = {"recipe": given["denoising"]}
    if flags.get("denoising", {}).get("recipe") and "views" in given:
        given.pop("denoising", None)  # A run's study.toml spells every step out, which would override the flag.
    if flagged and isinstance(in_file, dict) and in_file.get("name", flagged) != flagged:
        raise BrainibError(f"{study} has the settings of {in_file['name']}, but --model is {flagged}. Drop one.")
    if any(flags["data"].get(name) is not None for name in ("label", "positive", "negative")) and "views" in given:
        given.pop("label", None)  # A run's study.toml names the classes of its own mapping, not of this one.
    given = overlay(given, flags)
    if "privacy" in flags and isinstance(given["privacy"], dict) and "epsilon" not in given["privacy"]:
        raise BrainibError("--delta and --noise need --epsilon.")
    if isinstance(folds := given.get("folds"), dict) and folds.keys() & {"count", "repeats"} and "privacy" not in given:
        given.setdefault("evaluate", "kfold")
    parsed = validate(_StudyFile, given | {"data": with_preset(given["data"])})
    if not parsed.in_blocks and any(flags.get("folds", {}).get(name) for name in ("count", "repeats")):
        raise BrainibError(f"--folds and --repeats need --evaluate kfold or holdout, and it is {parsed.evaluate}.")
    recipe = {name: value for name, value in given.items() if name in Recipe.model_fields}
    return Configuration(recipe, parsed.data, parsed.label, parsed.views)


def study_toml(study: Study, data: DataSettings | None = None) -> str:
    """Write every setting of a run, in a form that ``--study`` takes back."""
    settings = study.model_dump(exclude_none=True) | {"model": dataclasses.asdict(study.model)}
    settings["denoising"] = study.denoising.model_dump()
    if study.in_blocks:
        settings["folds"] = study.folds.model_dump(exclude_none=True)
    if study.uses_gnnexplainer:
        settings["explain"]["gnnexplainer"] = study.explain.gnnexplainer.model_dump()
    return tomli_w.dumps(settings | ({"data": data.model_dump(exclude_defaults=True)} if data else {}))


def chosen_views(views: Sequence[View], wanted: Sequence[str | int]) -> tuple[View, ...]:
    """Keep some of the sites' views, each given by its name or its number from 1."""
    places = {value_key(view.name): at for at, view in enumerate(views, start=1)}
    places |= {str(at): at for at in range(1, len(views) + 1)}
    chosen = sorted({places.get(value_key(str(name)), 0) for name in wanted})
    if not (chosen and chosen[0]):
        raise BrainibError(f"There are no views {listed(wanted)}. Choose among {listed(view.name for view in views)}.")
    if len(chosen) == len(views):
        return tuple(views)
    return tuple(views[at - 1].model_copy(update={"position": at}) for at in chosen)


def with_preset(data: object) -> object:
    """Put a ``[data]`` table on top of the preset that it names."""
    return overlay(_preset(str(data["preset"])), data) if isinstance(data, dict) and data.get("preset") else data


def _preset(name: str) -> dict[str, Any]:
    presets = {file.name.removesuffix(".toml"): file for file in files("brainib").joinpath("presets").iterdir()}
    if name.casefold() not in presets:
        raise BrainibError(f"Unknown preset {name!r}. Choose {listed(sorted(presets))}, or name the columns.")
    return tomllib.loads(presets[name.casefold()].read_text(encoding="utf-8"))
