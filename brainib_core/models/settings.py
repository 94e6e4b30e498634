"""Each model's settings.

Plain dataclasses, so that the models need nothing beyond torch. pydantic reads the bounds in the fields'
metadata when it validates a study.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

Pooling = Literal["second-order", "sum", "mean", "max"]


def _setting(default: float, **bounds: float) -> Any:
    return field(default=default, metadata=bounds)


@dataclass(frozen=True, kw_only=True)
class _Settings:
    __pydantic_config__: ClassVar[dict[str, object]] = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True, kw_only=True)
class LinearSettings(_Settings):
    """Logistic regression on the edges. scikit-learn's ``C`` is ``prior_variance / edges``."""

    name: Literal["linear"] = "linear"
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
    prior_variance: float = _setting(2.0, gt=0)
    graph_decay: float = _setting(20.0, ge=0)
    graph_weight: float = _setting(8.0, ge=0)


ModelSettings = BrainIBSettings | PaperSettings | LinearSettings
