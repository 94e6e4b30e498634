import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from brainib_core.models.settings import LinearSettings
from brainib_core.protocol import fixed_point
from brainib_core.protocol.requests import LOSSES
from brainib_core.protocol.study import Recipe
from brainib_core.training.flat import FlatModel
from brainib_core.training.local import LocalWork, Subjects, contribution
from brainib_server.strategies.fedadam import BETAS, FedAdam
from brainib_server.strategies.fedavg import FedAvg
from helpers import model_and_batch, noise


def training(**given):
    return Recipe(training=given).training


def test_fedadam_is_pytorchs_adam_with_cosine_annealing():
    strategy, memory = FedAdam(training(adaptivity="weight", rounds=9), [5]), {}
    ours, theirs = np.ones(5, np.float32), torch.ones(5)
    adam = torch.optim.Adam([theirs], strategy.training.server_learning_rate, BETAS)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 9)
    for round_ in range(1, 10):
        theirs.grad = torch.randn(5, generator=noise(round_))
        strategy.step(ours, theirs.grad.numpy(), 0.0, round_, memory)
        adam.step()
        schedule.step()
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_tensor_adaptivity_keeps_proportions_within_a_tensor():
    weights = np.zeros(3, np.float32)
    FedAdam(training(server_learning_rate=1.0), [2, 1]).step(weights, np.float32([1, 7, 0.001]), 0.0, 1, {})
    np.testing.assert_allclose(weights, [-0.2, -1.4, -1], rtol=1e-4)


@pytest.mark.parametrize("proximal", [0.0, 5.0])
def test_local_epochs_are_adam_on_the_loss_with_decay_and_the_proximal_term(proximal):
    model, views, labels = model_and_batch(LinearSettings())
    flat = FlatModel(model)
    start = flat.state.clone()
    sent = contribution(
        flat, Subjects(views, labels), flat.decay(50), LocalWork(6, 32, 5, 0.02, proximal, False), noise()
    )

    weights = start.clone().requires_grad_()
    adam = torch.optim.Adam([weights], 0.02)
    for _ in range(6):
        adam.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(views[0][0] @ weights[:-1] + weights[-1], labels)
        loss = loss + model.decay("weight", 50) / 2 * weights[:-1].square().sum()
        (loss + proximal / 2 * (weights - start).square().sum()).backward()
        adam.step()
    # With one site, FedAvg's step must land on that site's weights.
    direction = sent[LOSSES:].float().numpy()
    FedAvg(training(strategy="fedavg"), [len(start)]).step(start.numpy(), direction, 0.0, 1, {})
    torch.testing.assert_close(start, weights.detach())


@given(st.integers(2, 70), st.integers(2, 40), st.booleans())
def test_batches_cover_everyone_once_and_are_even(count, size, shuffled):
    subjects = Subjects([(torch.arange(count),)], torch.arange(count))
    batches = list(subjects.batches(size, noise() if shuffled else None))
    assert all(batch.views[0][0].equal(batch.labels) for batch in batches)
    assert sorted(torch.cat([batch.labels for batch in batches]).tolist()) == list(range(count))
    assert max(map(len, batches)) <= min(size, min(map(len, batches)) + 1)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=20))
def test_fixed_point_sums_are_accurate(values):
    total = sum(fixed_point.encode(np.array([value]), 30) for value in values)
    assert fixed_point.decode(total, 30)[0] == pytest.approx(sum(values), abs=1e-7)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 2.0**23, -(2.0**23)])
def test_fixed_point_refuses_rather_than_clips(value):
    with pytest.raises(OverflowError):
        fixed_point.encode(np.array([0.0, value]), 30)


@given(st.integers(5, 200), st.integers(2, 40))
def test_no_batch_is_smaller_than_min_group(count, size):
    sizes = [len(batch) for batch in Subjects([], torch.zeros(count)).batches(size, least=5)]
    assert sum(sizes) == count
    assert min(sizes) >= 5
