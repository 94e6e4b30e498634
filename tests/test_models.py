"""Among others, a test for each way in which the published BrainIB code departs from its paper."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import eigvalsh
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

from brainib_core.models.generator import GroupGenerator
from brainib_core.models.information import kernel_width, mutual_information, squared_distances
from brainib_core.models.pooling import Pool
from brainib_core.models.settings import BrainIBSettings, LinearSettings, PaperSettings
from brainib_core.protocol.study import Recipe
from brainib_core.training.flat import FlatModel
from brainib_core.training.local import LocalWork, Subjects, contribution
from helpers import model_and_batch, noise

PAPER = PaperSettings(layers=2, hidden=16, pooled=4)
graph_models = pytest.mark.parametrize("settings", [PAPER, BrainIBSettings()], ids=lambda s: s.name)
all_models = pytest.mark.parametrize("settings", [PAPER, BrainIBSettings(), LinearSettings()], ids=lambda s: s.name)


def gradient(model, views, labels, bf16=False):
    flat = FlatModel(model)
    losses = model.add_gradient(views, labels, noise(), bf16=bf16)
    return losses, flat.gradient.clone()


def test_the_papers_defaults_are_table_iii():
    recipe = Recipe(model={"name": "brainib-paper"})
    model, training = recipe.model, recipe.training
    assert (model.layers, model.hidden, model.generator_hidden, model.group_size) == (5, 128, 16, 2)
    assert (model.weight_decay, model.dropout, model.beta, model.standardize) == (1e-4, 0.5, 1e-3, False)
    assert (training.learning_rate, training.batch_size, training.rounds * training.local_epochs) == (1e-3, 32, 300)


@graph_models
def test_every_parameter_gets_a_gradient_the_generators_included(settings):
    model, views, labels = model_and_batch(settings)
    gradient(model, views, labels)
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.any()] == []


@graph_models
def test_changing_the_mask_changes_the_logits(settings):
    model, views, _ = model_and_batch(settings)
    before = model(views).logits
    with torch.no_grad():
        for parameter in model.branches[0].generator.parameters():
            parameter.normal_(generator=noise(1))
    assert not torch.isclose(model(views).logits, before).any()


@graph_models
def test_graph_and_subgraph_embeddings_differ(settings):
    model, views, _ = model_and_batch(settings)
    subgraph, graph = model.branches[0](views[0], noise())[-2:]
    assert not torch.allclose(subgraph, graph, rtol=0.01)
    assert model(views, noise()).information.item() == pytest.approx(renyi(graph.detach(), subgraph.detach()))


def renyi(first, second):
    def kernel(points):
        neighbours = NearestNeighbors(n_neighbors=min(10, len(points) - 1)).fit(points).kneighbors()[0]
        return np.exp(-cdist(points, points, "sqeuclidean") / (2 * neighbours.mean() ** 2))

    def entropy(gram):
        return np.log2((np.abs(eigvalsh(gram / np.trace(gram))) ** 1.01).sum()) / (1 - 1.01)

    a, b = kernel(first.double().numpy()), kernel(second.double().numpy())
    return entropy(a) + entropy(b) - entropy(a * b)


@given(st.integers(0, 999), st.integers(2, 40), st.sampled_from([1e-3, 1.0, 1e4]))
def test_information_matches_an_independent_float64_computation(seed, size, scale):
    first, second = torch.randn(2, size, 6, generator=noise(seed)) * scale
    assert mutual_information(first, first + second).item() == pytest.approx(renyi(first, first + second), abs=1e-6)


def test_kernel_width_is_the_mean_distance_to_the_ten_nearest_neighbours():
    points = torch.randn(32, 5, generator=noise(), dtype=torch.float64)
    expected = NearestNeighbors(n_neighbors=10).fit(points).kneighbors()[0].mean()
    assert kernel_width(squared_distances(points)).item() == pytest.approx(expected)
    assert kernel_width(squared_distances(points.flip(0))).item() == pytest.approx(expected)


def test_second_order_pooling_is_equations_11_and_12():
    pool, nodes = Pool("second-order", 6, 3), torch.randn(2, 5, 6, generator=noise())
    w = pool.mapping.weight.T
    torch.testing.assert_close(pool(nodes), torch.stack([(w.T @ h.T @ h @ w).flatten() for h in nodes]))


@all_models
def test_prediction_is_deterministic_and_ignores_the_rest_of_the_batch(settings):
    model, views, _ = model_and_batch(settings)
    logits = model(views).logits
    assert model(views).logits.equal(logits)
    torch.testing.assert_close(model([tuple(part[3:4] for part in views[0])]).logits, logits[3:4])


@given(st.integers(2, 12), st.sampled_from([2, 3, 4, 8]), st.booleans())
def test_the_papers_mask_keeps_exactly_one_of_every_k_entries(regions, group, training):
    generator = GroupGenerator(regions, 4, group, 1.0)
    mask = generator(torch.randn(3, regions, regions, generator=noise()), noise() if training else None)
    assert set(mask.unique().tolist()) <= {0, 1}
    assert all((part.sum(dim=1) == 1).all() for part in mask.flatten(1).split(group, dim=1))


@pytest.mark.parametrize("group", [2, 4])
def test_the_papers_mask_samples_entries_in_proportion_to_their_probability(group):
    generator, features = GroupGenerator(4, 4, group, 1.0), 4 * torch.randn(1, 4, 4, generator=noise())
    p = generator.mlp(features).sigmoid().reshape(-1, group)
    drawn = generator(features.expand(20_000, 4, 4), noise(1)).mean(dim=0).reshape(-1, group)
    torch.testing.assert_close(drawn, p / p.sum(dim=1, keepdim=True), atol=0.015, rtol=0)


@graph_models
@pytest.mark.parametrize("size", [1, 2, 10, 11])
@pytest.mark.parametrize("oddity", ["none", "duplicates", "all the same", "flat region", "no edges"])
def test_awkward_batches_give_finite_gradients(settings, size, oddity):
    model, (view,), labels = model_and_batch(settings, regions=11, size=max(size, 2))  # 121 is odd.
    rows = {"duplicates": torch.arange(size) // 2, "all the same": [0] * size}.get(oddity, list(range(size)))
    view = tuple(part[rows] for part in view)
    if oddity in ("flat region", "no edges"):
        edges = np.random.default_rng(0).normal(size=(size, 55)).astype(np.float32)
        edges[:, : 10 if oddity == "flat region" else None] = np.nan
        view = model.prepare(np.nan_to_num(edges), edges, 11, 0.2)
    assert all(values.isfinite().all() for values in gradient(model, [view], labels[:size]))


@all_models
def test_bf16_gives_nearly_the_same_gradient(settings):
    exact, rounded = (gradient(*model_and_batch(settings, regions=20, size=32), bf16)[1] for bf16 in (False, True))
    assert rounded.dtype == torch.float32
    assert torch.cosine_similarity(exact, rounded, dim=0) > 0.98


def test_the_linear_closed_form_for_many_jobs_is_autograds_for_each():
    model, views, labels = model_and_batch(LinearSettings())
    flat, sizes, work = FlatModel(model), [20, 50, 900], LocalWork(0, 32, 5, 0, 0, False)
    states = torch.randn(3, len(flat.state), generator=noise())
    passes = model.contributions(states, model.products(views), labels, torch.ones(3, 12, dtype=bool), sizes)
    for state, size, together in zip(states, sizes, passes, strict=True):
        flat.state.copy_(state)
        alone = contribution(flat, Subjects(views, labels), flat.decay(size), work, noise())
        torch.testing.assert_close(together, alone, atol=1e-5, rtol=1e-5)
