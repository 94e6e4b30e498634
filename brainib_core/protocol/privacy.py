"""A study's differential privacy: its settings, and what they rule out."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from brainib_core.documents import with_defaults
from brainib_core.protocol.strict import Strict, in_any_case

if TYPE_CHECKING:
    from brainib_core.protocol.study import Recipe

BINS = 8
"""Of each class's scores. Every bin gets noise, so there are few."""
SCORE_RANGE = 6.0
"""A standardised score is cut off here when its mean and spread are measured."""


class Privacy(Strict):
    """The guarantee for each subject over the whole study.

    With ``noise = "shared"`` each site adds only its share, so the guarantee rests on the others adding theirs.
    ``clip`` bounds a subject's gradient, and ``sample_rate`` is their chance of being in a round.
    """

    epsilon: float = Field(ge=0.1, le=20)
    delta: float = Field(default=1e-5, ge=1e-9, le=1e-3)
    noise: Literal["own", "shared"] = "own"
    clip: float = Field(default=0.1, ge=1e-4, le=1e3)
    sample_rate: float = Field(default=1.0, ge=0.01, le=1)

    _in_any_case = field_validator("noise", mode="before")(in_any_case)


_MAX_ROUNDS = 1_000
_UNSUITED_MODELS = {
    "brainib-paper": "its BatchNorm mixes the subjects of a batch",
    "mgin-paper": "its Box-Cox transform is fitted on all subjects together",
    "svm": "its solver needs exact gradients",
}


def with_private_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Fill in what suits a study with noise: one model, a holdout, and nothing that couples subjects."""
    given = with_defaults({"evaluate": "holdout"} | given, {"model": {"name": "linear"}})
    name = given["model"].get("name") if isinstance(given["model"], dict) else getattr(given["model"], "name", None)
    defaults: dict[str, dict[str, Any]] = {
        "folds": {"count": 5},
        "features": {"connectivity": "root", "harmonize": "pooled"},
        "selection": {"enabled": False},
        # Under noise, further steps of a linear model cost more than they gain.
        "training": {"strategy": "fedadam", "rounds": 1, "adaptivity": "tensor"} if name == "linear" else {"rounds": 5},
    }
    return with_defaults(given, defaults | ({"model": {"beta": 0.0}} if name == "brainib" else {}))


def conflicts(study: Recipe) -> list[str]:
    """Return each setting that the guarantee would not survive, with its remedy."""
    model, features, training = study.model, study.features, study.training
    if model.name in _UNSUITED_MODELS:
        return [f"{model.name} cannot be used, since {_UNSUITED_MODELS[model.name]}: choose linear, brainib or mgin"]
    found = {
        "a site's own centring makes each subject depend on the others: set features.harmonize to pooled": (
            features.harmonize != "pooled"
        ),
        "a site's slopes would make each subject depend on the others: drop features.regress": features.regress,
        "the information term compares the subjects of a batch: set model.beta to 0": getattr(model, "beta", 0),
        "inner folds would spend the budget many times over: add --no-selection": study.selection.enabled,
        "subgroups' figures would be lost in the noise: drop [subgroups]": study.subgroups,
        "each repeat would spend the budget again: drop --repeats": study.folds.repeats > 1,
        "sampled rounds are accounted for one model only: drop privacy.sample_rate, or use --evaluate holdout": (
            study.privacy and study.privacy.sample_rate < 1 and study.cross_validated
        ),
        "each subject's gradient is clipped on its own: set training.local_epochs to 0": training.local_epochs,
        "lbfgs needs exact gradients: set training.strategy to fedadam": training.strategy == "lbfgs",
        f"the accountant takes at most {_MAX_ROUNDS} rounds: lower --rounds": training.rounds > _MAX_ROUNDS,
    }
    return [reason for reason, applies in found.items() if applies]
