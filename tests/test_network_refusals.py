"""Callers, certificates and requests that are turned away, with real processes and TLS."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from types import SimpleNamespace

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.superlink.main import create_app

import brainib
from brainib import BrainibError
from brainib_client.agent import connection
from brainib_client.agent.connection import Connection
from brainib_client.keys import SiteKeys
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.fleet import PREFIX, Route
from brainib_server import certificates
from brainib_server.federation import Question
from helpers import command
from hospitals import approve, enrolled_site, new_proposal, training
from relays import Impostor


@pytest.fixture
def guest(network, tmp_path):
    """A fifth site, without data."""
    site = enrolled_site("guest", tmp_path / "guest", network.coordinator.path)
    yield site
    network.coordinator.card_file(site.keys.card.node_pem()).unlink(missing_ok=True)


def post(network, path, **options):
    trust = ssl.create_default_context(cafile=network.coordinator.authority)
    with httpx.Client(verify=trust, trust_env=False) as client:
        return client.request(options.pop("method", "POST"), f"https://127.0.0.1:{network.port}{path}", **options)


def test_an_unenrolled_or_removed_site_is_refused(network, guest):
    refused = pytest.raises(BrainibError, match="has not enrolled this site, or has removed it")
    with Connection(guest.kit(), SiteKeys.generate("guest"), None) as stranger, refused:
        stranger.activate()
    with Connection(guest.kit(), guest.keys, None) as link:
        link.activate()
        brainib.coordinator.remove("Guest", **network.home)
        with refused:
            link.receive()
    started = command("site", "start", "--folder", guest.path)
    assert (started.returncode, "has removed it" in started.stderr, "Traceback" in started.stderr) == (1, True, False)


@pytest.mark.parametrize(
    ("own_ca", "host", "days", "message"),
    [
        (False, "127.0.0.1", 1, "was not issued by the CA in this site's kit"),
        (True, "127.0.0.1", -0.01, "has expired. The coordinator runs `brainib coordinator renew`"),
        (True, "example.org", 1, "is for another host"),
    ],
)
def test_a_site_refuses_a_bad_certificate(network, guest, tmp_path, own_ca, host, days, message):
    authority = network.coordinator.authority_key.read_bytes() if own_ca else certificates.new_authority()
    (pem := tmp_path / "server.pem").write_bytes(certificates.new_server(authority, host, days))
    with Impostor(pem) as server, server.connection(guest) as link, pytest.raises(BrainibError, match=message):
        link.activate()


def test_a_site_accepts_a_plain_institutional_certificate_that_init_accepts(tmp_path):
    """Without key usages or key identifiers, as older in-house CAs issue them."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def issued(file, holder, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("ca.pem", file))
        dates = (datetime.now(UTC) + timedelta(days=days) for days in (-1, 90))
        builder = x509.CertificateBuilder(issuer, subject, holder.public_key(), x509.random_serial_number(), *dates)
        signed = builder.add_extension(extension, critical=False).sign(ca_key, hashes.SHA256())
        (tmp_path / file).write_bytes(certificates.key_pem(holder) + certificates.certificates_pem([signed]))
        return tmp_path / file

    ca = issued("ca.pem", ca_key, x509.BasicConstraints(ca=True, path_length=None))
    pem = issued("server.pem", key, x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]))
    brainib.coordinator.init("127.0.0.1", certificate=pem, key=pem, ca=ca, folder=tmp_path / "own", quiet=True)
    site = enrolled_site("guest", tmp_path / "guest", tmp_path / "own")
    answered = pytest.raises(BrainibError, match="answered with HTTP status 404")
    with Impostor(pem, b"HTTP/1.1 404 Not Found\r\n\r\n") as server, server.connection(site) as link, answered:
        link.activate()


def test_a_coordinator_will_not_start_with_an_expired_certificate(hospitals):
    home = hospitals.coordinator
    home.server_key.write_bytes(certificates.new_server(home.authority_key.read_bytes(), "127.0.0.1", -0.01))
    with pytest.raises(BrainibError, match=r"expired on .* Run `brainib coordinator renew`"):
        brainib.coordinator.start(folder=home.path)


