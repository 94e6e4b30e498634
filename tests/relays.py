"""Loopback servers that stand between a site and the coordinator."""

import contextlib
import select
import socket
import socketserver
import ssl
import threading

from brainib_client.agent.connection import Connection


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, address):
        with contextlib.suppress(OSError):
            self.serve(client)

    def pump(self, client, server, passes):
        """Copy both ways until either end closes or ``passes`` says no."""
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            for source in select.select([client, server], [], [])[0]:
                source.setblocking(False)
                try:
                    chunk = source.recv(1 << 16)  # More than a TLS record, so none stays buffered.
                except ssl.SSLWantReadError:  # A session ticket, or half a record.
                    continue
                finally:
                    source.setblocking(True)
                if not chunk or not passes(source is client, chunk):
                    return
                (server if source is client else client).sendall(chunk)


def server_context(pem):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    return context


class Tap(_Server):
    """Ends TLS with the coordinator's own key, records all that it receives, and can cut the link."""

    def __init__(self, coordinator, port):
        super().__init__()
        self.received = []
        self.cuts = lambda upstream, chunk: False
        self._coordinator, self._target = coordinator, ("127.0.0.1", port)

    def serve(self, client):
        trust, stream = ssl.create_default_context(cafile=self._coordinator.authority), bytearray()
        self.received.append(stream)

        def passes(upstream, chunk):
            stream.extend(chunk if upstream else b"")
            return not self.cuts(upstream, chunk)

        with (
            server_context(self._coordinator.server_key).wrap_socket(client, server_side=True) as client,
            trust.wrap_socket(socket.create_connection(self._target), server_hostname="127.0.0.1") as server,
        ):
            self.pump(client, server, passes)


class Proxy(_Server):
    """An HTTP CONNECT proxy to one port."""

    def __init__(self, port):
        super().__init__()
        self.carried, self._target = bytearray(), ("127.0.0.1", port)

    def serve(self, client):
        if not client.recv(4096).startswith(b"CONNECT %b:%d " % (self._target[0].encode(), self._target[1])):
            return client.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        with socket.create_connection(self._target) as server:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            self.pump(client, server, lambda _, chunk: self.carried.extend(chunk) or True)


class Impostor(_Server):
    """Gives every request the same answer, under any certificate."""

    def __init__(self, pem, answer=b""):
        super().__init__()
        self._pem, self._answer = pem, answer

    def serve(self, client):
        with server_context(self._pem).wrap_socket(client, server_side=True) as client:
            while client.recv(1 << 16):
                client.sendall(self._answer)

    def connection(self, site):
        return Connection(site.kit().model_copy(update={"address": f"127.0.0.1:{self.port}"}), site.keys, None)
