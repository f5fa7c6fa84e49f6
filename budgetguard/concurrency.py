"""One body of logic for sync and async callers.

Logic that waits is written once, as a coroutine that takes a `Runtime`. Async callers await it with
`ASYNC`. Sync callers pass `BLOCKING`, whose waits block and never suspend, and run it with `finish`.
"""

import asyncio
import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

Wake = Callable[[], None]
Wait = Callable[[float], Awaitable[bool]]
"""Takes seconds, and says whether the signal came within them."""


class Runtime:
    blocks = True

    def signal(self) -> tuple[Wake, Wait]:
        """A one-shot signal: a function that any thread may call, and the wait for it."""
        lock = threading.Lock()
        lock.acquire()

        async def wait(seconds: float) -> bool:
            return lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX))

        return lock.release, wait

    async def offload(self, work: Callable[[], T]) -> T:
        """Run slow work where it cannot stall an event loop."""
        return work()

    async def within(self, seconds: float, work: Coroutine[Any, Any, T]) -> T | None:
        """The result of `work`, or None if it fails or is late."""
        results: list[T] = []

        def attempt() -> None:
            with contextlib.suppress(BaseException):  # a panic in a Rust extension is no Exception
                results.append(finish(work))

        start_thread(attempt, "deadline").join(max(seconds, 0))
        return results[0] if results else None


class _Asyncio(Runtime):
    blocks = False

    def signal(self) -> tuple[Wake, Wait]:
        loop, event = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                loop.call_soon_threadsafe(event.set)

        async def wait(seconds: float) -> bool:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
            return event.is_set()

        return wake, wait

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def within(self, seconds: float, work: Coroutine[Any, Any, T]) -> T | None:
        with contextlib.suppress(Exception):
            return await asyncio.wait_for(work, seconds)
        return None


BLOCKING = Runtime()
ASYNC: Runtime = _Asyncio()


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through `BLOCKING`."""
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    work.close()
    raise RuntimeError("a sync call was given something async to wait for")


def on_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def start_thread(work: Callable[[], object], name: str) -> threading.Thread:
    """A daemon thread that belongs to no task, whoever starts it."""
    thread = threading.Thread(
        target=contextvars.Context().run, args=(work,), name=f"budgetguard-{name}", daemon=True
    )
    thread.start()
    return thread


class Worker:
    """A thread that exists only while there is work, so an idle or forked process carries none.

    `step` waits briefly for work and does it; `has_work` says whether any is left.
    """

    IDLE_SECONDS = 5.0

    def __init__(self, name: str, step: Callable[[], object], has_work: Callable[[], bool]) -> None:
        self._name, self._step, self._has_work = name, step, has_work
        self._pid, self._running = os.getpid(), threading.Lock()

    def wake(self) -> None:
        """Call after adding work. It never waits for a lock, so finalizers may call it."""
        if self._pid != os.getpid():
            self._pid, self._running = os.getpid(), threading.Lock()
        if self._running.acquire(blocking=False):
            try:
                start_thread(self._run, self._name)
            except RuntimeError:
                self._running.release()
                raise

    def _run(self) -> None:
        try:
            last_work = time.monotonic()
            while time.monotonic() - last_work < self.IDLE_SECONDS:
                if self._step() or self._has_work():
                    last_work = time.monotonic()
        finally:
            self._running.release()
            if self._has_work():
                self.wake()
