"""MGIN, the graph baselines and GNNExplainer, against PyTorch Geometric, scipy and scikit-learn."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy import optimize, stats
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.svm import LinearSVC
from torch_geometric.nn import GATConv, GCNConv

import brainib
from brainib_core.connectome.connectivity import fisher_z, standardize
from brainib_core.connectome.graphs import to_square
from brainib_core.explain.gnnexplainer import learn_masks
from brainib_core.models import features
from brainib_core.models.box_cox import FLOOR
from brainib_core.models.graph_model import Graphs
from brainib_core.models.registry import build_model
from brainib_core.models.settings import SETTINGS
from brainib_core.protocol.study import TABLE_6, GNNExplainer, Study, View
from brainib_core.training.local import Subjects
from helpers import edited, explained, needs_cuda, noise, outcome, pooled_features, run
from mgin_message_passing import MessagePassingMGIN, as_graph, explain

REGIONS = 11


def two_tasks(name, size=4, **options):
    """A float64 model with random weights, and a batch of two tasks."""
    people = list(brainib.SyntheticTasks(subjects=size, regions=REGIONS, subnetwork=4).people())
    settings = SETTINGS[name](name=name, **options)
    model, views = build_model(settings, [REGIONS] * 2), []
    for task in range(2):
        edges = np.stack([fisher_z(scans[task]) for *_, scans in people])
        view = model.prepare(standardize(edges) if settings.standardize else edges, edges, REGIONS, 0.4)
        views.append(tuple(part.double() for part in view))
    model.initialize(noise())
    for name, parameter in model.named_parameters():
        if name.endswith(("eps", "bias")) or name.startswith(("values", "sizes")):
            parameter.data.uniform_(0, 0.3, generator=noise(parameter.numel()))
    return model.double(), Subjects(views, torch.tensor([float(male) for male, *_ in people]).double())


@pytest.mark.parametrize("name", ["mgin-paper", "mgin", "gin"])
@pytest.mark.parametrize(
    "options",
    [{}, {"layers": 1, "readout": "sum"}, {"layers": 3, "node_features": "degree"}, {"node_features": "eigenvectors"}],
)
def test_outputs_and_gradients_are_those_of_message_passing(name, options):
    model, batch = two_tasks(name, **options)
    oracle = MessagePassingMGIN(model)
    ours, theirs = model(batch.views).logits, torch.cat([oracle(*as_graph(batch.views, at)) for at in range(4)])
    torch.testing.assert_close(ours, theirs)
    gradients = [
        torch.autograd.grad(own.square().sum(), [*net.parameters()]) for own, net in ((ours, model), (theirs, oracle))
    ]
    torch.testing.assert_close(*gradients)
    assert all(gradient.any() for gradient in gradients[0])


@pytest.mark.parametrize("name", ["gcn", "gat"])
def test_the_baselines_layers_are_pytorch_geometrics(name):
    model, batch = two_tasks(name, size=2)
    layer, (nodes, adjacency) = model.encoders[0].layers[0], batch.views[0]
    oracle = (GCNConv if name == "gcn" else GATConv)(REGIONS, 16).double()
    oracle.lin.weight, oracle.bias = layer.project.weight, layer.bias
    edges = fisher_z(next(brainib.SyntheticTasks(subjects=2, regions=REGIONS, subnetwork=4).people())[2][0])
    weights = features.similarities(features.absolute_correlations(edges[None], REGIONS), 0.4).double()
    _, index, weight = as_graph([(nodes, weights)], 0)
    if name == "gat":
        oracle.att_dst.data, oracle.att_src.data = layer.attention.weight.view(2, 1, 1, -1)
    theirs = oracle(nodes[0], index, weight if name == "gcn" else None).relu()
    torch.testing.assert_close(layer(nodes, adjacency)[0], theirs, atol=1e-6, rtol=1e-5)


def test_the_papers_graph_and_sizes():
    model = build_model(SETTINGS["mgin-paper"](), [264])
    assert tuple(model.encoders[0].embed.weight.shape) == (100, 69_696)  # Table 3.
    series = np.random.default_rng(0).normal(size=(50, 264))
    profiles = np.abs(np.corrcoef(series.T)) - np.eye(264)
    (adjacency,) = model.graph(fisher_z(series)[None], 264, 0.2)
    np.testing.assert_allclose(adjacency[0], cosine_similarity(profiles) - np.eye(264), atol=1e-5)


def test_box_cox_is_scipys_on_each_folds_pooled_training_subjects(cohort, tmp_path):
    results = run(*cohort, tmp_path / "run", model="mgin-paper", rounds=2)
    stores = {site: brainib.Store(results.folder / "sites" / site) for site in results.sites.index}
    model, study = brainib.load_model(results.folder / "folds" / "site-2.safetensors")
    edges = torch.tensor(np.concatenate([store.connectivity() for site, store in stores.items() if site != "site-2"]))
    sizes, ours = to_square(edges.double().tanh().abs(), 13).clamp_min(FLOOR), model.profiles(0, edges)
    for column in range(13):
        others = np.arange(13) != column
        values, power = stats.boxcox(sizes[:, others, column].numpy().ravel())
        assert model.transforms[0].power[column] == pytest.approx(power, abs=1e-3)
        np.testing.assert_allclose(ours[:, others, column].ravel(), stats.zscore(values), atol=5e-3)
    assert (study.training.server_learning_rate, study.model.weight_decay) == (1e-5, 0.2)
    assert list(study.explain.gnnexplainer.model_dump().values()) == [1, 200, 20, 0, 1000, 150, 0.5]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mgin", GNNExplainer(epochs=60)),
        ("mgin-paper", GNNExplainer(epochs=30, **TABLE_6)),
        ("gin", GNNExplainer(epochs=40, learning_rate=0.05, feature_size=1, edge_size=0.005, edge_entropy=1)),
    ],
)
def test_the_batched_explainer_is_pytorch_geometrics_from_the_same_start(name, settings):
    model, batch = two_tasks(name, size=3)
    draws = noise(1)
    start = [
        Graphs(*(0.1 * torch.randn(part.shape, generator=draws).double() for part in view)) for view in batch.views
    ]
    ours = learn_masks(model, batch, settings, start)
    for subject in range(3):
        graph = as_graph(batch.views, subject)

        def as_theirs(masks, subject=subject, index=graph[1]):
            edges = torch.block_diag(*(view.adjacency[subject] for view in masks))[index[1], index[0]]
            return torch.cat([view.nodes[subject] for view in masks]), edges

        theirs = explain(MessagePassingMGIN(model), graph, batch.labels[subject], settings, as_theirs(start))
        torch.testing.assert_close(as_theirs(ours), theirs, atol=1e-6, rtol=1e-3)
        assert theirs[1].std() > 0.003
        assert theirs[0].std() > 0.003 or name == "mgin-paper"  # Table 6 leaves nothing of the features.


def test_svm_minimises_its_loss_and_is_nearly_scikit_learns(cohort, tmp_path):
    results = run(*cohort, tmp_path / "run", model="svm")
    x, y = map(np.concatenate, zip(*pooled_features(results, "diagnosis", "patient").values(), strict=True))
    ours, c = load_file(results.folder / "model.safetensors"), 2 / (8 * x.shape[1])

    def loss(state):
        margins = (2 * y - 1) * (x @ state[:-1] + state[-1])
        return state[:-1] @ state[:-1] / 2 + c * np.square(np.logaddexp(0, 2 - 2 * margins) / 2).sum()

    np.testing.assert_allclose(ours["weight"], 2 * optimize.minimize(loss, np.zeros(79), tol=1e-9).x[:-1], atol=1e-4)
    assert np.corrcoef(ours["weight"], LinearSVC(C=c).fit(x, y).coef_[0])[0, 1] > 0.995


def test_mgin_finds_a_signal_that_no_linear_model_can_see(tmp_path):
    files = brainib.SyntheticCohort(sites=(100,) * 4, signal="nonlinear", effect=1.0, seed=11).write(tmp_path)
    assert run(*files, tmp_path / "run", model="mgin").overall.auc > 0.9


def test_a_site_scores_new_subjects_as_the_fold_did(cohort, tmp_path):
    results, scans = (
        run(
            *cohort, tmp_path / "run", {"model": {"name": "mgin"}, "explain": {"gnnexplainer": {"epochs": 3}}}, rounds=5
        ),
        sorted(cohort[0].iterdir())[:24],
    )
    brainib.site.init("new", folder=tmp_path / "site", quiet=True)
    model = results.folder / "folds" / "site-1.safetensors"
    scores, subgraphs = brainib.site.predict(model, scans, reference=scans, folder=tmp_path / "site", quiet=True)
    labels = pooled_features(results, "diagnosis", "patient")["site-1"][1]
    assert roc_auc_score(labels, scores.log_odds) == pytest.approx(results.sites.auc["site-1"])
    assert subgraphs.groupby("subject").weight.sum().nunique() == 24


def test_a_study_of_version_0_2_keeps_the_hash_that_its_frozen_references_are_stored_under():
    study = Study(version=1, label={"positive": "a", "negative": "b"}, views=(View(name="v", regions=3),))
    assert study.digest() == "f8dea00b41106fb0904b0a272bc723efbe5aab6a1c524221e2e60f17ad63ac32"


@pytest.mark.parametrize("model", ["mlp", "gcn", "gat", "gin", "mgin", "mgin-paper"])
def test_each_model_learns_in_bf16(tmp_path, model):
    files = brainib.SyntheticCohort(sites=(50, 50), regions=8, effect=1.0).write(tmp_path)
    study = {"training": {"server_learning_rate": 0.003}} if model == "mgin-paper" else None
    assert run(*files, tmp_path / "run", study, model=model, rounds=20, precision="bf16").overall.auc > 0.85


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """A small cohort shaped like PNC, and its explained run."""
    folder, generated = tmp_path_factory.mktemp("tasks"), brainib.SyntheticTasks(200, 45, subnetwork=11, separation=2)
    files, stages = generated.write(folder), {"young": [8, 15], "old": [15, 22], "<b>adult</b>": [30, 40]}
    settings = {"subgroups": {"column": "age", "ranges": stages}, "explain": {"gnnexplainer": {"epochs": 30}}}
    (table := folder / "regions.csv").write_text("name,network\n" + "".join(f"r{at},n{at % 3}\n" for at in range(45)))
    options = {"label": "sex", "positive": "male", "folds": 4, "explain": True, "region_table": table}
    return generated, run(*files, folder / "run", settings, report=True, model="mgin", **options)


def test_each_tasks_top_connections_are_its_planted_ones(tasks):
    generated, results = tasks
    top = results.explanations["gnnexplainer_edges"].query("subgroup == 'all' and `class` == 'all'")
    for task in generated.tasks:
        planted = {(a + 1, b + 1) for a, b in generated.planted_edges(task)}
        for table in (top, results.edges):
            own = table[table.view == task].head(50)
            assert len(planted & set(zip(own.region_a, own.region_b, strict=True))) >= 40


def test_the_tables_by_class_task_and_subgroup_agree_with_each_other(tasks):
    tables, keys = tasks[1].explanations, ["view", "subgroup", "class"]
    top, counts = tables["gnnexplainer_edges"], tables["gnnexplainer_networks"]
    assert set(top.subgroup) == {"all", "young", "old"}
    assert (top[top.view != "(common)"].groupby(keys).size() == 50).all()
    assert counts.groupby(keys).connections.sum().equals(top.groupby(keys).size())
    assert (counts.groupby(keys).possible.sum() == 45 * 44 // 2).all()
    lists = {
        view: set(zip(*(own[name] for name in ("subgroup", "class", "region_a", "region_b")), strict=True))
        for view, own in top.groupby("view")
    }
    assert lists["(common)"] == lists["emoid"] & lists["nback"]
    own = top.query("view == 'emoid' and subgroup == 'old' and `class` == 'male'")
    hub = tables["gnnexplainer_regions"].query("view == 'emoid' and subgroup == 'old' and `class` == 'male'").iloc[0]
    assert hub.connections == np.bincount([*own.region_a, *own.region_b]).max()
    page = (tasks[1].folder / "report.html").read_text()
    assert all(
        part in page for part in ("view-common-network-counts", "Patel B", "&lt;b&gt;adult", "Stratified 4-fold")
    )
    assert "<b>adult" not in page


def test_the_summed_masks_are_those_of_each_subject_alone(cohort, tmp_path):
    settings = GNNExplainer(epochs=8, learning_rate=0.05)
    study = {"explain": {"splits": 0, "gnnexplainer": settings.model_dump()}}
    results, expected = run(*cohort, tmp_path / "run", study, model="gin", rounds=2, explain=True), np.zeros((2, 78))
    for site, (x, labels) in pooled_features(results, "diagnosis", "patient").items():
        model = brainib.load_model(results.folder / "folds" / f"{site}.safetensors")[0]
        view = model.prepare(
            x.astype("f4"), np.array(brainib.Store(results.folder / "sites" / site).connectivity()), 13, 0.2
        )
        for at, label in enumerate(labels):
            mask = explain(MessagePassingMGIN(model), as_graph([view], at), torch.tensor(float(label)), settings)[0]
            expected[int(label)] += ((mask + mask.T) / 2)[np.triu_indices(13, 1)].numpy()
    np.testing.assert_allclose(explained(results.folder).arrays["connection_masks"][0], expected, rtol=2e-3)


@pytest.mark.parametrize("model", ["mgin", "mgin-paper", "svm"])
def test_held_out_labels_and_the_number_of_workers_change_no_fold(cohort, tmp_path, model):
    def flip(frame):
        frame.loc[frame.site == "site-2", "diagnosis"] = frame.diagnosis.map(
            {"patient": "control", "control": "patient"}
        )

    first = run(*cohort, tmp_path / "a", model=model, rounds=3, workers=1)
    second = run(cohort[0], edited(cohort[1], tmp_path / "table.csv", flip), tmp_path / "b", model=model, rounds=3)
    ours, theirs = (outcome(results.folder)[1] for results in (first, second))
    assert [name for name in ours if ours[name] == theirs[name]] == ["site-2.safetensors"]


@needs_cuda
@pytest.mark.parametrize("model", ["mgin", "mgin-paper", "gat", "svm", "brainib"])
def test_k_fold_with_explanations_on_cuda_is_the_cpus(cohort, tmp_path, model):
    still = {"name": model} | ({} if model == "svm" else {"dropout": 0})
    study = {"model": still, "explain": {"splits": 1, "gnnexplainer": {"epochs": 5, "learning_rate": 0.05}}}
    options = {"folds": 2, "rounds": 4, "explain": True, "precision": "float32"}
    runs = [run(*cohort, tmp_path / device, study, device=device, **options) for device in ("cpu", "cuda")]
    cpu, cuda = (explained(results.folder).arrays for results in runs)
    assert cpu.keys() == cuda.keys()
    for name in (
        cpu.keys() & {"importance", "connection_masks"} if model != "brainib" else ["effect"]
    ):  # Its draws differ.
        np.testing.assert_allclose(cpu[name], cuda[name], rtol=0.05, atol=0.02 * np.nanmax(cpu[name]))
    assert run(*cohort, tmp_path / "bf16", study, device="cuda", **options | {"precision": "bf16"}).overall.n == 60
