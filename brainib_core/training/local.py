"""One job's work on one site's subjects."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from brainib_core.models.base import View
from brainib_core.training.flat import FlatModel
from brainib_core.training.memory import Room

SCORING_BATCH = 32


class _Scoring(threading.local):
    def __init__(self) -> None:
        self.room = Room(SCORING_BATCH)


_SCORING = _Scoring()


@dataclass(frozen=True)
class Subjects:
    """Prepared views and 0/1 labels, on the device where they stay.

    With ``build``, which takes some of their rows, a batch's views are made when it is needed: a copy of the
    features for each fold would not fit in memory.
    """

    views: Sequence[View]
    labels: Tensor
    build: Callable[[Tensor | slice], Sequence[View]] | None = None

    def take(self, rows: Tensor | slice) -> "Subjects":
        """Return some of the subjects, with their views built."""
        views = self.build(rows) if self.build else [tuple(tensor[rows] for tensor in view) for view in self.views]
        return Subjects(views, self.labels[rows])

    def __len__(self) -> int:
        return len(self.labels)

    def batches(self, size: int, noise: torch.Generator | None = None, least: int = 1) -> Iterator["Subjects"]:
        """Yield batches of at most ``size``, as equal as possible, or larger ones where one would fall below ``least``.

        They are shuffled by ``noise``. Without it they are slices, which copy nothing.
        """
        count = min(-(-len(self) // size), max(len(self) // least, 1))
        if count < 2:
            yield from map(self.take, [slice(None)] * count)
            return
        order = None if noise is None else torch.randperm(len(self), generator=noise, device=noise.device)
        for start, stop in itertools.pairwise(len(self) * index // count for index in range(count + 1)):
            yield self.take(slice(start, stop) if order is None else order[start:stop])

    def each(self, compute: Callable[["Subjects"], Tensor], dim: int = 0, room: Room | None = None) -> Tensor:
        """Join what ``compute`` gives for batches that fit in memory. It must treat every subject on their own."""
        room = room or _SCORING.room

        def attempt() -> Tensor:
            # A list of small results would lie between the batches' temporaries, and keep malloc from reusing those.
            return reduce(lambda *both: torch.cat(both, dim), map(compute, self.batches(room.batch)))

        return room.run(attempt, len(self))


@dataclass(frozen=True)
class LocalWork:
    """What to do in a round. With ``epochs`` of 0 it is a single gradient pass."""

    epochs: int
    batch_size: int
    min_group: int
    learning_rate: float
    proximal: float
    bf16: bool


def contribution(flat: FlatModel, subjects: Subjects, decay: Tensor, work: LocalWork, noise: torch.Generator) -> Tensor:
    """Return a job's means over these subjects, starting from the weights in ``flat``.

    The vector holds the cross-entropy, the information term and the L2 penalty; a direction for the parameters
    (the gradient, or the start minus the end of local training); and the buffers. ``decay`` has each parameter's
    L2 coefficient.
    """
    shrink = decay * flat.parameters
    penalty = (shrink * flat.parameters).sum(0, keepdim=True, dtype=torch.float64) / 2
    count = max(len(subjects), 1)
    if work.epochs:
        start = flat.parameters.clone()
        sums = _train(flat, subjects, decay, start, work, noise)
        direction = start.sub_(flat.parameters)
    else:
        flat.gradient.zero_()
        batches = subjects.batches(work.batch_size, least=work.min_group)
        sums = [sum((_add_gradient(flat, batch, noise, bf16=work.bf16) for batch in batches), penalty.new_zeros(2))]
        direction = shrink.add_(flat.gradient, alpha=1 / count)
    losses = sum(sums, penalty.new_zeros(2)) / (count * max(work.epochs, 1))
    return torch.cat([losses, penalty, direction, flat.buffers])


def local_optimizer(flat: FlatModel, learning_rate: float) -> torch.optim.Adam:
    """Return a fresh Adam: a site keeps nothing between rounds, so a restart changes nothing."""
    flat.parameters.grad = flat.gradient
    return torch.optim.Adam([flat.parameters], lr=learning_rate, fused=True)


def batch_gradient(flat: FlatModel, batch: Subjects, decay: Tensor, noise: torch.Generator, *, bf16: bool) -> Tensor:
    """Set ``flat.gradient`` to that of the batch's mean loss with its penalty; return the summed losses."""
    flat.gradient.zero_()
    losses = _add_gradient(flat, batch, noise, bf16=bf16)
    flat.gradient.div_(len(batch)).addcmul_(decay, flat.parameters)
    return losses


def _add_gradient(flat: FlatModel, batch: Subjects, noise: torch.Generator, *, bf16: bool) -> Tensor:
    def step(inputs: Sequence[View], noise: torch.Generator | None) -> list[Tensor]:
        *views, (labels,) = inputs
        assert noise is not None
        return [flat.model.add_gradient(views, labels, noise, bf16=bf16)]

    return flat.replays.run(("gradient", bf16), step, [*batch.views, (batch.labels,)], noise)[0]


def _train(
    flat: FlatModel, subjects: Subjects, decay: Tensor, start: Tensor, work: LocalWork, noise: torch.Generator
) -> list[Tensor]:
    optimizer = local_optimizer(flat, work.learning_rate)
    losses = []
    for _ in range(work.epochs):
        for batch in subjects.batches(work.batch_size, noise, work.min_group):
            losses.append(batch_gradient(flat, batch, decay, noise, bf16=work.bf16))
            if work.proximal:  # FedProx (Li et al. 2020): the gradient of mu / 2 * |w - w_global|^2.
                flat.gradient.add_(flat.parameters - start, alpha=work.proximal)
            optimizer.step()
    return losses


@torch.no_grad()
def score(flat: FlatModel, subjects: Subjects) -> Tensor:
    """Return each subject's score. Always in float32: bf16's rounding would tie scores."""
    return subjects.each(
        lambda batch: flat.replays.run("score", lambda views, _: [flat.model(views).logits], batch.views)[0]
    )


@torch.no_grad()
def score_parts(flat: FlatModel, subjects: Subjects) -> Tensor:
    """Return the terms of a calibrated model's scores, as they were before: [parts, subjects]."""
    return subjects.each(
        lambda batch: flat.replays.run("parts", lambda views, _: [flat.model(views).parts], batch.views)[0], dim=1
    )
