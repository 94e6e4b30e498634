"""Each model's settings.

Plain dataclasses, so that the models need nothing beyond torch. pydantic reads the bounds in the fields'
metadata when it validates a study.
"""

from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any, ClassVar, Literal, NamedTuple

Pooling = Literal["second-order", "sum", "mean", "max"]
Readout = Literal["flatten", "sum"]
NodeFeatures = Literal["profile", "degree", "eigenvectors"]


def _setting(default: float, **bounds: float) -> Any:
    return field(default=default, metadata=bounds)


@dataclass(frozen=True, kw_only=True)
class _Settings:
    __pydantic_config__: ClassVar[dict[str, object]] = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True, kw_only=True)
class LinearSettings(_Settings):
    """Logistic regression on the edges, or a linear support vector machine."""

    name: Literal["linear", "svm"] = "linear"
    standardize: bool = True
    prior_variance: float = _setting(2.0, gt=0)


@dataclass(frozen=True, kw_only=True)
class PaperSettings(_Settings):
    """BrainIB as published: Table III and section V-B."""

    name: Literal["brainib-paper"] = "brainib-paper"
    standardize: bool = False
    layers: int = _setting(5, ge=1, le=16)
    hidden: int = _setting(128, ge=2, le=1024)
    generator_hidden: int = _setting(16, ge=1, le=1024)
    group_size: int = _setting(2, ge=2, le=64)
    temperature: float = _setting(1.0, gt=0)
    pooling: Pooling = "second-order"
    pooled: int = _setting(32, ge=1, le=256)
    dropout: float = _setting(0.5, ge=0, lt=1)
    beta: float = _setting(1e-3, ge=0)
    weight_decay: float = _setting(1e-4, ge=0)


@dataclass(frozen=True, kw_only=True)
class BrainIBSettings(_Settings):
    """BrainIB changed so that it learns when federated."""

    name: Literal["brainib"] = "brainib"
    standardize: bool = True
    layers: int = _setting(1, ge=1, le=16)
    hidden: int = _setting(8, ge=2, le=1024)
    generator_hidden: int = _setting(4, ge=1, le=1024)
    temperature: float = _setting(1.0, gt=0)
    pooling: Pooling = "second-order"
    pooled: int = _setting(4, ge=1, le=256)
    dropout: float = _setting(0.3, ge=0, lt=1)
    beta: float = _setting(1e-3, ge=0)
    prior_variance: float = _setting(6.0, gt=0)
    graph_decay: float = _setting(20.0, ge=0)
    graph_weight: float = _setting(8.0, ge=0)
    size_variance: float = _setting(2.0, ge=0)
    modules: int = _setting(8, ge=0, le=256)
    mask: bool = True
    linear_readout: bool = True

    @property
    def parts(self) -> tuple[str, ...]:
        """The terms of the score. All but the readout are the graph branch."""
        graph = {"sizes": self.size_variance, "modules": self.modules, "messages": True}
        present = {"readout": self.linear_readout} | (graph if self.graph_weight else {})
        return tuple(name for name, setting in present.items() if setting)

    def __post_init__(self) -> None:
        if not self.parts:
            raise ValueError("without the linear readout, graph_weight must be above 0")


@dataclass(frozen=True, kw_only=True)
class MLPSettings(_Settings):
    """The baselines' readout and classifier, straight on the connection profiles."""

    name: Literal["mlp"] = "mlp"
    standardize: bool = True
    embedding: int = _setting(16, ge=1, le=1024)
    dropout: float = _setting(0.3, ge=0, lt=1)
    weight_decay: float = _setting(0.02, ge=0)


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(_Settings):
    """A plain graph network. A ``hidden`` of 0 stands for the number of regions."""

    name: Literal["gcn", "gat", "gin"]
    standardize: bool = True
    node_features: NodeFeatures = "profile"
    layers: int = _setting(2, ge=1, le=3)
    hidden: int = _setting(16, ge=0, le=1024)
    readout: Readout = "flatten"
    embedding: int = _setting(16, ge=1, le=1024)
    dropout: float = _setting(0.3, ge=0, lt=1)
    weight_decay: float = _setting(0.02, ge=0)


