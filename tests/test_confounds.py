"""How well the covariates predict the label, and how much the sites differ, against pooled computations."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import zscore
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import brainib
from brainib_core.explain.confounds import predictors
from helpers import edited, explained, run


@pytest.fixture(scope="module")
def confounded(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("confounded"), np.random.default_rng(0)
    scans, table = brainib.SyntheticCohort(sites=(60, 52, 48), regions=8).write(folder)

    def confound(frame):
        patient = frame.diagnosis == "patient"
        frame["age"] = rng.uniform(20, 50, len(frame)) - 6 * patient
        frame["mean_fd"] = rng.uniform(0, 0.2, len(frame)) + 0.06 * patient

    settings = {"features": {"harmonize": "pooled"}, "explain": {"splits": 0}}
    results = run(scans, edited(table, table, confound), folder / "run", settings, explain=True)
    return results, explained(results.folder).summary, pd.read_csv(table)


def test_the_covariates_auc_is_that_of_a_held_out_regression(confounded):
    _, summary, table = confounded
    table = table.assign(sex=1.0 * (table.sex == "M"), label=table.diagnosis == "patient")
    columns = table.groupby("site")[["age", "sex", "mean_fd"]].transform(zscore)
    aucs = []
    for site, own in table.groupby("site"):
        ridge = Ridge(fit_intercept=False).fit(columns[table.site != site], table.label[table.site != site])
        scores = ridge.predict(columns.loc[own.index]), own.age, own.mean_fd
        aucs.append([len(own) * roc_auc_score(own.label, score) for score in scores])
    found = [summary.scores[name].auc for name in ("covariates", "age", "motion")]
    assert found == pytest.approx(np.sum(aucs, axis=0) / len(table), abs=1e-6)
    assert found[1] < 0.4 < 0.7 < found[2] < found[0]
    assert summary.predictors == {"age": 3, "sex": 3, "motion": 3}


def test_the_sites_share_is_that_of_an_analysis_of_variance(confounded):
    results, summary, _ = confounded
    sites = [brainib.Store(results.folder / "sites" / site).connectivity() for site in results.sites.index]
    within = sum(len(own) * own.var(axis=0, dtype=float).sum() for own in sites)
    everyone = np.concatenate(sites)
    assert summary.site_shares["measured"] == pytest.approx(
        1 - within / (len(everyone) * everyone.var(axis=0).sum()), abs=1e-5
    )
    assert summary.site_shares["harmonized"] > summary.site_shares["measured"] > 0.1  # Pooled scaling removes none.


def test_a_covariate_known_for_few_of_a_class_is_not_set_against_the_label():
    covariates = np.where(np.arange(40)[:, None] < [19, 16, 15], np.nan, np.arange(40.0)[:, None])
    assert predictors(covariates, np.arange(40) < 20, np.arange(40), 5).any(axis=0).tolist() == [False, False, True]


def test_sex_is_not_set_against_the_label_where_a_class_has_few_of_one():
    labels = np.arange(40) < 20
    for women, used in ((4, False), (5, True), (0, True)):
        sexes = np.isin(np.arange(40), [*range(women), *range(30, 40)])
        covariates = np.column_stack([np.arange(40.0), sexes, np.full(40, np.nan)])
        assert predictors(covariates, labels, np.arange(40), 5).any(axis=0).tolist() == [True, used, False]
