"""The few HTTP operations that differ between sync and async clients.

Requests and responses are typed loosely because OpenAI's SDK accepts both httpx2 and httpx.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, NamedTuple

from budgetguard.concurrency import ASYNC, BLOCKING, finish, start_thread

Request = Any
Response = Any

_background: set[asyncio.Task[None]] = set()  # the loop keeps only weak references to its tasks


class Sending(NamedTuple):
    """The arguments of one `send`."""

    request: Request
    options: dict[str, Any]


class Wire:
    runtime = BLOCKING

    def __init__(self, http: Any) -> None:
        self.http = http

    async def send(self, request: Request, **options: Any) -> Response:
        return self.http.send(request, **options)

    async def read(self, response: Response) -> bytes:
        return bytes(response.read())

    async def close(self, response: Response) -> None:
        response.close()

    def chunks(self, response: Response, *, survive_cancellation: bool) -> Any:
        """An iterator over the decoded body."""
        return response.iter_bytes() if _needs_decoding(response) else iter(response.stream)

    async def exhaust(self, stream: Any) -> None:
        for _ in stream:
            pass

    def spawner(self) -> Callable[[Callable[[], Coroutine[Any, Any, None]]], object]:
        """A function that any thread can call later, to run work where this client may be used."""
        return lambda work: start_thread(lambda: finish(work()), "stream")


class AsyncWire(Wire):
    runtime = ASYNC

    async def send(self, request: Request, **options: Any) -> Response:
        return await self.http.send(request, **options)

    async def read(self, response: Response) -> bytes:
        return bytes(await response.aread())

    async def close(self, response: Response) -> None:
        await response.aclose()

    def chunks(self, response: Response, *, survive_cancellation: bool) -> Any:
        chunks = response.aiter_bytes() if _needs_decoding(response) else aiter(response.stream)
        return _Shielded(chunks) if survive_cancellation else chunks

    async def exhaust(self, stream: Any) -> None:
        async for _ in stream:
            pass

    def spawner(self) -> Callable[[Callable[[], Coroutine[Any, Any, None]]], object]:
        loop = asyncio.get_running_loop()

        def start(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
            _background.add(task := loop.create_task(work()))
            task.add_done_callback(_background.discard)

        def spawn(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and its connections with it
                loop.call_soon_threadsafe(start, work)

        return spawn


class _Shielded(AsyncIterator[bytes]):
    """A read goes on when its reader is cancelled, and the next reader gets its result."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._reading: asyncio.Future[bytes | None] | None = None

    async def __anext__(self) -> bytes:
        self._reading = self._reading or asyncio.ensure_future(anext(self._chunks, None))
        chunk, self._reading = await asyncio.shield(self._reading), None
        if chunk is None:
            raise StopAsyncIteration
        return chunk


def _needs_decoding(response: Response) -> bool:
    return bool(response.is_closed or "content-encoding" in response.headers)


def with_body(request: Request, url: object = None, **body: Any) -> Request:
    """The same request with another body, and perhaps another address."""
    described = {b"content-length", b"transfer-encoding", *[b"content-type"] * ("files" in body)}
    headers = [(name, value) for name, value in request.headers.raw if name.lower() not in described]
    return type(request)(
        request.method, url or request.url, headers=headers, extensions=request.extensions, **body
    )


def is_signed(request: Request) -> bool:
    """AWS signs the body, which can then no longer change."""
    return bool(request.headers.get("authorization", "").startswith("AWS4-"))
