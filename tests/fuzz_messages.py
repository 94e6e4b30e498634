"""Every decoder of messages as a target of fuzzing.py. The gateway runs in this process, without a socket."""

import asyncio
import json
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import httpx
from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node

from brainib.grid import enter_run
from brainib.site.approving import review_study
from brainib_client.agent.connection import Connection
from brainib_client.agent.custodian import Custodian
from brainib_client.agent.metrics import SiteMetrics
from brainib_client.agent.resident import _Agent
from brainib_core.errors import BrainibError
from brainib_core.protocol import fleet
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.fleet import Route
from brainib_core.protocol.proposal import proposal_id
from brainib_core.protocol.requests import MESSAGE_TYPE, RECORD, Describe, Pool
from brainib_core.protocol.signatures import request_digest
from brainib_core.training.hardware import choose_hardware
from brainib_server.federation import Federation, Observer, Question
from brainib_server.link.gateway import Gateway
from brainib_server.link.grid import LinkGrid
from brainib_server.link.metrics import LinkMetrics
from brainib_server.link.state import LinkState
from brainib_server.seal import Seal
from fuzz_files import DEEP_JSON
from fuzzing import Target
from helpers import gate_of
from hospitals import approve, training
from mutations import of_json, of_protobuf

OWED = "0" * 64


def at_a_site(hospitals):
    site, key, proposal = hospitals.here, hospitals.coordinator.signing_key(), hospitals.propose()
    approve(site, proposal)
    train, weights = training(proposal)
    describe = Describe(study=train.study).model_dump_json()
    others = [hospitals.propose(model={"name": name}, evaluate="kfold") for name in ("brainib", "mgin")]
    others.append(hospitals.propose(privacy={"epsilon": 3.0}, evaluate="holdout"))

    custodian = Custodian(site, choose_hardware("cpu", "float32", 1), SiteMetrics(site))

    def signed(text, request, weights=b""):
        signature = key.sign(request_digest(proposal_id(text), request, weights))
        return {"proposal": text, "request": request, "weights": weights, "signature": signature}

    def ask(path):
        request = path.read_text(errors="replace")
        return custodian.answer(signed(proposal.text(), request, weights * ("train" in request)))

    def propose(path):
        try:
            custodian.answer(signed(text := path.read_text(errors="replace"), describe))
        except Refusal as refusal:
            if refusal.code != Code.NOT_APPROVED:  # That is the answer to a good new proposal.
                raise
            review_study(site, text)

    def pull(path):
        def call(route, request, timeout=0):
            if route == Route.PUSH:
                assert request.messages_list[0].error.code != Code.SITE_FAILURE
            return path.read_bytes() if route == Route.PULL else b"\x08\x07"

        connection._call = call
        _Agent(site, connection, custodian, lambda _: None)._serve_one()

    def admit(path):
        request = path.read_text(errors="replace")
        gate.admit(request, bytes(16 * 3 * ("train" in request)))

    connection = Connection(site.kit(), site.keys, None)
    gate = gate_of(proposal.study, 10, 10)
    own = train.model_copy(update={"jobs": tuple(gate.chunks(train)[0])}).model_dump_json().encode()
    pool = Pool(study=train.study, sites=("here",)).model_dump()
    kinds = [
        "account",
        "tabulate",
        "pool",
        "fit",
        "level",
        "evaluate",
        "measure",
        "rank",
        "survey",
        "probe",
        "validate",
    ]

    def other_kinds():
        fields = [
            {},
            {"sites": pool["sites"]},
            {"counted": True},
            {"counted": True, "round": 2**70},
            {"stage": "halves"},
        ]
        return [json.dumps({"study": train.study, "kind": kind} | more).encode() for kind in kinds for more in fields]

    enter_run()
    message = Message(RecordDict({RECORD: ConfigRecord(signed(proposal.text(), describe))}), 7, MESSAGE_TYPE)
    message.metadata.__dict__["_message_id"] = OWED
    pulled = fleet_pb2.PullMessagesResponse(messages_list=[message_to_proto(message)]).SerializeToString()
    requests, proposals = [train.model_dump_json().encode(), describe.encode()], [one.text().encode() for one in others]
    return {
        "gate": Target("request.json", admit, [own, describe.encode()], of_json, lambda: DEEP_JSON + other_kinds()),
        "request": Target("request.json", ask, requests, of_json, lambda: DEEP_JSON),
        "proposal": Target("proposal.json", propose, proposals, of_json, lambda: DEEP_JSON),
        "agent": Target("pulled", pull, [pulled], of_protobuf(fleet_pb2.PullMessagesResponse), lambda: NESTED),
    }


NESTED = [b"\x0b" * 500_000, b"\x0a\x00" * 500_000, b"\x0a\xff\xff\xff\xff\x07"]


