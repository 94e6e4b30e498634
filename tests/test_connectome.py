import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nilearn.connectome import ConnectivityMeasure
from sklearn.covariance import EmpiricalCovariance
from sklearn.preprocessing import StandardScaler

from brainib import BrainibError
from brainib_core.connectome.connectivity import fisher_z, hide_rare_edges, missing_regions, standardize
from brainib_core.connectome.graphs import strongest_edges, to_square
from brainib_core.connectome.regions import atlas_name, region_table


def series(seed=0, volumes=60, regions=8):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(volumes, regions)) + rng.normal(size=(volumes, 1))


@given(st.integers(0, 999), st.integers(2, 30))
def test_fisher_z_matches_nilearn(seed, regions):
    signals = series(seed, regions=regions)
    measure = ConnectivityMeasure(EmpiricalCovariance(), kind="correlation", standardize="zscore_sample")
    expected = np.arctanh(measure.fit_transform([signals])[0][np.triu_indices(regions, 1)])
    np.testing.assert_allclose(fisher_z(signals), expected, atol=1e-6)


def test_regions_on_different_scales_give_the_same_correlations():
    scales = 10.0 ** np.array([-200, -12, -6, 0, 3, 9, 30, 200])
    np.testing.assert_allclose(fisher_z((series() + 1000) * scales), fisher_z(series()), atol=1e-6)


@pytest.mark.parametrize("value", [0.0, 0.1, -7e5, np.nan, np.inf])
def test_a_flat_region_is_missing_and_disturbs_no_other(value):
    signals = series()
    signals[:, 2] = value
    square = to_square(torch.from_numpy(fisher_z(signals)), 8).numpy()
    assert np.flatnonzero(missing_regions(signals)).tolist() == [2]
    assert np.isnan(np.delete(square[2], 2)).all()
    others = np.delete(np.delete(square, 2, 0), 2, 1)[np.triu_indices(7, 1)]
    np.testing.assert_allclose(others, fisher_z(np.delete(signals, 2, 1)), atol=1e-6)


def test_identical_regions_give_a_finite_edge():
    assert np.isfinite(fisher_z(series()[:, [0, 0, 1]])).all()


@given(st.integers(0, 999), st.integers(5, 40))
def test_graph_is_the_top_fifth_by_absolute_value_without_the_diagonal(seed, regions):
    edges = np.random.default_rng(seed).normal(size=regions * (regions - 1) // 2).astype(np.float32)
    chosen = strongest_edges(edges, 0.2)
    assert set(np.flatnonzero(chosen)) == set(np.argsort(-np.abs(edges))[: round(len(edges) / 5)])
    adjacency = to_square(torch.from_numpy(chosen), regions)
    assert adjacency.equal(adjacency.T)
    assert not adjacency.diagonal().any()


def test_a_missing_edge_is_never_in_the_graph():
    edges = np.array([np.nan] * 9 + [-0.1], np.float32)
    assert np.flatnonzero(strongest_edges(edges, 0.5)).tolist() == [9]


def test_standardize_matches_scikit_learn_and_gives_missing_edges_no_weight():
    edges = np.random.default_rng(0).normal(2, 3, (20, 6)).astype(np.float32)
    edges[:4, 0], edges[:, 1] = np.nan, 0.5
    np.testing.assert_allclose(standardize(edges), np.nan_to_num(StandardScaler().fit_transform(edges)), atol=1e-5)


def test_an_edge_seen_in_too_few_subjects_is_missing_for_all():
    edges = np.ones((8, 2), np.float32)
    edges[:4, 0], edges[:3, 1] = np.nan, np.nan
    hide_rare_edges(edges, 5)
    assert np.isfinite(edges).sum(axis=0).tolist() == [0, 5]


def test_atlases():
    assert [len(region_table(name)) for name in ("AAL", "power-264")] == [116, 264]
    with pytest.raises(BrainibError, match="aal116 or power264"):
        atlas_name("aal3")
