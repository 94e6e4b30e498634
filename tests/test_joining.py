"""Setting up sites and coordinators, and the mistakes that people make there."""

import tomllib

import pandas as pd
import pytest
import tomli_w
from cryptography import x509
from typer.testing import CliRunner

import brainib
from brainib import BrainibError
from brainib.cli import app
from brainib.site.data import label_codes
from brainib_client.folder import SiteFolder
from brainib_core.protocol.study import Label, Study
from brainib_server import certificates
from brainib_server.folder import CoordinatorFolder
from hospitals import approve


def set_data(site, **data):
    settings = tomllib.loads(site.settings_file.read_text())
    site.settings_file.write_text(tomli_w.dumps(settings | {"data": settings["data"] | data}))


def test_keys_are_private_and_neither_card_nor_kit_holds_one(hospitals):
    here, home = hospitals.here, hospitals.coordinator
    for path in (here.path, here.keys_file, home.path, home.authority_key, home.server_key, home.signing_key_file):
        assert path.stat().st_mode & 0o077 == 0
    public = here.card_file.read_text() + here.kit_file.read_text()
    secrets = [here.keys.signing, here.keys.agreement, here.keys.node, here.keys.secret, "PRIVATE"]
    assert not [secret for secret in (*secrets, home.signing_key().private_bytes_raw().hex()) if secret in public]
    here.keys_file.chmod(0o644)
    with pytest.raises(BrainibError, match="chmod 600"):
        brainib.site.audit(folder=here.path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("site init --name again --folder site-1", "already holds a site"),
        ("site init --name new --folder scans", "not empty"),
        ("site init --name new --class autism", "NAME=VALUE"),
        ("site init --name new --atlas nonesuch", "Unknown atlas"),
        ("site init --name new --proxy socks5://host", "network.proxy"),
        ("site start", "holds no site"),
        ("site join coordinator/kits/site-2.json --folder site-1", "made for another card"),
        ("site join site-1/card.json --folder site-1", "is no kit"),
        ("site approve --folder site-1", "No study awaits"),
        ("site approve site-1/card.json --folder site-1", "no proposal"),
        ("site withdraw --folder site-1", "no approval"),
        ("coordinator init --address http://example.org", "no plaintext mode"),
        ("coordinator init --address example.org --folder coordinator", "already holds"),
        ("coordinator init --address example.org --key site-1/card.json", "needs all of"),
        ("coordinator enroll site-1/keys.json --folder coordinator", "no site's card"),
        ("coordinator remove nobody --folder coordinator", "The enrolled sites are: site-1"),
        ("coordinator resume --folder coordinator", "has run no study"),
        ("coordinator resume scans --folder coordinator", "holds no deployed run"),
        ("coordinator run --out run --regions 12 --folder coordinator", "Name the two classes"),
        ("coordinator run --out run --preset abide --folder coordinator", "--regions N"),
        ("coordinator run --out run --preset abide --atlas aal --regions 12 --folder coordinator", "has 116 regions"),
        ("coordinator run --out run --preset abide --regions 12 --site site-1 --folder coordinator", "needs two sites"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_nothing(hospitals, monkeypatch, words, message):
    def files():
        return {path: path.read_bytes() for path in hospitals.root.rglob("[!.]*") if path.is_file()}

    monkeypatch.chdir(hospitals.root)
    before, result = files(), CliRunner().invoke(app, words.split())
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert message in result.output
    assert files() == before


def test_a_second_card_cannot_take_a_sites_name_nor_a_second_coordinator_its_place(hospitals, tmp_path):
    card = brainib.site.init("SITE-1", folder=tmp_path / "twin", quiet=True)
    with pytest.raises(BrainibError, match="already enrolled"):
        brainib.coordinator.enroll(card, folder=hospitals.coordinator.path)
    fingerprint = brainib.coordinator.init("example.org", folder=tmp_path / "other", quiet=True)
    kit = brainib.coordinator.enroll(hospitals.here.card_file, folder=tmp_path / "other", quiet=True)
    with pytest.raises(BrainibError, match="--replace"):
        brainib.site.join(kit, folder=hospitals.here.path)
    assert brainib.site.join(kit, replace=True, folder=hospitals.here.path, quiet=True) == fingerprint


def test_an_institutions_certificate_is_taken_if_sites_would_accept_it(tmp_path):
    authority, folder = certificates.new_authority(), tmp_path / "coordinator"
    (ca := tmp_path / "ca.pem").write_bytes(certificates.certificates_pem(x509.load_pem_x509_certificates(authority)))

    def issued(host, days=90, by=authority):
        (path := tmp_path / "server.pem").write_bytes(certificates.new_server(by, host, days))
        return {"certificate": path, "key": path, "folder": folder, "quiet": True}

    for wrong in ({"host": "other.example.org"}, {"days": -0.01}, {"by": certificates.new_authority()}):
        with pytest.raises(BrainibError, match="Sites would not accept"):
            brainib.coordinator.init("fed.example.org", ca=ca, **issued(**{"host": "fed.example.org"} | wrong))
    fingerprint = brainib.coordinator.init("https://Fed.Example.org/", ca=ca, **issued("fed.example.org"))
    home = CoordinatorFolder(folder)
    expires = home.certificate_expiry()
    with pytest.raises(BrainibError, match="institution's new --certificate"):
        brainib.coordinator.renew(folder=folder)
    brainib.coordinator.renew(**issued("fed.example.org", 200))
    assert ((home.certificate_expiry() - expires).days, home.fingerprint()) == (110, fingerprint)
    assert home.settings().address == "fed.example.org:443"


def test_a_site_maps_its_own_codes_to_the_classes_that_a_study_names(hospitals):
    here = hospitals.here
    store = hospitals.prepare(hospitals.rows[:30].assign(diagnosis=["1", "02", "3.0"] * 10))

    def codes(positive, negative):
        found = label_codes(
            here, store.manifest, Study(label=Label(positive=positive, negative=negative), views=store.manifest.views)
        )
        return found.positive, found.negative, found.ignored

    with pytest.raises(BrainibError, match="does not map 1, 2, 3"):
        codes("autism", "control")
    set_data(here, classes={"Autism": [1], "control": 2, "ADHD": "3"})
    assert [side & set("123") for side in codes("control", "autism")] == [{"2"}, {"1"}, {"3"}]
    with pytest.raises(BrainibError, match="has the class controls"):
        codes("autism", "controls")
    set_data(here, classes={"autism": [1, 3], "control": [3]})
    with pytest.raises(BrainibError, match="two meanings"):
        codes("autism", "control")


def test_a_site_reads_its_own_rows_or_says_that_it_cannot_tell_them(hospitals):
    rows = hospitals.rows[:30]
    for table in (rows.drop(columns="site"), rows.assign(site="Main campus")):
        assert len(hospitals.prepare(table).manifest.subjects) == 30
    with pytest.raises(BrainibError, match="merge_sites"):
        hospitals.prepare(rows.assign(site=["east", "west"] * 15))
    set_data(hospitals.here, merge_sites={"East": "site-1"})
    assert len(hospitals.prepare(rows.assign(site=["east", "west"] * 15)).manifest.subjects) == 15


def test_a_failed_prepare_names_the_site_files_key_and_keeps_the_store(hospitals):
    with pytest.raises(BrainibError, match=r"data\.id_column"):
        hospitals.prepare(hospitals.rows.rename(columns={"participant_id": "MRN"}))
    assert len(hospitals.here.store().manifest.subjects) == 30


def test_data_regions_puts_named_regions_in_the_agreed_order(hospitals):
    names, usual = list("abcdefghijkl"), hospitals.here.store().connectivity().copy()
    for path in hospitals.scans.iterdir():
        pd.read_csv(path, sep="\t").set_axis(names, axis=1)[names[::-1]].to_csv(path, sep="\t", index=False)
    reversed_ = hospitals.prepare(hospitals.rows[:30]).manifest.region_digest()
    set_data(hospitals.here, regions=[*names[:-1], "z"])
    with pytest.raises(BrainibError, match="differ in l, z"):
        hospitals.prepare(hospitals.rows[:30])
    set_data(hospitals.here, regions=[name.upper() for name in names])
    store = hospitals.prepare(hospitals.rows[:30])
    assert store.manifest.region_digest() != reversed_
    assert store.connectivity() == pytest.approx(usual, abs=1e-6)


def test_check_says_what_is_missing_and_that_an_approved_cohort_has_changed(hospitals, tmp_path):
    def problems(site):
        return {finding.name: finding.text for finding in brainib.site.check(folder=site.path) if not finding.ok}

    brainib.site.init("new", folder=tmp_path / "new", quiet=True)
    found = problems(SiteFolder(tmp_path / "new"))
    assert ("site prepare" in found["Data"], "site join" in found["Connection"], len(found)) == (True, True, 2)
    approve(hospitals.here, hospitals.propose())
    assert list(problems(hospitals.here)) == ["Connection"]
    brainib.site.forget("sub-0002", folder=hospitals.here.path)
    assert "Ask for a new run" in problems(hospitals.here)["Study"]
