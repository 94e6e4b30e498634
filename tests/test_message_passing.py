"""The dense models against PyTorch Geometric, in outputs and gradients."""

import math

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, normalize
from torch_geometric.nn import SimpleConv

from brainib_core.models.brainib import MODULE_GAIN, READOUT_GAIN
from brainib_core.models.generator import EDGE_GAIN, EDGE_START, gumbel_noise, logistic_noise
from brainib_core.models.settings import BrainIBSettings, PaperSettings
from helpers import model_and_batch, noise
from message_passing import MessagePassingBrainIB, as_batch, renyi_information


def gradients(model, logits, information, labels):
    loss = binary_cross_entropy_with_logits(logits, labels) + information
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


@pytest.mark.parametrize(
    ("regions", "options"),
    [
        (116, {}),
        (11, {"hidden": 8}),
        (11, {"hidden": 8, "group_size": 4, "temperature": 0.5}),
        (10, {"hidden": 8, "pooling": "sum"}),
        (10, {"hidden": 8, "pooling": "mean", "group_size": 8}),
        (10, {"hidden": 8, "pooling": "max", "layers": 2}),
    ],
)
def test_the_papers_model(regions, options):
    settings = PaperSettings(dropout=0, **options)
    dense, views, labels = model_and_batch(settings, regions, dtype=torch.float64)
    for layer in dense.branches[0].layers:
        layer.eps.data.fill_(0.3)
    oracle, batch = MessagePassingBrainIB(settings, regions).double(), as_batch(*views[0])
    oracle.load_dense(dense)
    groups = torch.Size([len(labels), math.ceil(regions**2 / settings.group_size)])
    if settings.group_size == 2:  # The dense model draws the difference of the two Gumbel variables.
        gumbel = torch.stack([logistic_noise(groups, noise()), torch.zeros(groups)], dim=-1)
    else:
        gumbel = gumbel_noise(torch.Size([*groups, settings.group_size]), noise())

    ours, theirs = dense(views, noise())[:2], oracle(batch, gumbel)
    torch.testing.assert_close(ours, theirs)
    actual = {oracle.own_name(name): value for name, value in gradients(dense, *ours, labels).items()}
    torch.testing.assert_close(actual, gradients(oracle, *theirs, labels), rtol=1e-6, atol=1e-6)

    oracle.load_dense(dense)
    torch.testing.assert_close(dense(views).logits, oracle.eval()(batch)[0])


def default_by_message_passing(model, view):
    """The default model from its description: build each subject's mask, apply it, and pass messages."""
    branch, (features, adjacency, _) = model.branches[0], view
    size, n, _ = adjacency.shape
    upper = tuple(torch.triu_indices(n, n, 1))

    def symmetric(values):
        half = values.new_zeros(n, n).index_put(upper, values)
        return half + half.T

    def encode(mask, passed):
        batch = as_batch(features * mask.repeat(1, 1, 2), adjacency)
        source, target = batch.edge_index
        weight, nodes = passed.reshape(-1, n)[target, source % n], batch.x
        for layer in (branch.first, *branch.deeper):
            mixed = (1 + layer.eps) * nodes + SimpleConv("mean")(nodes, batch.edge_index, weight)
            nodes = (layer.project(mixed) + layer.bias).relu() @ normalize(layer.output.weight).T
        nodes = nodes.reshape(size, n, -1)
        mapped = branch.pool.mapping(nodes)
        return torch.cat([(mapped.mT @ mapped).flatten(1) / n, nodes.mean(dim=1)], dim=1)

    log_odds = EDGE_START + EDGE_GAIN * branch.generator.edges
    shared = symmetric(torch.sigmoid(log_odds + logistic_noise(log_odds.shape, noise())))
    gate = branch.generator.gate(features[..., :n])
    mask, scale = gate * shared, READOUT_GAIN / math.sqrt(len(branch.readout))
    values, sizes = features[..., :n] * mask, features[..., n:] * mask
    subgraph = encode(mask, gate * shared.detach())
    logits = model.settings.graph_weight * subgraph @ normalize(model.classifier.weight)[0] + model.classifier.bias
    logits = logits + scale * (values * symmetric(branch.readout) + sizes * symmetric(branch.sizes)).sum(dim=(1, 2))
    for at, (sources, targets) in enumerate(normalize(branch.members, dim=-1).transpose(0, 1)):
        sign = 1 if at < model.settings.modules / 2 else -1
        logits = logits + sign * (values @ sources @ targets).square() * MODULE_GAIN / model.settings.modules
    whole = torch.ones_like(mask)
    return logits, renyi_information(encode(whole, whole).detach(), subgraph)


@pytest.mark.parametrize("layers", [1, 2])
def test_the_default_model(layers):
    model, views, labels = model_and_batch(BrainIBSettings(dropout=0, layers=layers), 15, dtype=torch.float64)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3, generator=noise(parameter.numel()))
    ours, theirs = model(views, noise())[:2], default_by_message_passing(model, views[0])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(gradients(model, *ours, labels), gradients(model, *theirs, labels))
