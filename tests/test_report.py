"""The report, in a real browser, and the region tables behind it."""

import base64
import json
import os
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

import brainib
from brainib.region_tables import read_regions
from brainib.site.training import Volumes
from brainib_client.consent.rules import policy_objection
from brainib_client.folder import Policy
from brainib_core.connectome.regions import atlas_regions
from brainib_core.evaluation.counts import BOUNDARIES
from brainib_core.protocol.proposal import Proposal
from brainib_server.report.choices import on_choices, on_unvalidated
from brainib_server.report.run import load_run
from brainib_server.run_folder import RunFolder
from helpers import command, edited, run
from hospitals import Hospitals, approve

MARKUP, FORMULA = "</script><img src=x onerror=alert(1)>", '=HYPERLINK("x") $\\frac$ 脳'


@pytest.fixture(scope="module")
def hostile(cohort, tmp_path_factory):
    """A run in which every name that a user gives is markup or a formula."""
    folder, names = tmp_path_factory.mktemp("hostile"), {"site-1": MARKUP, "site-2": FORMULA, "patient": MARKUP}
    table = edited(cohort[1], folder / "table.csv", lambda frame: frame.replace(names))
    names = {"region_1": MARKUP, "region_2": FORMULA, "network 1": MARKUP, "network 2": FORMULA}
    regions = edited(cohort[1].with_name("regions.csv"), folder / "regions.csv", lambda frame: frame.replace(names))
    return run(
        cohort[0], table, folder / "run", model="brainib", explain=True, report=True, region_table=regions
    ).folder


@pytest.fixture(scope="module")
def confounded(tmp_path_factory):
    """A run with every option for the features, in which a third are patients, and age alone tells who."""

    def age_patients(frame):
        frame["age"] = frame.age.astype(int) + 60 * (frame.diagnosis == "patient")

    folder = tmp_path_factory.mktemp("confounded")
    cohort = brainib.SyntheticCohort(sites=(30, 30, 24), regions=8, effect=0.9, prevalence=(1 / 3, 1 / 3, 0.25))
    scans, table = cohort.write(folder)
    options = {"model": "brainib", "rounds": 6, "harmonize": "combat", "regress": "motion", "selection": True}
    table = edited(table, folder / "table.csv", age_patients)
    return run(scans, table, folder / "run", explain=True, report=True, **options)


def words_of(folder):
    return " ".join((folder / "report.html").read_text().split())


def proposal_of(study, sites):
    return Proposal.model_construct(study=study, roster=[SimpleNamespace(name=site) for site in sites], min_sites=1)


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "window-size=1280,800", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_the_page_alone_works_in_a_browser_without_errors_or_requests(hostile, browser, tmp_path):
    page = shutil.copy(hostile / "report.html", tmp_path / "alone.html").as_uri()
    browser.get_log("performance")
    browser.get(page)
    canvas, pictures = browser.find_element("tag name", "canvas"), set()
    for act in (
        lambda: None,
        lambda: ActionChains(browser).drag_and_drop_by_offset(canvas, 60, 20).perform(),
        lambda: canvas.send_keys(Keys.ARROW_LEFT),
        lambda: Select(browser.find_element("tag name", "select")).select_by_value("difference"),
    ):
        act()
        pictures.add(browser.execute_script("return arguments[0].toDataURL()", canvas))
    assert len(pictures) == 4
    assert base64.b64decode(browser.print_page()).startswith(b"%PDF")
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url for url in asked if not url.startswith(("data:", "chrome:"))} == {page}
    assert (
        browser.find_element("tag name", "h1").text
        == f"The model tells {MARKUP.casefold()} from control better than chance."
    )
    assert FORMULA in browser.find_element("tag name", "table").text
    assert not browser.find_elements("tag name", "img")
    assert len(browser.find_elements("css selector", "figure > svg")) == 9
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_figures_are_svg_and_names_are_text_in_the_tables(hostile):
    figures = list(hostile.glob("report-figures/*.svg"))
    assert [ElementTree.parse(path).getroot().tag for path in figures] == ["{http://www.w3.org/2000/svg}svg"] * 9
    tables = {
        path.stem: pd.read_csv(path)
        for folder in ("explanations", "report-tables")
        for path in hostile.glob(f"{folder}/*.csv")
    }
    assert not [
        name for name, table in tables.items() if table.map(lambda cell: str(cell).startswith("=")).any(axis=None)
    ]
    assert f"'{FORMULA}" in {*tables["edges"].name_a} & {*tables["sites"].site} & {*tables["networks"].network_a}
    assert tables["edges"].effect.min() < 0  # A negative number stays a number.
    assert tables["calibration"].n.sum() == 60


