"""The loopback HTTP server under the fake provider."""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Received:
    """A request as the provider saw it."""

    method: str
    path: str
    headers: dict[str, str]
    content: bytes
    cost: Decimal = Decimal(0)
    """What the provider billed for it, unless it is part of a batch."""

    @property
    def body(self) -> Any:
        is_json = self.content and "json" in self.headers.get("content-type", "")
        return json.loads(self.content) if is_json else {}


@dataclass
class Sent:
    status: int
    content: bytes | Iterable[bytes]  # pieces go out as chunks; ConnectionError among them cuts the line
    headers: dict[str, str] = field(default_factory=lambda: {"content-type": "application/json"})

    @classmethod
    def json(cls, value: object, status: int = 200) -> "Sent":
        return cls(status, json.dumps(value).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, respond: Callable[[Received], Sent]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
        self.connections: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            with contextlib.suppress(OSError):  # a client that left, or a fault that cuts the line
                super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        sent = self.server.respond(Received(self.command, self.path, headers, self._read_body()))
        self.send_response_only(sent.status)
        for name, value in sent.headers.items():
            self.send_header(name, value)
        if isinstance(sent.content, bytes):
            self.send_header("content-length", str(len(sent.content)))
            self.end_headers()
            self.wfile.write(sent.content)
            return
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in filter(None, sent.content):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_DELETE = do_PUT = do_PATCH = do_POST

    def _read_body(self) -> bytes:
        if "transfer-encoding" not in self.headers:
            length = int(self.headers.get("content-length", 0))
            if len(content := self.rfile.read(length)) < length:
                raise ConnectionError
            return content
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)
