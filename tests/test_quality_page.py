"""The data manager's page and lists, from stores built by hand."""

import base64
import csv
import io
import re
import subprocess
import sys
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from brainib_client import exclusions
from brainib_client.exclusions import Exclusion
from brainib_client.lists import QUALITY, QUALITY_PAGE, write_lists, write_site_lists
from brainib_client.quality import figures, similarity
from brainib_client.quality.remedies import REMEDIES
from brainib_client.store import Manifest, Quality, Scan, Store, Subject
from brainib_core.connectome.connectivity import edge_count
from brainib_core.protocol.denoising import Denoising, Preparation
from brainib_core.protocol.study import Graphs, View

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def alike(count, regions=20, seed=0):
    rng = np.random.default_rng(seed)
    shared = rng.normal(0.3, 0.25, edge_count(regions))
    return (shared + rng.normal(0, 0.2, (count, len(shared)))).astype("f4")


def build(path, *edges, scan=lambda row: {}, atlas=None, **manifest):
    views = [
        View(name=f"view-{at}", regions=int((2 * view.shape[1]) ** 0.5) + 1, atlas=atlas)
        for at, view in enumerate(edges, 1)
    ]
    plain = {"file": "scan.tsv", "volumes": 100, "missing_regions": [], "digest": ""}
    subjects = [
        Subject(id=f"{path.name}-{row}", covariates={"dx": "LABEL"}, scans=[Scan(**plain | scan(row))] * len(views))
        for row in range(len(edges[0]))
    ]
    fields = {"site": path.name, "views": views, "graphs": Graphs(), "subjects": subjects, "exclusions": []} | manifest
    with Store.writing(path, Manifest(**fields)) as append:
        for own in zip(*edges, strict=True):
            append([np.empty(0)] * len(own), own)
    return Store(path)


def written(folder, stores, cases=()):
    """Return the page, its visible text and the rows of quality.csv."""
    write_lists(folder, iter(cases), iter(stores))
    page = (folder / QUALITY_PAGE).read_text(encoding="utf-8")
    text = " ".join(unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])).split())
    return page, text, list(csv.DictReader((folder / QUALITY).read_text(encoding="utf-8").splitlines()))


def flags(rows):
    return {row["subject"]: row["outlier"] for row in rows if row["outlier"]}


def test_clean_time_series_give_a_page_without_empty_sections_or_labels(tmp_path):
    page, text, rows = written(tmp_path, [build(tmp_path / "a", alike(12))])
    assert text.startswith("Subject-level data: this page must not be shared")
    assert "12 subjects can be used, and nothing needs action" in text
    absent = ("Exclusions", "Notes", "FD", "Coverage", "Registration", "Recipe", "Flat", "Runs", "None", "nan", "LABEL")
    assert not [word for word in absent if word in text]
    assert "default-src 'none'" in page
    assert all(target.startswith(("data:", "#")) for target in re.findall(r'(?:src|href)="([^"]*)', page))
    assert ",".join(rows[0]) == (
        "site,subject,file,volumes,missing_regions,runs,repetition_time,scrubbed,coverage,mean_fd,max_fd,"
        "registration,similarity,outlier,notes"
    )


def test_measures_from_images_are_drawn_listed_and_flagged(tmp_path):
    def scan(row):
        quality = Quality(
            repetition_time=0.72,
            scrubbed=3,
            coverage=0.7 if row == 1 else 0.97,
            mean_fd={0: 0.39, 3: 0.0}.get(row, 0.08),
            max_fd=5.0,
            motion=[0.0, 0.4, 5.0],
            registration=0.6 if row == 2 else 0.9,
            notes=[f"the sidecar says 0.72 s, and the header {row + 1} s"] if row < 3 else [],
        )
        preparation = Preparation.IN_PART if row == 4 else Preparation.BY_RECIPE
        return {"quality": quality, "runs": 2, "preparation": preparation, "missing_regions": [1] if row < 5 else [116]}

    recipe = Denoising(max_mean_fd=0.4, min_coverage=0.6)
    page, text, rows = written(
        tmp_path, [build(tmp_path / "a", alike(9, 116), scan=scan, atlas="aal116", denoising=recipe)]
    )
    assert flags(rows) == {"a-0": "high motion", "a-1": "low coverage", "a-2": "poor registration"}
    assert list(rows[0].values())[5:12] == ["2", "0.72", "3", "0.97", "0.39", "5", "0.9"]
    expected = (
        "9 subjects can be used",
        "limit 0.40",
        "limit 25%",
        "under 60%",
        "max_mean_fd = 0.4",
        "1 Precentral_L 5 55.6%",
    )
    assert not [phrase for phrase in (*expected, "116 Vermis_10 4", "1 scan (a-4)") if phrase not in text]
    assert page.count("<h3>the sidecar says") == 1
    assert page.count('d="M0 20V20h1V10h1V0h1V20"') == 9
    assert page.count("<img") == 4
    assert set(re.findall(r'href="#([^"]+)', page)) <= set(re.findall(r'id="([^"]+)', page))


