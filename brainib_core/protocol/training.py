"""How a study trains, and how it chooses among its own settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from brainib_core.protocol.strict import Strict, unwritten

Strategy = Literal["fedavg", "fedprox", "fedadam", "lbfgs"]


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
        "brainib": ("fedadam", 24, 0.01, 0.03, 0.1),
        "mgin": ("fedadam", 40, 0.01, 0.03, 0.1),
        "brainib-paper": ("fedavg", 300, 1e-3, 1e-3, 1e-3),
        "mgin-paper": ("fedadam", 3_000, 1e-5, 1e-5, 1e-5),
        **dict.fromkeys(("linear", "svm"), ("lbfgs", 200, 0.02 / edges**0.5, 0.05 / edges**0.5, 4 / edges)),
    }.get(model, ("fedadam", 40, 1e-3, 0.01, 0.01))
    strategy = given.get("strategy", strategy)
    adaptive, averaging = strategy == "fedadam", strategy in ("fedavg", "fedprox")
    epochs = given.get("local_epochs", int(averaging))
    cached = min(32, max(8, 500_000 // edges))  # Larger batches of large graphs spend their time on fresh memory.
    return {
        "strategy": strategy,
        "rounds": rounds,
        "local_epochs": epochs,
        "batch_size": {"brainib": 64, "brainib-paper": 32, "mgin-paper": 32, "linear": 32}.get(model, cached),
        "learning_rate": local,
        "server_learning_rate": adam if adaptive else descent if averaging and not epochs else 1.0,
        "schedule": "cosine" if adaptive and model != "mgin-paper" else "constant",
        "adaptivity": "tensor" if model in ("brainib", "mgin") else "weight",
        "proximal": 0.01 if strategy == "fedprox" else 0.0,
    } | given


class Selection(Strict):
    """Whether inner folds choose among these ``strengths`` of the penalties and the rounds, and calibrate the score.

    They take the candidate that memorises least, among those whose separation is within the share ``tolerance`` of the
    best.
    """

    enabled: bool = False
    strengths: tuple[Annotated[float, Field(ge=1e-3, le=1e3)], ...] = Field(
        default=(1.0, 4.0), min_length=1, max_length=8
    )
    tolerance: float = unwritten(0.0, ge=0, le=1)

    @model_validator(mode="after")
    def _differ(self) -> Self:
        if len(set(self.strengths)) < len(self.strengths):
            raise ValueError("strengths has a value twice")
        return self
