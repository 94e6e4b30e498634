"""Matrix roots, ComBat and the regression of covariates, against scipy, neuroCombat and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from neuroCombat import neuroCombat
from scipy.linalg import sqrtm
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score

import brainib
from brainib_client.adjustment import regressors, training_regressors, without
from brainib_core.connectome.connectivity import fisher_z
from brainib_core.connectome.roots import matrix_roots
from brainib_core.errors import BrainibError
from brainib_core.model_file import load_model
from brainib_core.protocol.requests import Job
from brainib_core.protocol.study import Study
from brainib_server.run_folder import RunFolder
from helpers import edited, run

UPPER = np.triu_indices(9, k=1)
REGRESSING = Study.model_validate(
    {
        "label": {"positive": "a", "negative": "b"},
        "views": [{"name": "v", "regions": 9}],
        "features": {"regress": "Motion, age,SEX"},
    }
)


def stored(results):
    """Each site's Fisher z and labels."""
    stores = {site: brainib.Store(results.folder / "sites" / site) for site in results.sites.index}
    return {
        site: (
            store.connectivity(),
            np.array([s.covariates["diagnosis"] == "patient" for s in store.manifest.subjects]),
        )
        for site, store in stores.items()
    }


@pytest.mark.filterwarnings("ignore:Matrix is singular")
@given(st.integers(0, 1_000), st.integers(4, 40))
def test_the_root_is_scipys_and_a_flat_region_is_left_out(seed, volumes):
    series = np.random.default_rng(seed).normal(size=(volumes, 9))
    flat = np.where(np.arange(9) == 4, 0, series)
    whole, gapped = matrix_roots(np.array([fisher_z(series), fisher_z(flat)]), 9)
    assert np.allclose(whole, sqrtm(np.corrcoef(series.T)).real[UPPER], atol=1e-3)
    expected = sqrtm(np.corrcoef(np.delete(series, 4, axis=1).T)).real[np.triu_indices(8, k=1)]
    assert np.array_equal(np.isnan(gapped), np.isnan(fisher_z(flat)))
    assert np.allclose(gapped[np.isfinite(gapped)], expected, atol=1e-3)


def test_federated_combat_is_neurocombat_on_the_pooled_data(cohort, tmp_path, sites):
    results = run(*cohort, tmp_path / "run", {"features": {"harmonize": "ComBat"}})
    data = {name: site.learner.everyone.edges[0] for name, site in sites.items()}
    for held_out in (None, "site-3"):
        model = load_model(RunFolder(results.folder).model(held_out))[0]
        names = [name for name in data if name != held_out]
        batch = pd.DataFrame({"site": np.repeat(names, [len(data[name]) for name in names])})
        expected = neuroCombat(np.concatenate([data[name] for name in names]).T.astype(float), batch, "site")["data"].T
        job = Job(held_out=held_out, subjects=1)
        scaled = [sites[name].learner.scalings(job, model, training=True)[0].apply(data[name]) for name in names]
        ours = np.concatenate(scaled) * model.fitted.spread.numpy() + model.fitted.mean.numpy()
        assert np.abs(ours - expected).max() < 1e-4
    # The site that the fold never saw loses most of its offset too, from its unlabelled scans.
    unseen = sites["site-3"].learner.scalings(job, model, training=False)[0].apply(data["site-3"])
    raw = (data["site-3"] - model.fitted.mean.numpy()) / model.fitted.spread.numpy()
    assert np.abs(unseen.mean(axis=0)).mean() < 0.2 * np.abs(raw.mean(axis=0)).mean()


