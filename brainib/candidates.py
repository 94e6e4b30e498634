"""The ``[compare]`` table of a study file: which models and settings are set side by side."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from brainib.configuration import Configuration, configure
from brainib_core.documents import overlay, read_toml, validate
from brainib_core.errors import BrainibError, listed
from brainib_core.models.settings import SETTINGS
from brainib_core.protocol.features import Features
from brainib_core.protocol.strict import Strict
from brainib_core.protocol.training import Training

MAX_CANDIDATES = 100

_SPELLINGS = {"k": "group_size", "learning rate": "learning_rate", "node features": "node_features"}
_SECTIONS = (
    dict.fromkeys(Training.model_fields, "training")
    | dict.fromkeys(Features.model_fields, "features")
    | {"density": "graphs", "selection": "selection", "strengths": "selection"}
)


def _as_list(given: object) -> list[Any]:
    return given if isinstance(given, list) else [given]


class _Comparison(Strict):
    """Paths count from the study file. Each of ``models`` is a name, or a table of a name and settings."""

    scans: Annotated[list[str], BeforeValidator(_as_list)] = []
    participants: str | None = None
    models: Annotated[list[str | dict[str, Any]], BeforeValidator(_as_list)] = []
    grid: dict[str, Annotated[list[Any], BeforeValidator(_as_list), Field(min_length=1)]] = {}
    references: bool = True


class Candidate(NamedTuple):
    """One model with its settings. ``views`` are names or numbers, and none stands for all."""

    name: str
    configuration: Configuration
    views: list[str | int]


class Plan(NamedTuple):
    """What to compare, the first being the one that the others are tested against."""

    path: Path
    candidates: list[Candidate]
    scans: list[Path]
    participants: Path | None
    references: bool


def read_plan(path: Path, flags: dict[str, Any]) -> Plan:
    """Read a study file and check every candidate's settings, before anything is trained."""
    shared = read_toml(path, "study file")
    table = validate(_Comparison, shared.pop("compare", {}), f"The settings under [compare] in {path}")
    if math.prod(map(len, table.grid.values())) * max(len(table.models), 1) > 100 * MAX_CANDIDATES:
        raise BrainibError(f"The grid in {path} has more than {MAX_CANDIDATES} points. Make it smaller.")
    common = shared.pop("model", {})
    common = common if isinstance(common, dict) else {"name": common}
    models = [model if isinstance(model, dict) else {"name": model} for model in table.models]
    models = [model | {"name": str(model.get("name", "brainib")).strip()} for model in models or [_named(common)]]
    common, grid = _settings(common), _settings(table.grid)
    if unused := [key for key in (*common, *grid) if not any(_takes(model["name"], key) for model in models)]:
        names = listed(model["name"] for model in models)
        raise BrainibError(f"{listed(unused)} in {path} is no setting of {names}. See docs/settings.md.")
    points = dict(point for model in models for point in _points(model, grid))
    if not 1 < len(points) <= MAX_CANDIDATES:
        raise BrainibError(
            f"{path} must give 2 to {MAX_CANDIDATES} things to compare, and gives {len(points)}. Under [compare], set "
            'models = ["mgin", "linear"], or grid.layers = [1, 2].'
        )
    if "privacy" in shared:
        raise BrainibError(
            f"{path} has [privacy], but a comparison needs figures by site, and would spend the budget once for each "
            "model. Delete it to compare, then run the chosen model with --epsilon."
        )
    shared.setdefault("explain", False)
    if isinstance(shared.get("selection"), bool):  # As a table, so that a candidate can override it.
        shared["selection"] = {"enabled": shared["selection"]}
    candidates = [
        _candidate(name, {key: value for key, value in common.items() if _takes(own["name"], key)} | own, shared, flags)
        for name, own in points.items()
    ]
    scans = [path.parent / Path(folder).expanduser() for folder in table.scans]
    participants = path.parent / Path(table.participants).expanduser() if table.participants else None
    return Plan(path, candidates, scans, participants, table.references)


def _named(model: dict[str, Any]) -> dict[str, Any]:
    return {"name": model["name"]} if "name" in model else {}


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    return {_SPELLINGS.get(key.casefold(), key.casefold()): value for key, value in given.items() if key != "name"}


def _takes(model: str, key: str) -> bool:
    """Say whether a setting means anything to a model. One from another package may take any as an option."""
    fields = {field.name for field in dataclasses.fields(SETTINGS[model])} if model in SETTINGS else {key}
    return key in fields or key in _SECTIONS or key == "views"


def _points(model: dict[str, Any], grid: dict[str, list[Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    own = _settings(model)
    axes = {key: values for key, values in grid.items() if _takes(model["name"], key) and key not in own}
    for values in itertools.product(*axes.values()):
        settings = own | dict(zip(axes, values, strict=True))
        shown = (f"{key}={_shown(key, value)}" for key, value in settings.items())
        yield " ".join([model["name"], *shown]), settings | {"name": model["name"]}


def _shown(key: str, value: object) -> object:
    if not isinstance(value, list):
        return value
    return "+".join(map(str, value)) or ("all" if key == "views" else "none")


def _candidate(name: str, settings: dict[str, Any], shared: dict[str, Any], flags: dict[str, Any]) -> Candidate:
    views, own = settings.pop("views", []), dict[str, Any]()
    for key, value in settings.items():
        if settings["name"] in SETTINGS or key in (*_SECTIONS, "name", "standardize", "options"):
            own = overlay(own, {_SECTIONS.get(key, "model"): {"enabled" if key == "selection" else key: value}})
        else:
            own = overlay(own, {"model": {"options": {key: value}}})
    try:
        return Candidate(name, configure(overlay(shared, own), flags), _as_list(views))
    except BrainibError as error:
        raise BrainibError(f"{name}: {error}") from None
