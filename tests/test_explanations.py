"""Whole studies on synthetic cohorts: federated explanations are the pooled ones, and find what was planted."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from safetensors.numpy import load_file
from scipy.linalg import funm
from scipy.spatial.distance import squareform
from scipy.stats import norm, spearmanr
from sklearn.metrics import roc_auc_score

import brainib
from brainib_core.connectome.graphs import to_square
from brainib_core.explain.perturbation import added_edges
from brainib_server import app
from brainib_server.checkpoint import load_checkpoint
from brainib_server.explanations.record import load_explanations
from brainib_server.report.finding import cautions, finding, on_fidelity
from helpers import edited, explained, needs_cuda, outcome, pooled_features, run, slow
from topology import networkx_areas

REGIONS = 13


def matrix_roots(z):
    """Added edges can make an eigenvalue negative, and its root then keeps the sign."""
    squares = (squareform(np.tanh(row)) + np.eye(REGIONS) for row in z.astype(np.float64))
    roots = (funm(square, lambda values: np.sign(values) * np.abs(values) ** 0.5) for square in squares)
    return np.array([squareform(root, checks=False) for root in roots])


class Pooled:
    """All subjects in one place, each with the model that never saw their site."""

    def __init__(self, results, table):
        sites = pooled_features(results, "diagnosis", "patient")
        self.results, self.frame = results, pd.read_csv(table)
        self.y = np.concatenate([labels for _, labels in sites.values()])
        self.z = np.concatenate([brainib.Store(results.folder / "sites" / site).connectivity() for site in sites])
        self.rows = {site: (self.frame.site == site).to_numpy() for site in sites}
        self.models = {site: brainib.load_model(results.folder / "folds" / f"{site}.safetensors") for site in sites}
        self.summary, self.arrays = load_explanations(results.folder / "explanations" / "sums.safetensors")
        self.x = self.read(self.z)

    def scaled(self, values, like):
        by_site = pd.DataFrame(like).groupby(self.frame.site)
        return ((values - by_site.transform("mean")) / by_site.transform("std", ddof=0)).to_numpy("f8", copy=True)

    def read(self, z):
        """What the model reads of these connections, scaled as each site's true ones are."""
        roots = self.models["site-1"][1].features.connectivity == "root"
        return self.scaled(*(matrix_roots(own) if roots else own for own in (z, self.z)))

    def logits(self, site, keep):
        """Every subject's log-odds under a fold, with edges scaled by hand."""
        model = self.models[site][0].double()
        view = model.prepare(self.x, self.z, REGIONS, 0.2)
        if len(view) == 1:
            return model([(view[0] * torch.from_numpy(keep),)]).logits.detach().numpy()
        square = to_square(torch.from_numpy(keep), REGIONS)
        adjacency = view[1] * square
        view = view[0] * square.repeat(1, 2), adjacency, adjacency.sum(-1, keepdim=True).clamp_min(1)
        return model([view]).logits.detach().numpy()

    def importance(self, site):
        """Each subject's contributions under a fold, by finite differences, less their site's mean."""
        steps, whole = 1 + 1e-7 * np.eye(self.x.shape[1]), self.logits(site, np.ones(self.x.shape[1]))
        added = pd.DataFrame(np.transpose([self.logits(site, keep) - whole for keep in steps]) / 1e-7)
        return (added - added.groupby(self.frame.site).transform("mean")).abs().to_numpy()

    def held_out(self, values):
        return np.concatenate([values(site)[rows] for site, rows in self.rows.items()])

    def by_class(self, values):
        weight = self.frame.groupby("site").site.transform("size") / self.frame.groupby(
            ["site", "diagnosis"]
        ).site.transform("size")
        return [np.average(values[side], axis=0, weights=weight[side]) for side in (~self.y, self.y)]

    def within_site_auc(self, scores):
        return sum(rows.mean() * roc_auc_score(self.y[rows], scores[rows]) for rows in self.rows.values())