@pytest.mark.parametrize(("seconds", "borne"), [(-100, True), (100, True), (-200, False), (200, False)])
def test_a_clock_may_be_somewhat_wrong(guest, monkeypatch, seconds, borne):
    clock = SimpleNamespace(now=lambda zone: datetime.now(zone) + timedelta(seconds=seconds))
    monkeypatch.setattr(connection, "datetime", clock)
    with Connection(guest.kit(), guest.keys, None) as link:
        if borne:
            link.activate()
            assert link.clock_ahead == pytest.approx(seconds, abs=10)
        else:
            with pytest.raises(BrainibError, match="Set both by NTP"):
                link.activate()


def test_none_of_flowers_other_routes_answers_and_neither_does_plain_http(network):
    paths = set(create_app().openapi()["paths"]) - {PREFIX + route for route in Route}
    assert {"/v1/control/start-run", "/v1/control/register-node", "/v1/fleet/get-fab"} <= paths
    for path in (*paths, "/docs", f"{PREFIX}%2e%2e/control/start-run"):
        reply = post(network, path)
        assert (reply.status_code, reply.text) == (404, "Only the Fleet routes of brainib-fed answer here.")
    assert post(network, PREFIX + Route.PULL).status_code == 403
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://127.0.0.1:{network.port}{PREFIX}{Route.PULL}", trust_env=False)


def test_the_gateway_refuses_an_oversized_or_malformed_message(network, guest):
    sent = []
    with Connection(guest.kit(), guest.keys, None) as link:
        link._http.event_hooks["request"].append(sent.append)
        link.activate()
    headers = {name: value for name, value in sent[0].headers.items() if name.startswith(("flwr", "content-type"))}
    for route, content, answer in (
        (Route.HEARTBEAT, bytes(20_000), "too large"),
        (Route.PUSH, iter([b"no stated length"]), "too large"),
        (Route.PUSH, b"\xff" * 100, "malformed"),
        (Route.PUSH, b"", "malformed"),
    ):
        assert answer in post(network, PREFIX + route, content=content, headers=headers).text


@pytest.mark.parametrize(
    ("rest", "code"),
    [
        (b"content-length: 300000000\r\n\r\n", Code.TOO_LARGE),
        (b"transfer-encoding: chunked\r\n\r\n", Code.TOO_LARGE),
        (b"content-length: 3\r\n\r\n\xff\xff\xff", Code.MALFORMED_REQUEST),
    ],
)
def test_a_site_refuses_an_oversized_or_malformed_message(network, guest, rest, code):
    server = Impostor(network.coordinator.server_key, b"HTTP/1.1 200 OK\r\n" + rest)
    with server, server.connection(guest) as link, pytest.raises(Refusal) as caught:
        link.receive()
    assert caught.value.code == code


def test_a_running_site_answers_only_what_it_approved_and_each_round_once(network):
    cards = list(network.coordinator.cards().values())
    proposal = new_proposal(cards, seed=77)

    def refused(message, asked=proposal, question=None):
        with pytest.raises(BrainibError, match=message):
            network.ask(asked, question or training(asked))

    refused("NOT_APPROVED")
    approve(network.sites["site-1"], proposal)
    first = network.ask(proposal, training(proposal))
    altered = proposal.model_copy(update={"study": proposal.study.model_copy(update={"min_group": 6})})
    refused("ALTERED_STUDY: the study is not the one that it approved", altered)
    swapped = proposal.model_copy(update={"roster": (*cards[:3], SiteKeys.generate("site-4").card)})
    refused("SWAPPED_KEY: a key in the roster", swapped)
    refused("CHANGED_REQUEST: it has already answered", question=training(proposal, seed=1))
    refused("MALFORMED_REQUEST: it could not read", question=Question(training(proposal, 2).request, b"short"))
    assert (network.ask(proposal, training(proposal)) == first).all()
    assert network.said("site-1", "keys of site-4 were swapped")