def test_pooled_scaling_takes_nothing_from_the_held_out_site(cohort, tmp_path):
    results = run(*cohort, tmp_path / "run", {"features": {"harmonize": "pooled"}})
    data = stored(results)
    edges, labels = data.pop("site-2")
    training, classes = map(np.concatenate, zip(*data.values(), strict=True))
    within = np.concatenate([own - own.mean(axis=0) for own, _ in data.values()]).std(axis=0)
    oracle = LogisticRegression(alpha=78 / 2, tol=1e-9).fit((training - training.mean(axis=0)) / within, classes)
    expected = oracle.predict_proba((edges - training.mean(axis=0)) / within)[:, 1]
    model = load_model(results.folder / "folds" / "site-2.safetensors")[0].state_dict()
    scaled = (edges - model["fitted.mean"].numpy()) / model["fitted.spread"].numpy()
    assert np.allclose(expit(scaled @ model["weight"].numpy() + model["bias"].item()), expected, atol=1e-3)
    assert results.sites.auc["site-2"] == pytest.approx(roc_auc_score(labels, expected))
    assert results.sites.accuracy["site-2"] == pytest.approx(((expected > 0.5) == labels).mean())


def test_regression_leaves_scikit_learns_residuals():
    rng = np.random.default_rng(0)
    covariates = np.column_stack([rng.uniform(20, 60, 60), np.arange(60) % 2, rng.uniform(0, 0.3, 60)])
    edges = (rng.normal(size=(60, 36)) + covariates @ rng.normal(size=(3, 36)) / 9).astype(np.float32)
    expected = edges - LinearRegression().fit(covariates, edges).predict(covariates) + edges.mean(axis=0)
    assert np.allclose(without([edges], regressors(REGRESSING, covariates))[0], expected, atol=1e-4)


@pytest.mark.parametrize(("women", "used"), [(1, False), (2, False), (4, False), (5, True)])
def test_a_covariate_that_would_single_a_few_out_is_not_regressed_in_training(women, used):
    """All controls are female, so sex less the label is the few female patients."""
    labels, ages = np.arange(40) < 20, np.random.default_rng(0).uniform(20, 60, 40)
    covariates = np.column_stack([ages, np.arange(40) < 20 - women, np.full(40, np.nan)])
    assert regressors(REGRESSING, covariates).any(axis=0).tolist() == [True, True, False]
    assert training_regressors(REGRESSING, covariates, np.arange(40), [labels]).any(axis=0).tolist() == [
        True,
        used,
        False,
    ]


def test_regressing_motion_removes_a_signal_that_is_motion_alone(tmp_path):
    rng, rows = np.random.default_rng(0), []
    (tmp_path / "scans").mkdir()
    for number in range(160):
        motion = rng.uniform(0, 0.2) + 0.12 * (number % 2)
        series = rng.normal(size=(150, 10)) + np.sqrt(4 * motion) * rng.normal(size=(150, 1))
        np.save(tmp_path / "scans" / f"sub-{number:03d}.npy", series)
        rows.append((f"sub-{number:03d}", f"s{number // 40}", ("control", "patient")[number % 2], motion))
    table = tmp_path / "table.csv"
    pd.DataFrame(rows, columns=["participant_id", "site", "diagnosis", "mean_fd"]).to_csv(table, index=False)
    plain = run(tmp_path / "scans", table, tmp_path / "plain")
    adjusted = run(tmp_path / "scans", table, tmp_path / "adjusted", {"features": {"regress": ["motion"]}})
    assert plain.overall.within_site_auc > 0.85
    assert adjusted.overall.within_site_auc < 0.6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": {"regress": ["motion"]}}, "no column"),
        ({"features": {"regress": ["height"]}}, "'age', 'sex' or 'motion', not 'height'"),
        ({"features": {"harmonize": "combat"}, "model": {"name": "brainib-paper"}}, "needs model.standardize"),
        ({"model": {"graph_weight": 0, "linear_readout": False}}, "graph_weight must be above 0"),
        ({"features": {"regress": "age"}, "evaluate": "kfold"}, "needs whole sites"),
        ({"selection": {"strengths": [1, 1.0]}}, "twice"),
    ],
)
def test_settings_that_cannot_work_are_named(cohort, tmp_path, settings, message):
    table = edited(cohort[1], tmp_path / "table.csv", lambda frame: frame.drop(columns="mean_fd"))
    with pytest.raises(BrainibError, match=message):
        run(cohort[0], table, tmp_path / "run", settings)