def test_the_tables_agree_with_each_other(hostile):
    tables = brainib.Results(hostile).explanations
    edges, networks, nodes = tables["edges"], tables["networks"].groupby("graph"), tables["regions"]
    assert list(edges.columns[:4]) == ["region_a", "region_b", "importance", "direction"]
    assert edges.importance.is_monotonic_decreasing
    assert networks.total.sum()["difference"] == pytest.approx(edges.subgraph_difference.sum())
    assert set(networks.edges.sum()) == {78}
    assert set(networks.top_edges.sum()) == set(tables["dominant"].groupby("graph").size()) == {16}
    best = tables["systems"].query("positive_rank == 1").set_index("measure").network
    means = nodes.groupby(["measure", "network"]).positive.mean()
    assert (best["degree"], best["path_length"]) == (means["degree"].idxmax(), means["path_length"].idxmin())


def test_the_command_writes_the_same_report_without_the_sites_and_takes_another_table(hostile, cohort, tmp_path):
    out = shutil.copytree(hostile, tmp_path / "run", ignore=shutil.ignore_patterns("sites", "report*", "*.csv"))
    assert command("report", out).returncode == 0
    assert (out / "report.html").read_bytes() == (hostile / "report.html").read_bytes()
    brainib.report(out, region_table=cohort[1].with_name("regions.csv"), quiet=True)
    assert "network 1" in set(brainib.Results(out).edges.network_a)
    failed = command("report", tmp_path)
    assert (failed.returncode, "holds no finished run" in failed.stderr) == (1, True)


def test_the_header_warns_of_a_signal_that_age_alone_matches(confounded, hostile):
    warning = "Its signal may come from the covariates"
    assert warning in words_of(confounded.folder).partition("</header>")[0]
    assert warning not in words_of(hostile)
    table = pd.read_csv(confounded.folder / "report-tables/covariates.csv", index_col="predictor")
    assert (table.auc["age"], table.sites["age"]) == (pytest.approx(1), 3)
    assert table.model_lead["age"] == pytest.approx(table.auc["model"] - 1, abs=1e-6)
    shares = pd.read_csv(hostile / "report-tables/site-shares.csv", index_col="quantity")
    assert shares.share["harmonized"] == pytest.approx(0, abs=1e-6)
    assert shares.chance["measured"] == pytest.approx(2 / 59)


def test_the_page_describes_the_features_that_the_run_used(confounded, hostile):
    centred = "Each held-out site centred", "0 by construction"
    others = "Johnson WE", "Fortin JP", "regressed motion out", "Fisher z, less motion", "mean and variance, for each"
    for folder, said, unsaid in ((hostile, centred, others), (confounded.folder, others, centred)):
        page = words_of(folder)
        assert [words for words in (*said, *unsaid) if words in page] == list(said)


def test_thresholds_are_probabilities_at_the_folds_mean_prior(confounded):
    choices, tables = confounded.selection, confounded.folder / "report-tables"
    pd.testing.assert_frame_equal(pd.read_csv(tables / "selection.csv"), choices, check_dtype=False, atol=1e-6)
    prior = np.average(logit(choices.threshold[1:]), weights=confounded.sites.n[choices.held_out[1:]])
    thresholds = pd.read_csv(tables / "roc.csv").threshold[-2:0:-1].to_numpy()
    near = np.abs(BOUNDARIES) < 3
    assert prior < -0.3
    assert logit(thresholds[near]) == pytest.approx(BOUNDARIES[near] + prior, abs=1e-4)


def test_a_model_without_validation_is_not_said_to_have_chosen(confounded):
    finished = load_run(RunFolder(confounded.folder))
    study, results = finished.study, finished.results
    assert (on_unvalidated(study, results), "inner folds chose" in on_choices(study, results)) == ("", True)
    for choice in results.selection[:2]:
        choice.validated = 0
    assert not on_choices(study, results)
    assert "nothing for the final model and 1 of the 3 folds" in on_unvalidated(study, results)