def test_outliers_are_judged_within_a_site_and_view(tmp_path):
    first, second = alike(12), alike(12, 30)
    first[3] = first[3, ::-1].copy()
    second[5] += 0.6
    stores = [
        build(tmp_path / "a", first, second),
        build(tmp_path / "b", alike(8, seed=1) + 0.6, alike(8, 30, seed=1)),
        build(tmp_path / "c", first[:7], second[:7]),
    ]
    _, text, rows = written(tmp_path, stores)
    assert flags(rows[0::2]) == {"a-3": "unlike the others"}
    assert flags(rows[1::2]) == {"a-5": "strong connectivity"}
    assert "27 subjects can be used" in text
    assert "fewer than 8 scans, as at c." in text


def test_similarity_is_to_the_mean_of_the_others_over_shared_edges(monkeypatch):
    monkeypatch.setattr(similarity, "_CHUNK", 400)
    edges = alike(5)
    edges[0, 1:30] = edges[1:, 0] = np.nan
    for row, found in enumerate(similarity.compare(edges).similarity):
        own, others = edges[row, 1:], np.nanmean(np.delete(edges, row, axis=0)[:, 1:], axis=0)
        assert found == pytest.approx(np.corrcoef(own[own == own], others[own == own])[0, 1], abs=1e-6)


def test_a_matrix_has_each_edge_in_its_place_and_a_bounded_size():
    def pixels(edges, regions):
        encoded = figures.matrix_image(edges, regions, 1).partition(",")[2]
        return np.array(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB"))

    (blue, _, white, _, red), grey = figures.COLOURS, figures.MISSING_COLOUR
    drawn = [[f"#{bytes(pixel).hex()}" for pixel in row] for row in pixels(np.array([-3, 0, 1, np.nan, 0, 3]), 4)]
    assert drawn == [
        [grey, blue, white, red],
        [blue, grey, grey, white],
        [white, grey, grey, red],
        [red, white, red, grey],
    ]
    assert pixels(np.zeros(edge_count(1000)), 1000).shape == (300, 300, 3)


def test_every_documented_reason_has_a_remedy():
    manual = (Path(__file__).parents[1] / "docs" / "inputs.md").read_text(encoding="utf-8")
    table = re.findall(r"^\| (.+?) \|", manual.partition("## Exclusions")[2].partition("\n## ")[0], re.MULTILINE)[1:]
    documented = {reason for cell in table for reason in cell.split(", ")}
    assert "no scan" in documented
    assert documented | {value for name, value in vars(exclusions).items() if name.isupper()} <= set(REMEDIES)


def test_exclusions_are_grouped_and_count_a_subject_once(tmp_path):
    cases = [
        ("a", Exclusion("a-0", "repeated row")),
        ("a", Exclusion("a-1", "no label")),
        ("a", Exclusion("a-1", "a new reason", "its detail")),
        ("a", Exclusion("x", exclusions.TOO_MUCH_MOTION, "0.9 mm")),
        ("a", Exclusion("y", exclusions.TOO_MUCH_MOTION, "0.8 mm")),
        ("", Exclusion("", "file matches no row", "stray.tsv")),
    ]
    _, text, _ = written(tmp_path, [build(tmp_path / "a", alike(4))], cases)
    assert "Quality control at a 3 subjects can be used, with things to check 3 usable 3 left out" in text
    assert "Exclusions too much motion 2 left out" in text
    assert text.count("max_mean_fd") == 1
    assert not [
        phrase for phrase in ("repeated row 1 kept", "a new reason", "its detail", "stray.tsv") if phrase not in text
    ]


def test_users_text_stays_text(tmp_path):
    markup = '<script>"{{ 1 }}`</script>'
    own = {"file": markup, "missing_regions": [1], "quality": Quality(notes=[markup])}
    store = build(tmp_path / "a", alike(2), scan=lambda row: own, site=markup, region_names=[(markup,) * 20])
    page, text, _ = written(tmp_path, [store], [("b", Exclusion(markup, markup, "caf\udce9.tsv"))])
    assert "<script" not in page
    assert f"1 {markup} 2" in text
    assert "caf?.tsv" in text


@pytest.mark.parametrize("edges", [alike(1), alike(9, 2), np.zeros((9, 3)), np.full((9, 3), np.nan)])
def test_degenerate_cohorts_give_a_page(tmp_path, edges):
    _, text, rows = written(tmp_path, [build(tmp_path / "a", edges, atlas="own.nii")])
    assert "nan" not in text
    assert not any(row["similarity"] for row in rows)


def test_a_page_needs_no_usable_subject(tmp_path):
    assert "No subject can be used" in written(tmp_path, [])[1]
    store = build(tmp_path / "a", alike(0), exclusions=[Exclusion("1", exclusions.WRONG_SPACE)], denoising=Denoising())
    write_site_lists(store)
    page = (store.path / QUALITY_PAGE).read_text(encoding="utf-8")
    assert not [phrase for phrase in ("No subject can be used", "--raw", "<code>standard</code>") if phrase not in page]


def test_no_plotting_library_is_loaded():
    script = "import sys, brainib_client.lists; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
