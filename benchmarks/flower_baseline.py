"""Rounds of plain Flower on loopback, with TLS and node authentication, in which the nodes compute nothing.

It has Flower's fastest settings: state in memory, one bytes field a message, and no 3 s sleep between the
ServerApp's polls. Run as a script, this file is a resident node.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from brainib.loopback import free_port
from brainib_server import certificates

SERVER_APP = """
import json, os, time
from pathlib import Path
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    config, seconds = context.run_config, []
    while len(nodes := list(grid.get_node_ids())) < config["nodes"]:
        time.sleep(0.1)
    for _ in range(config["rounds"] + 1):
        fields = {"payload": os.urandom(config["request"]), "reply": config["reply"]}
        start = time.perf_counter()
        messages = [Message(RecordDict({"data": ConfigRecord(fields)}), node, "query") for node in nodes]
        waiting = set(grid.push_messages(messages))
        while waiting:
            for reply in grid.pull_messages(waiting):
                assert len(reply.content["data"]["payload"]) == config["reply"]
                waiting.remove(reply.metadata.reply_to_message_id)
            time.sleep(config["poll"] if waiting else 0)
        seconds.append(time.perf_counter() - start)
    Path(config["out"]).write_text(json.dumps(seconds[1:]))
"""

CLIENT_APP = """
import os
import torch  # Any app that trains loads it, and a stock SuperNode starts a new process for each message.
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.query()
def answer(message, context):
    payload = os.urandom(message.content["data"]["reply"])
    return Message(RecordDict({"data": ConfigRecord({"payload": payload})}), reply_to=message)
"""


def round_seconds(nodes: int, request: int, reply: int, rounds: int, *, resident: bool) -> list[float]:
    """Time rounds of ``request`` and ``reply`` bytes, after one to warm up."""
    poll = 0.01 * nodes  # Faster polling takes the cores from the transfers.
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        root, port = Path(temporary), free_port()
        address, out = f"127.0.0.1:{port}", root / "seconds.json"
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "FLWR_HOME": str(root), "NO_PROXY": "127.0.0.1"}
        log = stack.enter_context((root / "log").open("wb"))
        options = {"cwd": root, "env": environment, "stdout": log, "stderr": log}

        def start(*command: object) -> subprocess.Popen:
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), **options))
            stack.callback(process.terminate)
            return process

        config = {"nodes": nodes, "request": request, "reply": reply, "rounds": rounds, "poll": poll, "out": str(out)}
        _write_files(root, address, config)
        tls = ["--ssl-ca-certfile", "ca.crt", "--ssl-certfile", "server.pem", "--ssl-keyfile", "server.pem"]
        processes = [start("flower-superlink", "--host", "127.0.0.1", "--port", port, "--enable-supernode-auth", *tls)]
        _wait(partial(listens, port), processes, root)
        for node in range(nodes):
            key = write_key(root / f"node-{node}")
            subprocess.run(["flwr", "supernode", "register", f"{key}.pub", "here"], check=True, **options)
            stock = ["--superlink", address, "--root-certificates", "ca.crt", "--auth-supernode-private-key", key]
            if resident:
                processes.append(start(sys.executable, Path(__file__).resolve(), address, key, poll))
            else:
                processes.append(start("flower-supernode", *stock, "--port", free_port()))
        subprocess.run(["flwr", "run", "app", "here"], check=True, **options)
        _wait(lambda: out.exists() and out.stat().st_size, processes, root)
        return json.loads(out.read_text())


def _write_files(root: Path, address: str, config: dict) -> None:
    authority = certificates.new_authority()
    (root / "ca.crt").write_bytes(certificates.certificates_pem(x509.load_pem_x509_certificates(authority)))
    (root / "server.pem").write_bytes(certificates.new_server(authority, "127.0.0.1"))
    here = {"address": address, "root-certificates": str(root / "ca.crt")}
    (root / "config.toml").write_text(tomli_w.dumps({"superlink": {"default": "here", "here": here}}))
    components = {"serverapp": "echo_server:app", "clientapp": "echo_client:app"}
    project = {
        "project": {"name": "echo", "version": "1.0.0", "description": "Echo", "license": "MIT"},
        "tool": {"flwr": {"app": {"publisher": "benchmark", "components": components, "config": config}}},
    }
    (root / "app").mkdir()
    (root / "app" / "pyproject.toml").write_text(tomli_w.dumps(project))
    (root / "app" / "echo_server.py").write_text(SERVER_APP)
    (root / "app" / "echo_client.py").write_text(CLIENT_APP)


def write_key(path: Path) -> Path:
    key, formats = ec.generate_private_key(ec.SECP256R1()), serialization
    path.write_bytes(key.private_bytes(formats.Encoding.PEM, formats.PrivateFormat.OpenSSH, formats.NoEncryption()))
    public = key.public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    path.with_suffix(".pub").write_bytes(public)
    return path


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _wait(done, processes: list[subprocess.Popen], root: Path) -> None:
    deadline = time.monotonic() + 600
    while not done():
        if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
            sys.exit((root / "log").read_text()[-3000:])
        time.sleep(0.2)


def _resident_node(address: str, key_file: str, poll: str) -> None:
    from flwr.app import ConfigRecord, Message, RecordDict
    from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
    from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree, push_objects
    from flwr.supercore.task_identity import TaskIdentity
    from flwr.supernode.fleet_http_connection import http_request_response

    key = serialization.load_ssh_private_key(Path(key_file).read_bytes(), None)
    with http_request_response(address, False, "ca.crt", (key, key.public_key())) as connection:
        TaskIdentity.node_id, receive, send, _, _, pull, push, confirm = connection
        while True:
            if not (received := receive()):
                time.sleep(float(poll))
                continue
            head, tree = received
            TaskIdentity.run_id, TaskIdentity.task_id = run, _ = head.metadata.run_id, 1
            message = pull_and_inflate_object_from_tree(tree, partial(pull, run), partial(confirm, run))
            payload = os.urandom(message.content["data"]["reply"])
            reply = Message(RecordDict({"data": ConfigRecord({"payload": payload})}), reply_to=head)
            reply.metadata.__dict__["_message_id"] = reply.object_id
            wanted, session = send(reply, get_object_tree(reply), 0.0)
            push_objects(get_all_nested_objects(reply), partial(push, run, session), object_ids_to_push=wanted)


if __name__ == "__main__":
    _resident_node(*sys.argv[1:])
