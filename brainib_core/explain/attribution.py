"""How much each edge drives a model's predictions, and each subject's subgraph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from brainib_core.models.base import MaskedModel, Model, View
from brainib_core.training.local import Subjects


def keeping(model: Model, views: Sequence[View], keep: Tensor, edges: Sequence[int]) -> list[View]:
    """Scale the edges of all views, which have ``edges`` each, by ``keep`` [B or 1, all edges]."""
    return [model.keeping(view, part) for view, part in zip(views, keep.split(list(edges), dim=1), strict=True)]


def contributions(model: Model, subjects: Subjects, edges: Sequence[int]) -> Tensor:
    """Return what each edge adds to each subject's log-odds, to first order: [subjects, all edges].

    It is the derivative by a factor that scales the edge wherever the model sees it. For a linear model that is
    the weight times the value, exactly.
    """

    def added(batch: Subjects) -> Tensor:
        keep = batch.labels.new_ones((len(batch), sum(edges))).requires_grad_()
        return torch.autograd.grad(model(keeping(model, batch.views, keep, edges)).logits.sum(), keep)[0]

    return subjects.each(added)


def importance(added: Tensor) -> Tensor:
    """Return the mean size of each edge's contribution, around its mean.

    What an edge adds to everyone alike, as one that is merely strong does, tells nobody apart.
    """
    return (added - added.mean(dim=0)).abs_().mean(dim=0, dtype=torch.float64)


def push(added: Tensor, standardized: Tensor) -> Tensor:
    """Return the importance with a sign: positive where a higher value raises the log-odds, near 0 if both ways do."""
    return (added - added.mean(dim=0)).mul_(standardized.sign()).mean(dim=0, dtype=torch.float64)


@torch.no_grad()
def masks(model: Model, subjects: Subjects) -> Tensor:
    """Return each subject's mask: [subjects, all edges]."""
    assert isinstance(model, MaskedModel)
    return subjects.each(lambda batch: torch.cat(model.masks(batch.views), dim=1))


def subgraphs(mask: Tensor, standardized: Tensor) -> Tensor:
    """Weigh the mask by how strong each edge is for this subject, as a normal percentile of their site's values.

    The graph's own edges would not do: its strongest fifth is nearly the same in everyone, and hides the weak edges.
    """
    percentile: Tensor = torch.special.ndtr(standardized)
    return percentile.mul_(mask)
