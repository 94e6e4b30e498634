"""Several jobs' gradient passes at once. On small graphs, most of one job's time goes into calling PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from brainib_core.models.base import View, autocast
from brainib_core.training.flat import FlatModel
from brainib_core.training.local import LocalWork, Subjects

_ENTRIES_AT_ONCE = {"cpu": 600_000, "cuda": 100_000_000}
_WORTH_STACKING = 4


def jobs_at_once(batch: int, regions: Sequence[int], device: torch.device) -> int:
    """Return how many jobs to stack. It does not depend on the workers, since it changes the rounding."""
    count = _ENTRIES_AT_ONCE[device.type] // (max(batch, 1) * sum(count**2 for count in regions))
    return count if count >= _WORTH_STACKING else 1


def contributions_together(
    flat: FlatModel, states: Tensor, subjects: Subjects, decays: Tensor, work: LocalWork, noise: torch.Generator
) -> Tensor:
    """Return ``local.contribution``'s gradient pass for the parameters [J, P] of jobs that have the same subjects."""
    model, shapes = flat.model, {name: own.shape for name, own in flat.model.named_parameters()}
    sizes = [shape.numel() for shape in shapes.values()]

    def step(inputs: Sequence[View], noise: torch.Generator | None) -> list[Tensor]:
        *views, (labels, stack) = inputs

        def losses(state: Tensor) -> tuple[Tensor, Tensor]:
            parameters = {name: own.view(shapes[name]) for name, own in zip(shapes, state.split(sizes), strict=True)}
            with autocast(state, bf16=work.bf16):
                output = torch.func.functional_call(model, parameters, (views, noise))
            return model.losses(output, labels)

        stack = stack.detach().requires_grad_()
        loss, recorded = torch.vmap(losses, randomness="same")(stack)
        return [torch.autograd.grad(loss.sum(), stack)[0], recorded]

    shrink = decays * states
    penalty = (shrink * states).sum(dim=1, keepdim=True, dtype=torch.float64) / 2
    terms, count = penalty.new_zeros((len(states), 2)), max(len(subjects), 1)
    for batch in subjects.batches(work.batch_size, least=work.min_group):
        inputs = [*batch.views, (batch.labels, states)]
        gradient, recorded = flat.replays.run(("stacked", work.bf16), step, inputs, noise)
        shrink.add_(gradient, alpha=1 / count)
        terms += recorded
    return torch.cat([terms / count, penalty, shrink], dim=1)
