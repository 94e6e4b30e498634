"""A study: everything that the coordinator and the sites agree on before round 1."""

import hashlib
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, SerializerFunctionWrapHandler, Tag, model_serializer, model_validator

from brainib_core.connectome.connectivity import edge_count
from brainib_core.documents import overlay, with_defaults
from brainib_core.models.settings import (
    SETTINGS,
    BrainIBSettings,
    Extras,
    LinearSettings,
    MGINPaperSettings,
    MGINSettings,
    MLPSettings,
    NetworkSettings,
    OwnSettings,
    PaperSettings,
    has_box_cox,
    has_own_mask,
    part_names,
)
from brainib_core.protocol.denoising import Denoising
from brainib_core.protocol.features import Features
from brainib_core.protocol.migration import as_version_1, from_version_1
from brainib_core.protocol.privacy import Privacy, conflicts, with_private_defaults
from brainib_core.protocol.strict import Strict, unwritten
from brainib_core.protocol.subgroups import Subgroups
from brainib_core.protocol.training import Selection, Training, training_defaults

MAX_REGIONS = 2_000


class Label(Strict):
    """The names of the two classes. Each site maps its own codes to them."""

    positive: str
    negative: str


class View(Strict):
    """One scan of every subject: a task, or an atlas.

    In a study of only some of the sites' views, ``position`` says which of those it is, counted from 1.
    """

    name: str
    regions: int = Field(ge=2, le=MAX_REGIONS)
    atlas: str | None = None
    position: int | None = unwritten(None, ge=1)


class Graphs(Strict):
    """How time series become graphs, and which scans are good enough."""

    density: float = Field(default=0.2, gt=0, le=1)
    min_volumes: int = Field(default=30, ge=3)
    max_missing_regions: float = Field(default=0.25, ge=0, lt=1)


_BRAINIB_DEFAULTS: dict[str, dict[str, Any]] = {"features": {"connectivity": "root"}, "selection": {"enabled": True}}


class Protocol(Strict):
    """How sums travel."""

    fraction_bits: int = Field(default=30, ge=20, le=36)
    chunk_megabytes: float = Field(default=16.0, gt=0, le=1_024)


class Folds(Strict):
    """How k-fold and holdout split each site's subjects. Those who share a ``group_column`` value stay together."""

    count: int = Field(default=10, ge=2, le=50)
    repeats: int = Field(default=1, ge=1, le=100)
    group_column: str | None = Field(default=None, min_length=1, max_length=100)


class GNNExplainer(Strict):
    """The weights of its loss terms, and its optimiser: MGIN's Table 6, but for the features' weights.

    At the table's, keeping 5% of the features costs more than any prediction gains, and the masks fall to 0.
    """

    prediction: float = Field(default=1.0, gt=0)
    feature_size: float = Field(default=5.0, ge=0)
    feature_entropy: float = Field(default=0.5, ge=0)
    edge_size: float = Field(default=0.0, ge=0)
    edge_entropy: float = Field(default=1_000.0, ge=0)
    epochs: int = Field(default=150, ge=1, le=10_000)
    learning_rate: float = Field(default=0.5, gt=0, le=10)


TABLE_6 = {"feature_size": 200.0, "feature_entropy": 20.0}


class Explain(Strict):
    """What is computed after training. ``perturbed_regions`` has a list for each view, counted from 1."""

    enabled: bool = True
    splits: int = Field(default=2, ge=0, le=25)
    perturbed_regions: tuple[tuple[int, ...], ...] = ()
    gnnexplainer: GNNExplainer = unwritten(GNNExplainer())


def _kind_of(model: object) -> str:
    name = model.get("name") if isinstance(model, dict) else getattr(model, "name", None)
    return SETTINGS.get(str(name), OwnSettings).__name__


_Model = Annotated[
    Annotated[BrainIBSettings, Tag("BrainIBSettings")]
    | Annotated[PaperSettings, Tag("PaperSettings")]
    | Annotated[MGINSettings, Tag("MGINSettings")]
    | Annotated[MGINPaperSettings, Tag("MGINPaperSettings")]
    | Annotated[LinearSettings, Tag("LinearSettings")]
    | Annotated[MLPSettings, Tag("MLPSettings")]
    | Annotated[NetworkSettings, Tag("NetworkSettings")]
    | Annotated[OwnSettings, Tag("OwnSettings")],
    Discriminator(_kind_of),
]