@dataclass(frozen=True, kw_only=True)
class MGINPaperSettings(NetworkSettings):
    """MGIN as published: section 2.4 and Table 3. It takes absolute correlations, so it cannot be standardised."""

    name: Literal["mgin-paper"] = "mgin-paper"  # type: ignore[assignment]
    standardize: Literal[False] = False
    hidden: int = _setting(0, ge=0, le=1024)
    embedding: int = _setting(100, ge=1, le=1024)
    dropout: float = _setting(0.0, ge=0, lt=1)
    weight_decay: float = _setting(0.2, ge=0)


@dataclass(frozen=True, kw_only=True)
class MGINSettings(NetworkSettings):
    """MGIN changed so that it learns when federated."""

    name: Literal["mgin"] = "mgin"  # type: ignore[assignment]
    hidden: int = _setting(8, ge=0, le=1024)
    embedding: int = _setting(8, ge=1, le=1024)
    weight_decay: float = _setting(0.2, ge=0)
    prior_variance: float = _setting(1.0, gt=0)
    size_variance: float = _setting(0.5, gt=0)
    graph_weight: float = _setting(1.0, ge=0)


@dataclass(frozen=True, kw_only=True)
class OwnSettings(_Settings):
    """A model that another package provides. Its class gets ``options`` as keyword arguments."""

    name: str = field(metadata={"pattern": r"^[A-Za-z0-9][\w.-]{0,59}$"})
    standardize: bool = True
    options: dict[str, bool | int | float | str] = field(default_factory=dict)


ModelSettings = BrainIBSettings | PaperSettings | LinearSettings | MLPSettings | NetworkSettings | OwnSettings

SETTINGS: dict[str, type[ModelSettings]] = {
    "brainib": BrainIBSettings,
    "brainib-paper": PaperSettings,
    "mgin": MGINSettings,
    "mgin-paper": MGINPaperSettings,
    "linear": LinearSettings,
    "svm": LinearSettings,
    "mlp": MLPSettings,
    **dict.fromkeys(("gcn", "gat", "gin"), NetworkSettings),
}
ENTRY_POINTS = "brainib.models"

BOX_COX_POWERS = 16
BOX_COX_TERMS = 2 + 2 * BOX_COX_POWERS
"""For each feature: a count, the logarithm, and at each power the transformed value and its square."""


class Extras(NamedTuple):
    """The numbers of a score's parts to calibrate, and of edges with pooled moments. See ``models.fitted``."""

    parts: int = 0
    edges: int = 0

    @property
    def size(self) -> int:
        """The number of values that these add to a model's state."""
        return sum(self.sizes().values())

    def sizes(self) -> dict[str, int]:
        """Return the length of each vector that these add to the end of a model's state."""
        sizes = {"gains": self.parts, "centres": self.parts, "prior": min(self.parts, 1)}
        return {name: size for name, size in (sizes | {"mean": self.edges, "spread": self.edges}).items() if size}


NO_EXTRAS = Extras()


def part_names(settings: ModelSettings) -> tuple[str, ...]:
    """Return the terms of a model's score, which the inner folds weigh."""
    return settings.parts if isinstance(settings, BrainIBSettings) else ("model",)


def has_own_mask(settings: ModelSettings) -> bool:
    """Say whether the model selects edges by itself. The others are explained by GNNExplainer."""
    return isinstance(settings, BrainIBSettings | PaperSettings | LinearSettings)


def has_box_cox(settings: ModelSettings) -> bool:
    """Say whether each job fits a Box-Cox transform before it trains."""
    return isinstance(settings, MGINPaperSettings) and settings.node_features == "profile"


def model_names() -> list[str]:
    """Return the built-in models, then those of installed packages. Nothing is imported."""
    return [*SETTINGS, *sorted(entry_points(group=ENTRY_POINTS).names - SETTINGS.keys())]