def test_the_briefing_counts_the_bytes_that_were_released(confounded):
    finished = load_run(RunFolder(confounded.folder))
    volumes = Volumes(proposal_of(finished.study, finished.results.sites))
    sent = {name: entry.bytes / 3 for name, entry in finished.ledger.topics.items()}
    assert volumes.training("selection") == sent["train_selection"]
    assert volumes.training("model") == sent["train"] / finished.results.rounds * 6
    assert volumes.validation() == sent["validate"]
    assert volumes.moments() == sent["fit"] + sent["fit_selection"] + sent["fit_halves"]


def test_the_briefing_names_blocks_moments_and_what_is_left_in(tmp_path, capsys):
    hospitals = Hospitals(tmp_path)
    hospitals.prepare(hospitals.rows[:30].assign(sex="F"))
    proposal = hospitals.propose(model={"name": "brainib"}, features={"harmonize": "pooled", "regress": "age,sex"})
    approve(hospitals.here, proposal, quiet=False)
    briefing = capsys.readouterr().out
    expected = "features.harmonize pooled", "--no-selection", "this site alone", "out age.", "leaves in sex:"
    assert [words for words in expected if words not in briefing] == []
    larger = proposal_of(proposal.study, "abcde")
    assert "--no-selection" in policy_objection(larger, Policy(min_sites=4), exposed=False).explanation
    assert "--no-selection" not in policy_objection(proposal, Policy(min_sites=4), exposed=False).explanation


def test_a_run_without_explanations_has_a_report_that_counts_no_small_group(cohort, tmp_path):
    def blank(frame):
        frame.loc[0, "diagnosis"] = ""

    results = run(cohort[0], edited(cohort[1], tmp_path / "table.csv", blank), tmp_path / "run", report=True)
    page = (results.folder / "report.html").read_text()
    assert "<td>No label</td><td>fewer than 5</td>" in page
    assert "This run has no explanations" in page
    assert ("inner folds" in page, "something else" in page, results.selection.empty) == (False, False, True)
    with pytest.raises(brainib.BrainibError, match="--no-explain"):
        _ = results.edges


@pytest.mark.parametrize(
    "text",
    [
        "name,network,x,y,z\nA,Visual,1.5,-2,3\nB,Cerebellum,4,5,6\nC,Visual,7,8,9",
        "My atlas\n\nIndex;ROI name;System;X;Y;Z\n2;B;Cerebellum;4;5;6\n1;A;Visual;1,5;\N{MINUS SIGN}2;3\n"
        "3;C;visual;7;8;9\n;;;;;",
        "id\tlabel\tnetwork\tR\tA\tS\n0\tBackground\t\t\t\t\n30\tA\tVisual\t1.5\t-2\t3\n20\tB\tCerebellum\t4\t5\t6\n"
        "10\tC\tVisual\t7\t8\t9",
    ],
)
def test_region_tables_as_people_save_them(tmp_path, text):
    (path := tmp_path / "regions.csv").write_text(text)
    regions = read_regions(path)
    assert (regions.names, regions.networks) == (list("ABC"), ["Visual", "Cerebellum", "Visual"])
    assert regions.coordinates == [(1.5, -2, 3), (4, 5, 6), (7, 8, 9)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,network\nA,V\nB,V", "lists 2 regions, and the study has views of 13"),
        ("name,x,y\nA,1,2", "x, y only"),
        ("name,x,y,z\nA,1,,3", "MNI millimetres"),
        ("name,x,y,z\nA,120,150,90", "MNI millimetres"),
        ("one,two\nA,V", "no header row"),
    ],
)
def test_a_wrong_region_table_stops_before_training(cohort, tmp_path, text, message):
    (path := tmp_path / "regions.csv").write_text(text)
    with pytest.raises(brainib.BrainibError, match=message):
        run(*cohort, tmp_path / "run", region_table=path)
    assert not (tmp_path / "run").exists()


def test_the_perturbation_goes_to_the_cerebellum(cohort, tmp_path):
    assert atlas_regions("aal116", 116).cerebellum == tuple(range(91, 117))
    table = cohort[1].with_name("regions.csv")
    table = edited(table, tmp_path / "regions.csv", lambda frame: frame.replace("network 4", "Cerebellum"))
    folder = run(*cohort, tmp_path / "run", region_table=table, explain=True).folder
    assert brainib.load_model(folder / "model.safetensors")[1].explain.perturbed_regions == ((11, 12, 13),)