class Link:
    """The coordinator's real gateway, SuperLink state and ``Federation``, with the first site as its only caller."""

    def __init__(self, hospitals):
        folder, site, self.loop = hospitals.coordinator, hospitals.here, asyncio.new_event_loop()
        self.state = LinkState(Path(tempfile.mkdtemp(dir=hospitals.root), "superlink.db"))
        self.gateway = httpx.ASGITransport(Gateway(folder, self.state, LinkMetrics(folder)))
        self.connection = Connection(site.kit(), site.keys, None)
        self.connection._http = httpx.Client(transport=httpx.MockTransport(self.forward), base_url="https://gateway")
        self.connection._note_peer = lambda reply: None
        self.headers = {}
        self.node, self.grid = self.connection.activate(), LinkGrid(self.state, [site.keys.card])

    def forward(self, request):
        request = httpx.Request(
            "POST", request.url, content=request.content, headers=dict(request.headers) | self.headers
        )
        reply = self.loop.run_until_complete(self.gateway.handle_async_request(request))
        body = self.loop.run_until_complete(reply.aread())
        assert reply.status_code < 500, body
        return httpx.Response(reply.status_code, headers=reply.headers, stream=httpx.ByteStream(body))

    def post(self, route, body):
        return self.connection._call(route, SimpleNamespace(SerializeToString=lambda: body))

    def addressed(self, pushed, message_id):
        """Put this run's random numbers wherever a message still has the stand-ins."""
        try:
            request = fleet_pb2.PushMessagesRequest.FromString(pushed.replace(OWED.encode(), message_id.encode()))
        except Exception:
            return pushed
        request.node.node_id = self.node if request.node.node_id == 7 else request.node.node_id
        for metadata in (message.metadata for message in request.messages_list if message.HasField("metadata")):
            metadata.src_node_id = self.node if metadata.src_node_id == 7 else metadata.src_node_id
            metadata.run_id = self.grid.run.run_id if metadata.run_id == 1 else metadata.run_id
        return request.SerializeToString()


def at_the_coordinator(hospitals):
    link, proposal = cache(lambda: Link(hospitals)), hospitals.propose()  # Late: a link takes over Flower's run.
    question, seal = (
        Question(Describe(study=proposal.study.digest())),
        Seal(proposal, hospitals.coordinator.signing_key()),
    )

    def reply(path):
        class Asking(Observer):
            def waiting(self, sites):
                if not asks.pop():
                    raise BrainibError("The study goes on waiting for a proper reply.")
                (owed,) = link().state._peek.execute("SELECT message_id FROM message_ins").fetchone()
                link().state._peek.execute("UPDATE message_ins SET delivered_at = 'now'")
                link().post(Route.PUSH, link().addressed(path.read_bytes(), owed))

        asks, link().grid.PATIENCE_SECONDS = [False, True], 0
        try:
            Federation(link().grid, proposal.study, 4, seal, Asking()).each({hospitals.here.keys.name: question})
        finally:
            for table in ("message_ins", "message_res"):
                link().state._peek.execute(f"DELETE FROM {table}")

    def introduce(path):
        try:
            given = json.loads(path.read_bytes()).items()
            link().headers = {name: str(value).encode() for name, value in given if name.startswith("flwr")}
        except ValueError, AttributeError, RecursionError:
            link().headers = {fleet.TIME_HEADER: path.read_bytes()}
        link().connection.heartbeat()

    def pushed(content, ttl=1_000):
        message = message_to_proto(Message(content, reply_to=asked))
        message.metadata.message_id, message.metadata.ttl = "1" * 64, ttl
        message.metadata.created_at += 100_000  # After each question, whenever that is asked.
        tree = ObjectTree(object_id=message.metadata.message_id)
        request = fleet_pb2.PushMessagesRequest(
            node=Node(node_id=7), messages_list=[message], message_object_trees=[tree]
        )
        return request.SerializeToString()

    enter_run()
    record = ConfigRecord({"request": question.request.model_dump_json(), "weights": b""})
    seal.sign(record, record["request"], b"")
    custodian = Custodian(hospitals.here, choose_hardware("cpu", "float32", 1), SiteMetrics(hospitals.here))
    approve(hospitals.here, proposal)
    answer = RecordDict({RECORD: ConfigRecord(custodian.answer(record))})
    custodian.close()
    asked = Message(RecordDict(), 7, MESSAGE_TYPE)
    asked.metadata.__dict__["_message_id"] = OWED
    refusal = pushed(Error(int(Code.NOT_APPROVED), ""))
    mutate = of_protobuf(fleet_pb2.PushMessagesRequest)
    headers = json.dumps({"x": "", **dict.fromkeys((fleet.KEY_HEADER, fleet.TIME_HEADER, fleet.SIGNATURE_HEADER), "")})
    return {
        "reply": Target(
            "pushed",
            reply,
            [pushed(answer)],
            lambda random, data: mutate(random, random.choice([data, data, refusal])),
            lambda: [refusal, pushed(answer, float("nan")), *NESTED],
        ),
        "headers": Target(
            "headers.json",
            introduce,
            [b"{}"],
            lambda random, _: of_json(
                random, json.dumps(dict(random.sample(sorted(json.loads(headers).items()), 1))).encode()
            ),
        ),
    }


def targets(hospitals):
    return at_a_site(hospitals) | at_the_coordinator(hospitals)