@pytest.fixture(scope="module", params=["brainib", "linear"])
def pooled(request, cohort, tmp_path_factory):
    def unbalance(frame):
        frame.loc[frame.index[frame.diagnosis == "patient"][:4], "diagnosis"] = "control"

    folder = tmp_path_factory.mktemp("pooled")
    table = edited(cohort[1], folder / "table.csv", unbalance)
    return Pooled(run(cohort[0], table, folder / "run", model=request.param, explain=True, device="cpu"), table)


def test_importance_and_connectivity_are_the_pooled_ones(pooled):
    expected = pooled.held_out(pooled.importance).mean(axis=0)
    np.testing.assert_allclose(pooled.arrays["importance"], expected, rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(pooled.arrays["connectivity"], pooled.z.mean(axis=0), atol=1e-6)


def test_subgraphs_and_their_measures_are_the_pooled_ones(pooled):
    def subgraphs(z):
        def masks(site):
            model = pooled.models[site][0].double()
            return model.masks([model.prepare(pooled.read(z), pooled.z, REGIONS, 0.2)])[0].detach().numpy()

        return pooled.held_out(masks) * norm.cdf(pooled.scaled(z, pooled.z))

    own = subgraphs(pooled.z)
    np.testing.assert_allclose(pooled.arrays["subgraphs"], pooled.by_class(own), atol=1e-6)
    areas = np.array([networkx_areas(row, REGIONS) for row in own])
    np.testing.assert_allclose(pooled.arrays["topology"], pooled.by_class(areas), atol=1e-5)

    strong = np.quantile(np.abs(pooled.z), 0.9, axis=1, keepdims=True)
    z = np.where(added_edges(pooled.models["site-1"][1], 0), strong, pooled.z)
    np.testing.assert_allclose(pooled.arrays["perturbed"], pooled.by_class(subgraphs(z)), atol=1e-5)


def test_effects_are_the_pooled_regressions(tmp_path):
    scans, table = brainib.SyntheticCohort(sites=(90, 70, 60), regions=8).write(tmp_path)
    frame = pd.read_csv(table).assign(mean_fd=np.random.default_rng(0).uniform(0, 0.3, 220))
    frame.loc[frame.index[frame.diagnosis == "patient"][:20], "diagnosis"] = "control"
    frame.to_csv(table, index=False)
    results = run(scans, table, tmp_path / "run", explain=True)
    edges = np.concatenate(
        [brainib.Store(results.folder / "sites" / site).connectivity() for site in results.sites.index]
    )
    for z, ours in zip(edges.T, results.edges.sort_values(["region_a", "region_b"]).itertuples(), strict=True):
        fit = smf.ols("z ~ diagnosis + site * (age + sex + mean_fd)", frame.assign(z=z)).fit()
        assert ours.effect == pytest.approx(fit.params["diagnosis[T.patient]"], abs=1e-6)
        under_null = np.sqrt(smf.ols("z ~ site * (age + sex + mean_fd)", frame.assign(z=z)).fit().scale / fit.scale)
        assert ours.effect_se == pytest.approx(fit.bse["diagnosis[T.patient]"] * under_null, rel=0.05)
    assert explained(results.folder).summary.adjusted == {"age": 3, "sex": 3, "motion": 3}


def test_fidelity_is_the_pooled_one_with_each_folds_own_ranking(pooled):
    order = {site: np.argsort(-pooled.importance(site)[~rows].mean(axis=0)) for site, rows in pooled.rows.items()}
    for row in pooled.summary.fidelity:
        top = {site: np.isin(np.arange(len(ranked)), ranked[: row.edges]) * 1.0 for site, ranked in order.items()}
        kept = pooled.held_out(lambda site, top=top: pooled.logits(site, top[site]))
        removed = pooled.held_out(lambda site, top=top: pooled.logits(site, 1 - top[site]))
        assert (row.keep_auc, row.remove_auc) == pytest.approx(tuple(map(pooled.within_site_auc, (kept, removed))))
        assert row.remove_accuracy == pytest.approx(np.mean((removed > 0) == pooled.y))
    assert pooled.summary.scores["whole"].auc == pytest.approx(pooled.results.overall.within_site_auc)


def test_explaining_changes_no_result_and_the_baseline_is_the_linear_study(cohort, clean, tmp_path):
    plain, full = (run(*cohort, tmp_path / str(on), model="brainib", rounds=3, explain=on) for on in (False, True))
    assert outcome(plain.folder)[0] == outcome(full.folder)[0]
    assert not (plain.folder / "explanations").exists()
    summary = explained(full.folder)[0]
    assert summary.scores["baseline"].auc == pytest.approx(clean.overall.within_site_auc)
    covariates = {"covariates", "age", "sex", "motion"}
    assert summary.scores.keys() - covariates == {"whole", "baseline", "no_graph", "perturbed", "untrained"}


def test_repeatability_compares_models_of_disjoint_sites(cohort, tmp_path):
    results = run(*cohort, tmp_path / "run", {"explain": {"splits": 1}}, explain=True)
    sites, rankings = pooled_features(results, "diagnosis", "patient"), []
    for state in load_checkpoint(results.folder / "checkpoints" / "halves.safetensors").jobs[:2]:
        half = edited(cohort[1], tmp_path / "half.csv", lambda frame, job=state.job: frame[frame.site.isin(job.half)])
        alone = run(cohort[0], half, tmp_path / state.job.half[0], evaluate="none")
        weight = load_file(alone.folder / "model.safetensors")["weight"]
        rankings.append(np.abs(weight * np.concatenate([sites[site][0] for site in state.job.half])).mean(axis=0))
    split, _ = explained(results.folder)[0].splits
    assert split.correlation == pytest.approx(spearmanr(*rankings).statistic, abs=1e-3)


@pytest.mark.parametrize(
    ("regions", "seed", "shortened"),
    [(30, 0, {}), pytest.param(116, 2, {"selection": {"strengths": [1]}, "training": {"rounds": 12}}, marks=slow)],
)
def test_the_planted_edges_lead_the_ranking_and_the_mask(tmp_path, regions, seed, shortened):
    generated = brainib.SyntheticCohort(sites=(40,) * 4, regions=regions, signal="edges", effect=0.7, seed=seed)
    settings = {"explain": {"splits": int(regions == 30)}} | shortened
    results = run(*generated.write(tmp_path), tmp_path / "run", settings, model="brainib", explain=True)
    edges, summary = results.edges, explained(results.folder)[0]
    direction = {pair: 1 if at % 2 else -1 for at, pair in enumerate(generated.planted_edges)}
    truth = np.array([direction.get(pair, 0) for pair in zip(edges.region_a - 1, edges.region_b - 1, strict=True)])
    planted, weak = truth != 0, edges.mean_z.abs() < edges.mean_z.abs().quantile(0.8)
    assert planted[:20].sum() >= 18
    assert (edges.direction[planted] == truth[planted]).all()
    assert (planted & weak).sum() >= 8
    assert min(roc_auc_score(planted[rows], edges["mask"][rows]) for rows in (weak | ~planted, ~weak)) >= 0.9
    assert edges.significant[planted].sum() >= 18
    assert finding(results.record).signal
    assert summary.fidelity[1].gap_interval[0] > 0
    assert all((split.overlap > 0.35) != split.shuffled for split in summary.splits)
    assert not summary.splits or edges.repeats[planted].mean() > 0.9 > 0.2 > edges.repeats[~planted].mean()
    assert not any("no explanation" in caution for caution in cautions(summary))


def test_a_shuffled_run_shows_no_gap_and_no_signal(tmp_path):
    def shuffle(frame):
        frame["diagnosis"] = frame.groupby("site").diagnosis.transform(np.random.default_rng(0).permutation)

    scans, table = brainib.SyntheticCohort(sites=(40,) * 4, regions=30, signal="edges", effect=0.7).write(tmp_path)
    table = edited(table, tmp_path / "shuffled.csv", shuffle)
    results = run(scans, table, tmp_path / "run", model="brainib", explain=True, report=True)
    summary, page = explained(results.folder)[0], (results.folder / "report.html").read_text()
    assert all(row.gap_interval[0] < 0 for row in summary.fidelity)
    assert on_fidelity(summary).startswith("Fidelity shows no gap")
    assert "<h1>There is no evidence of a signal" in page
    assert "Do not report them as biomarkers" in page
    assert not results.edges.significant.any()


def test_a_ranking_that_follows_strength_or_region_order_is_called_no_explanation(cohort, tmp_path, monkeypatch):
    from brainib_core.explain import attribution

    monkeypatch.setattr(attribution, "masks", lambda _, subjects: torch.linspace(1, 0, 78).expand(len(subjects), -1))
    summary = explained(run(*cohort, tmp_path / "run", explain=True).folder)[0]
    assert summary.checks["mask"]["order"].correlation > 0.8
    assert cautions(summary)[0].startswith("The mask fails a check")


@pytest.mark.parametrize("evaluate", ["loso", "none"])
def test_the_papers_model_on_two_views(cohort, tmp_path, evaluate):
    other = tmp_path / "other"
    other.mkdir()
    for path in cohort[0].iterdir():
        np.save(other / path.stem, np.loadtxt(path, skiprows=1)[:, :7])
    settings = {"model": {"name": "brainib-paper", "layers": 2, "hidden": 8}, "training": {"rounds": 2}}
    results = run(
        [cohort[0], other], cohort[1], tmp_path / "run", settings, evaluate=evaluate, explain=True, report=True
    )
    assert results.edges.groupby("view").region_b.max().to_dict() == {"view-1": 13, "view-2": 7}
    assert results.edges.importance.gt(0).all()
    assert ("fidelity" in results.explanations) == (evaluate == "loso")


def test_workers_and_interruptions_change_no_explanation(cohort, tmp_path, monkeypatch):
    options = {"model": "brainib", "rounds": 4, "explain": True}
    undisturbed = run(*cohort, tmp_path / "a", workers=1, **options).folder

    def save_then_stop(path, checkpoint, save=app.save_checkpoint):
        save(path, checkpoint)
        if checkpoint.round == 2 and path.stem != "latest":
            raise KeyboardInterrupt

    monkeypatch.setattr(app, "save_checkpoint", save_then_stop)
    for _ in ("selection", "baseline", "halves"):
        with pytest.raises(KeyboardInterrupt):
            run(*cohort, tmp_path / "b", workers=3, **options)
    resumed = run(*cohort, tmp_path / "b", workers=3, **options).folder
    for name in ("explanations/sums.safetensors", "released.json"):
        assert (resumed / name).read_bytes() == (undisturbed / name).read_bytes()


def test_a_single_site_is_explained_by_its_final_model(cohort, tmp_path):
    table = edited(cohort[1], tmp_path / "table.csv", lambda frame: frame.assign(site="only"))
    results = run(cohort[0], table, tmp_path / "run", evaluate="none", explain=True, report=True)
    assert results.edges.significant.any()
    assert "trained, but not tested" in (results.folder / "report.html").read_text()


@needs_cuda
@pytest.mark.parametrize("model", ["brainib", "brainib-paper", "linear"])
def test_cuda_explains_repeatably_and_like_the_cpu(cohort, tmp_path, model):
    options = {"model": model, "explain": True, "rounds": 2 if model == "brainib-paper" else None}
    cpu, first, second = (
        explained(run(*cohort, tmp_path / d, device=d, **options).folder) for d in ("cpu", "cuda", "auto")
    )
    np.testing.assert_equal(first.arrays, second.arrays)
    np.testing.assert_allclose(first.arrays["effect"], cpu.arrays["effect"])
    if model != "brainib-paper":
        assert np.corrcoef(first.arrays["importance"], cpu.arrays["importance"])[0, 1] > 0.8
    if model == "linear":
        np.testing.assert_allclose(first.arrays["topology"], cpu.arrays["topology"], atol=0.01)
