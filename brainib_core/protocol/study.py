"""A study: everything that the coordinator and the sites agree on before round 1."""

import hashlib
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from brainib_core.connectome.connectivity import edge_count
from brainib_core.models.settings import BrainIBSettings, ModelSettings

MAX_REGIONS = 2_000

Strategy = Literal["fedavg", "fedprox", "fedadam", "lbfgs"]


class Strict(BaseModel):
    """Immutable settings in which a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Label(Strict):
    """The names of the two classes. Each site maps its own codes to them."""

    positive: str
    negative: str


class View(Strict):
    """One scan of every subject: a task, or an atlas."""

    name: str
    regions: int = Field(ge=2, le=MAX_REGIONS)
    atlas: str | None = None


class Graphs(Strict):
    """How time series become graphs, and which scans are good enough."""

    density: float = Field(default=0.2, gt=0, le=1)
    min_volumes: int = Field(default=30, ge=3)
    max_missing_regions: float = Field(default=0.25, ge=0, lt=1)


class Training(Strict):
    """The federated optimiser. ``training_defaults`` fills in what a study leaves out."""

    strategy: Strategy
    rounds: int = Field(ge=1, le=100_000)
    local_epochs: int = Field(ge=0, le=1_000)
    batch_size: int = Field(ge=2)
    learning_rate: float = Field(gt=0)
    server_learning_rate: float = Field(gt=0)
    schedule: Literal["constant", "cosine"]
    adaptivity: Literal["weight", "tensor"]
    proximal: float = Field(ge=0)

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.strategy == "fedprox" and not (self.local_epochs and self.proximal):
            raise ValueError("fedprox needs local_epochs of 1 or more and proximal above 0")
        if self.proximal and not self.local_epochs:
            raise ValueError("proximal has no effect on a single gradient pass: set local_epochs")
        if self.strategy == "lbfgs" and self.local_epochs:
            raise ValueError("lbfgs needs gradients: set local_epochs to 0, or choose another strategy")
        return self


def training_defaults(model: str, edges: int, given: dict[str, Any]) -> dict[str, Any]:
    """Complete the training settings with values that suit the model, its size and the settings given."""
    # The strategy, the rounds, and the learning rates for local Adam, server Adam and plain descent.
    strategy, rounds, local, adam, descent = {
        "brainib-paper": ("fedavg", 300, 1e-3, 1e-3, 1e-3),
        "linear": ("lbfgs", 200, 0.02 / edges**0.5, 0.05 / edges**0.5, 4 / edges),
    }.get(model, ("fedadam", 40, 0.01, 0.03, 0.1))
    strategy = given.get("strategy", strategy)
    adaptive, averaging = strategy == "fedadam", strategy in ("fedavg", "fedprox")
    epochs = given.get("local_epochs", int(averaging))
    return {
        "strategy": strategy,
        "rounds": rounds,
        "local_epochs": epochs,
        "batch_size": 64 if model == "brainib" else 32,
        "learning_rate": local,
        "server_learning_rate": adam if adaptive else descent if averaging and not epochs else 1.0,
        "schedule": "cosine" if adaptive else "constant",
        "adaptivity": "tensor" if model == "brainib" else "weight",
        "proximal": 0.01 if strategy == "fedprox" else 0.0,
    } | given


class Protocol(Strict):
    """How sums travel."""

    fraction_bits: int = Field(default=30, ge=20, le=36)
    chunk_megabytes: float = Field(default=16.0, gt=0, le=1_024)


class Explain(Strict):
    """What is computed after training. ``perturbed_regions`` has a list for each view, counted from 1."""

    enabled: bool = True
    splits: int = Field(default=2, ge=0, le=25)
    perturbed_regions: tuple[tuple[int, ...], ...] = ()


class Recipe(Strict):
    """The parts of a study that do not depend on the data, and so can be checked before any is read."""

    version: Literal[1] = 1
    seed: int = Field(default=0, ge=0, lt=2**63)
    evaluate: Literal["loso", "none"] = "loso"
    min_group: int = Field(default=5, ge=2)
    graphs: Graphs = Graphs()
    model: Annotated[ModelSettings, Field(discriminator="name")]
    training: Training
    protocol: Protocol = Protocol()
    explain: Explain = Explain()

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        model, training = given.get("model", {}), given.get("training", {})
        if isinstance(model, dict):
            model = {"name": BrainIBSettings.name} | model
        if isinstance(training, dict):
            name = model["name"] if isinstance(model, dict) else getattr(model, "name", "")
            views = given.get("views")  # Unknown, or not yet checked, until the data have been read.
            edges = sum(edge_count(v.regions) for v in views if isinstance(v, View)) if isinstance(views, tuple) else 0
            training = training_defaults(str(name), max(edges, 1), training)
        return given | {"model": model, "training": training}

    @model_validator(mode="after")
    def _solver_suits_model(self) -> Self:
        if self.training.strategy == "lbfgs" and self.model.name != "linear":
            raise ValueError("lbfgs suits the linear model only: choose fedadam, fedavg or fedprox")
        return self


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

    def digest(self) -> str:
        """Return the hash by which requests name the study."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()