class Recipe(Strict):
    """The parts of a study that do not depend on the data, and so can be checked before any is read."""

    version: Literal[1, 2] = 2
    seed: int = Field(default=0, ge=0, lt=2**63)
    evaluate: Literal["loso", "kfold", "holdout", "none"] = "loso"
    folds: Folds = unwritten(Folds())
    subgroups: Subgroups | None = unwritten(None)
    min_group: int = Field(default=5, ge=2)
    denoising: Denoising = unwritten(Denoising())
    graphs: Graphs = Graphs()
    features: Features = Features()
    model: _Model
    training: Training
    selection: Selection = Selection()
    protocol: Protocol = Protocol()
    explain: Explain = Explain()
    privacy: Privacy | None = unwritten(None)

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        if given.get("version") == 1:
            given = from_version_1(given)
        if given.get("privacy"):
            given = with_private_defaults(given)
        model, training = given.get("model", {}), given.get("training", {})
        if isinstance(model, dict):
            model = {"name": BrainIBSettings.name} | model
            given = with_defaults(given, _BRAINIB_DEFAULTS) if model["name"] == BrainIBSettings.name else given
        if isinstance(training, dict):
            name = model["name"] if isinstance(model, dict) else getattr(model, "name", "")
            views = given.get("views")  # Unknown, or not yet checked, until the data have been read.
            edges = sum(edge_count(v.regions) for v in views if isinstance(v, View)) if isinstance(views, tuple) else 0
            training = training_defaults(str(name), max(edges, 1), training)
        explain = given.get("explain", {})
        if isinstance(model, dict) and model["name"] == "mgin-paper" and isinstance(explain, dict):
            given = given | {"explain": overlay({"gnnexplainer": TABLE_6}, explain)}
        return given | {"model": model, "training": training}

    @model_serializer(mode="wrap")
    def _as_first_stored(self, write: SerializerFunctionWrapHandler) -> Any:
        return as_version_1(write(self)) if self.version == 1 else write(self)

    @model_validator(mode="after")
    def _solver_suits_model(self) -> Self:
        if self.privacy and (reasons := conflicts(self)):
            raise ValueError(f"with differential privacy, {'; and '.join(reasons)}")
        if self.training.strategy == "lbfgs" and not isinstance(self.model, LinearSettings):
            raise ValueError("lbfgs suits the linear models only: choose fedadam, fedavg or fedprox")
        if self.model.name == "svm" and self.training.local_epochs:
            raise ValueError("svm takes single gradient passes: set training.local_epochs to 0")
        if self.features.pooled and not self.model.standardize:
            raise ValueError(f"features.harmonize = {self.features.harmonize!r} needs model.standardize = true")
        # Slopes from a whole site bias its folds' scores far below chance, and those from a few blocks would leak.
        if self.features.regress and self.in_blocks:
            raise ValueError(
                f"features.regress needs whole sites held out, and evaluate is {self.evaluate}. Drop it, or with "
                "two sites or more use loso"
            )
        if self.evaluate == "holdout" and self.folds.count < 3 and not self.privacy:
            raise ValueError("a holdout takes one fold to test and one to validate, so folds.count is 3 or more")
        return self

    @property
    def in_blocks(self) -> bool:
        """Whether each site splits its own subjects."""
        return self.evaluate in ("kfold", "holdout")

    @property
    def cross_validated(self) -> bool:
        """Whether every subject is held out once, and so can be explained by a model that never saw them."""
        return self.evaluate in ("loso", "kfold")

    @property
    def fits_transforms(self) -> bool:
        """Whether each job fits a transform of its input before it trains."""
        return has_box_cox(self.model) or self.features.pooled

    @property
    def uses_gnnexplainer(self) -> bool:
        """Whether GNNExplainer gives the subjects' masks."""
        return self.explains_subjects and not has_own_mask(self.model)

    @property
    def explains_subjects(self) -> bool:
        """Whether the sites compute explanations. A private study's come from its model alone."""
        return self.explain.enabled and not self.privacy


class Study(Recipe):
    """A complete study."""

    label: Label
    views: tuple[View, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _perturbed_regions_exist(self) -> Self:
        given = self.explain.perturbed_regions
        pairs = zip(given, self.regions, strict=False)
        if len(given) > len(self.views) or any(not 1 <= at <= count for chosen, count in pairs for at in chosen):
            raise ValueError("explain.perturbed_regions needs a list for each view, of regions that it has, from 1")
        return self

    @property
    def edges(self) -> list[int]:
        """The number of edges in each view."""
        return [edge_count(view.regions) for view in self.views]

    @property
    def regions(self) -> list[int]:
        """The number of regions in each view."""
        return [view.regions for view in self.views]

    @property
    def extras(self) -> Extras:
        """What the coordinator fits for each job, beside its weights."""
        calibrated = self.selection.enabled or bool(self.privacy)
        return Extras(len(part_names(self.model)) * calibrated, sum(self.edges) * self.features.pooled)

    @property
    def stored_views(self) -> list[int]:
        """Where each view lies in a site's store."""
        return [(view.position or at + 1) - 1 for at, view in enumerate(self.views)]

    @property
    def subgroup_names(self) -> list[str]:
        """The declared subgroups, if any."""
        return self.subgroups.names if self.subgroups else []

    def digest(self) -> str:
        """Return the hash by which requests name the study."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()
