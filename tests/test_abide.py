"""Real ABIDE, from the raw files."""

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from helpers import pooled_features, run


def abide(real_data, atlas, out, **options):
    scans = real_data / "abide" / "cpac" / "filt_noglobal" / f"rois_{atlas}"
    results = run(scans, real_data / "abide" / "Phenotypic_V1_0b_preprocessed1.csv", out, preset="abide", **options)
    assert (results.overall.n, len(results.sites)) == (871, 17)
    assert results.overall.accuracy < 0.75, "on held-out ABIDE sites, this means a leak"
    return results


@pytest.fixture(scope="module")
def linear_on_aal(real_data, tmp_path_factory):
    return abide(real_data, "aal", tmp_path_factory.mktemp("aal"), explain=True, report=True)


@pytest.mark.parametrize(("atlas", "flat"), [("aal", 54), ("ho", 201)])
def test_linear(real_data, request, tmp_path, atlas, flat):
    results = request.getfixturevalue("linear_on_aal") if atlas == "aal" else abide(real_data, atlas, tmp_path)
    assert results.overall.auc >= 0.70
    assert results.overall.accuracy >= 0.65
    assert results.exclusions.reason.value_counts().to_dict() == {"no scan": 241}
    assert pd.read_csv(results.folder / "sites" / "quality.csv").missing_regions.count() == flat

    sites, scores = pooled_features(results, "DX_GROUP", "1"), []
    trained = pooled_features(results, "DX_GROUP", "1", covered=True)
    for held_out, (features, _) in sites.items():
        ours = load_file(results.folder / "folds" / f"{held_out}.safetensors")
        scores.append(expit(features @ ours["weight"] + ours["bias"]))
        if held_out in ("NYU", "CALTECH"):
            x, y = map(np.concatenate, zip(*(trained[site] for site in sites if site != held_out), strict=True))
            oracle = LogisticRegression(alpha=x.shape[1] / 2, tol=1e-9, max_iter=1000).fit(x, y)
            np.testing.assert_allclose(scores[-1], oracle.predict_proba(features)[:, 1], atol=1e-3)
    exact = roc_auc_score(np.concatenate([labels for _, labels in sites.values()]), np.concatenate(scores))
    assert results.overall.auc == pytest.approx(exact, abs=0.003)


def test_the_linear_models_explanation(linear_on_aal):
    tables = linear_on_aal.explanations
    assert 0.005 < tables["fidelity"].set_index("share").gap[0.05] < 0.04
    assert tables["checks"].correlation.abs().max() < 0.5
    assert tables["systems"].network.nunique() == 9
    assert tables["edges"].significant.any()


def test_the_default_model(real_data, tmp_path):
    settings = {"selection": {"strengths": [1]}}  # 17 folds, two strengths and 24 rounds take minutes.
    results = abide(real_data, "aal", tmp_path / "run", settings=settings, model="brainib", rounds=4, folds=3)
    assert results.overall.auc >= 0.70
    assert results.overall.accuracy >= 0.64


def test_the_default_model_runs_on_harvard_oxford(real_data, tmp_path):
    settings = {"selection": False, "features": {"harmonize": "combat"}}
    assert (
        abide(real_data, "ho", tmp_path / "run", settings=settings, model="brainib", rounds=3, folds=2).overall.auc
        > 0.6
    )
