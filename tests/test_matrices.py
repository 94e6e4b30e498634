"""Ready connectivity, however it was saved, gives the time series' own edges."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nilearn.connectome import sym_matrix_to_vec
from scipy.io import matlab, savemat
from scipy.spatial.distance import squareform

import brainib
from brainib_client import mat5
from brainib_client.cache import Cache
from brainib_client.exclusions import Unusable
from brainib_client.finding.runs import Run
from brainib_client.layout import survey
from brainib_client.reader import Reader
from brainib_client.timeseries import read_series
from brainib_core.connectome.connectivity import fisher_z
from brainib_core.protocol.study import Graphs
from helpers import reasons, run

SIDE = 60
SERIES = [scans[0] for *_, scans in brainib.SyntheticTasks(6, SIDE, 50, subnetwork=9).people()]
NAMES = [f"area {chr(97 + at % 26)}{at}x" for at in range(SIDE)]


def z(r, diagonal=0.0):
    values = np.arctanh(r - np.eye(len(r)))
    np.fill_diagonal(values, diagonal)
    return values


def ragged(path, r):
    path.write_text("\n".join(" ".join(map(str, row[: at + 1])) for at, row in enumerate(r)))


FORMS = {
    "square.npy": lambda path, r: np.save(path, r),
    "no diagonal.npy": lambda path, r: np.save(path, r - np.eye(SIDE)),
    "z.npy": lambda path, r: np.save(path, z(r)),
    "z with inf.npy": lambda path, r: np.save(path, z(r, np.inf)),
    "z with nan.tsv": lambda path, r: pd.DataFrame(z(r, np.nan)).to_csv(path, sep="\t", na_rep="n/a"),
    "covariance.npy": lambda path, r: np.save(path, r * np.outer(*[np.arange(SIDE) + 9] * 2)),
    "upper half.npy": lambda path, r: np.save(path, np.triu(r, 1)),
    "lower half.csv": lambda path, r: np.savetxt(path, np.tril(r), delimiter=","),
    "squareform.npy": lambda path, r: np.save(path, squareform(r, checks=False).astype("f4")),
    "nilearn.npy": lambda path, r: np.save(path, sym_matrix_to_vec(r, discard_diagonal=True)),
    "nilearn with diagonal.npy": lambda path, r: np.save(path, sym_matrix_to_vec(r)),
    "upper with diagonal.npy": lambda path, r: np.save(path, r[np.triu_indices(SIDE)]),
    "z column.txt": lambda path, r: np.savetxt(path, squareform(z(r), checks=False), "%.6f"),
    "row.csv": lambda path, r: np.savetxt(path, squareform(r, checks=False)[None], delimiter=","),
    "ragged.txt": ragged,
    "matlab.mat": lambda path, r: savemat(path, {"FC": r, "TR": 2.0, "atlas": "mine"}, do_compression=True),
    "xcpd.tsv": lambda path, r: pd.DataFrame(r, NAMES, NAMES).to_csv(path, sep="\t", index_label="Node"),
    "excel.csv": lambda path, r: pd.DataFrame(r, NAMES, NAMES).to_csv(path, sep=";", decimal=",", encoding="utf-8-sig"),
}


def read(folder, form, save, series=SERIES, **declared):
    paths = [folder / f"{at} {form}" for at in range(len(series))]
    for path, own in zip(paths, series, strict=True):
        save(path, np.corrcoef(own.T))
    found = survey("view", list(map(read_series, paths)), None, declared.get("layout"), declared.get("values"))
    return [Reader([found], Graphs()).read([(Run(path, path.stem),)], Cache())[0] for path in paths]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_time_series_edges(tmp_path, form):
    for scan, series in zip(read(tmp_path, form, FORMS[form]), SERIES, strict=True):
        np.testing.assert_allclose(scan.edges, fisher_z(series), atol=2e-6)


def test_what_the_files_do_not_show_is_asked_for_and_never_guessed(tmp_path):
    weak = np.random.default_rng(0).normal(size=(6, 900, SIDE))
    with pytest.raises(brainib.BrainibError, match="--layout upper-triangle"):
        read(tmp_path, "a.npy", FORMS["nilearn.npy"], weak)
    with pytest.raises(brainib.BrainibError, match="--values correlation"):
        read(tmp_path, "a.npy", FORMS["nilearn.npy"], weak, layout="lower-triangle")
    scans = read(tmp_path, "a.npy", FORMS["nilearn.npy"], weak, layout="lower-triangle", values="correlation")
    np.testing.assert_allclose(scans[0].edges, fisher_z(weak[0]), atol=1e-6)


@pytest.mark.parametrize("filler", [0, np.nan])
def test_an_empty_region_is_missing(tmp_path, filler):
    def save(path, r):
        r[4], r[:, 4] = filler, filler
        np.save(path, r)

    scan = read(tmp_path, "a.npy", save)[0]
    assert (scan.scan.missing_regions, np.isnan(scan.edges).sum()) == ([5], SIDE - 1)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: savemat(path, {"r": np.eye(4), "z": np.eye(4)}), "arrays r, z"),
        (lambda path: savemat(path, {"result": {"r": np.eye(4)}}), "outside any struct"),
        (lambda path: path.write_bytes(b"MATLAB 7.3".ljust(124) + b"\x00\x02IM" + bytes(400)), "not a readable MAT"),
        (lambda path: path.write_bytes(b"nothing"), "a.mat"),
    ],
)
def test_a_mat_file_that_cannot_be_used_says_why(tmp_path, save, message):
    save(tmp_path / "a.mat")
    with pytest.raises(Unusable, match=message):
        read_series(tmp_path / "a.mat")


def test_sites_that_hold_time_series_r_and_z_give_the_same_study(cohort, clean, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for at, path in enumerate(sorted(cohort[0].iterdir())):
        series = np.loadtxt(path, skiprows=1)
        r = np.corrcoef(series.T)
        np.save(scans / path.stem, series if at < 24 else r if at < 44 else z(r, np.inf))
    np.testing.assert_allclose(run(scans, cohort[1], tmp_path / "run").sites.auc, clean.sites.auc)
    np.save(scans / "sub-0030_timeseries.npy", np.full((13, 13), 400.0) - 400 * np.eye(13))
    assert reasons(run(scans, cohort[1], tmp_path / "counts")) == {"sub-0030": "wrong values"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda r: np.vstack([r, r.sum(axis=0)]),
        lambda r: np.insert(r, 9, np.nan, axis=1),
        lambda r: r + np.pad([[0.5]], ((3, SIDE - 4), (7, SIDE - 8))),
    ],
)
def test_a_damaged_matrix_is_not_taken_for_a_time_series(tmp_path, damage):
    with pytest.raises(Unusable, match="nearly a symmetric matrix"):
        read(tmp_path, "a.npy", lambda path, r: np.save(path, damage(r)), layout="time-by-regions")


def test_files_that_matlab_wrote_are_read_as_scipy_reads_them():
    """SciPy ships files of every version, byte order and class."""
    compared = 0
    for path in Path(matlab.__file__).with_name("tests").glob("data/test*_[5-7]*.mat"):
        if "hdf5" in path.name or "string" in path.name:  # SciPy cannot list those.
            continue
        ours = {one.name: one for one in mat5.variables(path.read_bytes()) if one}
        listed = {
            name for name, _, kind in matlab.whosmat(path) if kind.startswith(("double", "single", "int", "uint"))
        }
        assert set(ours) == listed - {"__function_workspace__"}
        for name, theirs in matlab.loadmat(path, variable_names=list(ours)).items():
            if name in ours and not np.iscomplexobj(theirs):
                np.testing.assert_array_equal(ours[name].read(), theirs, strict=True)
                compared += 1
    if not compared:
        pytest.skip("this SciPy has no test data")
