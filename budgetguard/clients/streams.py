"""A streamed reply on its way to the caller. However it ends, it is recorded once."""

import asyncio
import atexit
import contextlib
import os
import socket
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import wrapt

from budgetguard.clients.outcomes import Outcome
from budgetguard.clients.wire import Response, Wire
from budgetguard.concurrency import finish
from budgetguard.endpoints.streams import Scanner
from budgetguard.errors import Cancelled, Refused

Flavour = Callable[[Refused], Refused]

_USAGE_SECONDS = 1.0
_ABANDONED = "the stream was left before its end"
_open: set["_Relay"] = set()


def relayed(source: Response, scanner: Scanner, outcome: Outcome, wire: Wire, flavour: Flavour) -> Response:
    """A response like `source`, whose decoded body passes through `scanner`."""
    relay, headers = _Relay(source, scanner, outcome, wire, flavour), source.headers
    if "content-encoding" in headers:
        headers = [
            (k, v) for k, v in headers.raw if k.lower() not in (b"content-encoding", b"content-length")
        ]
    response = type(source)(
        source.status_code,
        headers=headers,
        stream=_Body(source.stream, relay),
        request=source.request,
        extensions=source.extensions,
        default_encoding=source.default_encoding,
    )
    weakref.finalize(response, relay.abandon).atexit = False  # no SDK closes a stream that is never read
    return response


class _Relay:
    def __init__(
        self, source: Response, scanner: Scanner, outcome: Outcome, wire: Wire, flavour: Flavour
    ) -> None:
        self._source, self.scanner, self._outcome, self._wire = source, scanner, outcome, wire
        self._flavour, self._spawn, self._pid = flavour, wire.spawner(), os.getpid()
        ledger, lineage = outcome.hold.ledger, outcome.hold.record.lineage
        is_live = outcome.is_live and ledger.config.mode == "enforce"
        self._drains = outcome.is_live and ledger.config.abandoned_streams == "drain"
        self.chunks = wire.chunks(source, survive_cancellation=self._drains)
        self.error: BaseException | None = None  # to raise once the caller has what came before it
        self._is_concluded = self._is_left = False
        _open.add(self)
        if lineage and is_live:
            ledger.watch.on_cancel(lineage, self._cancel)

    async def take(self, chunk: bytes | None) -> bytes:
        """What the caller gets for a chunk, or with None for the end of the body."""
        if self.error:
            return b""
        data = self.scanner.feed(chunk or b"")
        if chunk is None:
            self.scanner.end()
        if chunk is None or self.scanner.reader.ended:
            await self._conclude("the stream ended without its usage")
            return data if self.error else data + self.scanner.flush()
        return data

    async def fail(self, error: BaseException) -> bytes:
        """Record why reading stopped. Returns the bytes that came before it."""
        if isinstance(error, Exception):
            self.error = self.error or error
            await self._conclude(f"the stream broke: {type(error).__name__}")
            return self.scanner.flush()
        is_stop_button = self._drains and isinstance(error, asyncio.CancelledError) and not self._is_left
        if not (is_stop_button or isinstance(error, GeneratorExit)):  # closing follows those
            self._give_up("the caller was cancelled")
        raise error

    async def close(self) -> None:
        if self._is_left:
            return
        self._is_left = True
        if self._drains and not self._is_concluded:
            self._spawn(self._drain)
        else:
            await self._finish()

    def abandon(self) -> None:
        """The response was garbage collected, on any thread and at any moment."""
        if not self._is_left and self._pid == os.getpid():
            self._is_left = True
            if not (self._drains or self.scanner.reader.has_answer):
                self._give_up(_ABANDONED)
            with contextlib.suppress(RuntimeError):  # no thread can start at exit
                self._spawn(self._drain if self._drains else self._finish)

    async def _drain(self) -> None:
        try:
            with contextlib.suppress(Exception):
                await self._read_rest()
        finally:
            await self._finish()

    async def _read_rest(self) -> None:
        if not self._is_concluded:
            await self._wire.exhaust(_Body(self._source.stream, self))

    async def _finish(self) -> None:
        try:
            if (
                self.scanner.reader.has_answer and not self._is_concluded
            ):  # the caller stopped at finish_reason
                await self._wire.runtime.within(_USAGE_SECONDS, self._read_rest())
            await self._wire.close(self._source)
        finally:
            await self._conclude(_ABANDONED)

    async def _conclude(self, reason: str) -> None:
        if self._claim():
            await self._outcome.conclude(reason)
            if self._outcome.refusal:
                self.error = self._flavour(self._outcome.refusal)

    def _give_up(self, reason: str) -> None:
        if self._claim():
            self._outcome.abandon(reason)

    def _claim(self) -> bool:
        """True for exactly one of those who may end the stream."""
        self._is_concluded = True
        try:
            _open.remove(self)
        except KeyError:
            return False
        self._outcome.hold.ledger.watch.forget(self._cancel)
        return True

    def _cancel(self, refusal: Cancelled) -> None:
        """Runs on the watcher's thread. Shutting the socket also wakes a reader that waits on it."""
        if self._is_concluded:
            return
        self.error = self._flavour(refusal)
        self._give_up("its task was cancelled")
        network = self._source.extensions.get("network_stream")
        if (
            network and self._source.http_version != "HTTP/2" and not self._source.is_closed
        ):  # HTTP/2 shares it
            connection = network.get_extra_info("socket")
            with (
                contextlib.suppress(OSError),
                socket.fromfd(connection.fileno(), connection.family, connection.type) as twin,
            ):
                twin.shutdown(socket.SHUT_RDWR)


class _Body(wrapt.ObjectProxy[Any]):
    """A proxy, so that httpx still sees its own sync or async kind of stream."""

    def __init__(self, stream: Any, relay: _Relay) -> None:
        super().__init__(stream)
        self._self_relay = relay

    def __iter__(self) -> Iterator[bytes]:
        relay, is_plain = self._self_relay, self._self_relay.scanner.is_plain
        try:
            for chunk in relay.chunks:
                yield chunk if is_plain(chunk) else finish(relay.take(chunk))
                if relay.error:
                    break
            yield finish(relay.take(None))
        except BaseException as error:
            yield finish(relay.fail(error))
        if relay.error:
            raise relay.error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        relay, is_plain = self._self_relay, self._self_relay.scanner.is_plain
        try:
            async for chunk in relay.chunks:
                yield chunk if is_plain(chunk) else await relay.take(chunk)
                if relay.error:
                    break
            yield await relay.take(None)
        except BaseException as error:
            yield await relay.fail(error)
        if relay.error:
            raise relay.error

    def close(self) -> None:
        finish(self._self_relay.close())

    async def aclose(self) -> None:
        await self._self_relay.close()


@atexit.register
def _give_up_on_open_streams() -> None:
    for relay in list(_open):
        if relay._pid == os.getpid():
            relay._give_up("the process ended")
