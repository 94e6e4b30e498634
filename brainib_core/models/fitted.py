"""What the coordinator fits before a job's first round. It travels with the weights, and is not trained."""

import torch
from torch import Tensor, nn

from brainib_core.models.settings import Extras


class Fitted(nn.Module):
    """The calibration of a score's parts, and each edge's pooled mean and spread. A study may have neither.

    A calibrated score is the sum of ``gains * (parts - centres)``: a log likelihood ratio, so that 0 is the
    threshold. With ``prior`` added it is the log-odds. A ``spread`` of 0 marks an edge that says nothing.
    """

    gains: Tensor
    centres: Tensor
    prior: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self, extras: Extras) -> None:
        super().__init__()
        self.calibrates = bool(extras.parts)
        for name, size in extras.sizes().items():
            self.register_buffer(name, torch.full((size,), float(name == "gains")))

    def score(self, parts: Tensor) -> Tensor:
        """Add up the first of a score's parts, or all of them: [parts, B] -> [B]."""
        if self.calibrates:
            parts = (parts - self.centres[: len(parts), None]) * self.gains[: len(parts), None]
        return parts.sum(dim=0)

    def log_odds(self, score: float) -> float:
        """Return the log-odds of the positive class, at the training sites' prevalence."""
        return score + float(self.prior) if self.calibrates else score
