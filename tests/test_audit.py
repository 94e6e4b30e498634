import hashlib
import json

import pytest

import brainib
from hospitals import approve, training


@pytest.fixture
def site(hospitals):
    approve(hospitals.here, proposal := hospitals.propose())
    hospitals.sent = [hospitals.ask(proposal, training(proposal, round_)).tobytes() for round_ in (1, 2)]
    return hospitals.here


def audit(site, **options):
    return brainib.site.audit(folder=site.path, **options)


def test_the_log_has_each_release_as_it_was_sent_and_no_subject(site, hospitals, capsys):
    releases = [entry for entry in audit(site) if entry["event"] == "release"]
    assert [(e["type"], e["round"], e["bytes"], e["group"], e["digest"], e["masked"]) for e in releases] == [
        ("train", round_, len(sent), 30, hashlib.sha256(sent).hexdigest(), True)
        for round_, sent in enumerate(hospitals.sent, start=1)
    ]
    assert "All 8 entries" in capsys.readouterr().out
    assert "sub-" not in site.audit.path.read_text()


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda lines: [line.replace('"group": 30', '"group": 31') for line in lines], "line 3 was changed"),
        (lambda lines: lines[:4] + lines[5:], "removed or reordered at line 5"),
        (lambda lines: [lines[1], lines[0], *lines[2:]], "removed or reordered at line 1"),
        (lambda lines: lines[:-2], "after number 6 are missing"),
        (lambda lines: [], "missing"),
        (lambda lines: [*lines, "[]\n"], "line 9 is not an entry"),
    ],
)
def test_tampering_shows_and_later_entries_do_not_hide_it(site, tamper, message):
    site.audit.path.write_text("".join(tamper(site.audit.path.read_text().splitlines(keepends=True))))
    with pytest.raises(brainib.BrainibError, match=message):
        audit(site)
    site.audit.add("prepared")
    with pytest.raises(brainib.BrainibError, match="does not verify"):
        audit(site)


def test_an_anchor_shows_a_log_that_was_cut_together_with_its_head(site):
    entries = audit(site)
    site.audit.path.write_text("".join(site.audit.path.read_text().splitlines(keepends=True)[:6]))
    site.audit.path.with_suffix(".head").write_text(json.dumps([6, entries[5]["hash"]]))
    assert len(audit(site, anchor=entries[4]["hash"])) == 6
    with pytest.raises(brainib.BrainibError, match="cut or rewritten"):
        audit(site, anchor=entries[-1]["hash"])


def test_a_line_that_a_kill_cut_short_is_dropped(site):
    with site.audit.path.open("a") as log:
        log.write('{"version": 1, "n": 9, "ti')
    site.audit.add("prepared")
    assert [entry["n"] for entry in audit(site)] == list(range(1, 10))
