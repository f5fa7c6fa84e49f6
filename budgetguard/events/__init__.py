"""Telling the app what happened: callbacks, the log, a webhook and OpenTelemetry."""

import asyncio
import atexit
import contextlib
import inspect
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any, get_args

from budgetguard.concurrency import Worker, on_event_loop
from budgetguard.config.settings import AlertSettings, EventName
from budgetguard.errors import ConfigError
from budgetguard.ledger.schema import Record
from budgetguard.ledger.transaction import Notice
from budgetguard.money import NANO

log = logging.getLogger("budgetguard")

EVENTS: tuple[str, ...] = get_args(EventName)
_QUIET = {"refused", "unknown"}  # the caller already gets an error for these
_BACKLOG = 10_000
_undelivered: set[threading.Event] = set()


@dataclass(frozen=True)
class Event:
    """Its facts, such as `tenant` or `amount`, are also its attributes."""

    name: str
    message: str
    at: datetime
    facts: Mapping[str, Any]

    def __getattr__(self, fact: str) -> Any:
        try:
            return vars(self)["facts"][fact]
        except KeyError:
            raise AttributeError(fact) from None


class _Listener:
    """Each callback has a thread of its own, so a slow or failing one harms nothing else."""

    def __init__(self, callback: Callable[[Event], object], *, is_quick: bool = True) -> None:
        self._callback, self._is_quick = callback, is_quick
        self._queue: queue.SimpleQueue[tuple[Event, threading.Event]] = queue.SimpleQueue()
        self._worker = Worker("events", self._deliver_next, lambda: not self._queue.empty())

    def tell(self, event: Event) -> None:
        if self._queue.qsize() >= _BACKLOG:
            return
        _undelivered.add(delivered := threading.Event())
        self._queue.put((event, delivered))
        self._worker.wake()
        # A quick callback has run by the time the call returns. One that was slow is not waited for again.
        if self._is_quick:
            self._is_quick = delivered.wait(0.005 if on_event_loop() else 0.05)

    def _deliver_next(self) -> bool:
        try:
            event, delivered = self._queue.get(timeout=1)
        except queue.Empty:
            return False
        try:
            if inspect.iscoroutine(result := self._callback(event)):
                asyncio.run(result)
        except Exception:
            log.exception("A listener for %r failed", event.name)
        finally:
            delivered.set()
            _undelivered.discard(delivered)
        return True


class Events:
    def __init__(self, alerts: AlertSettings) -> None:
        self._listeners: dict[str, tuple[_Listener, ...]] = dict.fromkeys(EVENTS, ())
        if alerts.webhook:
            from budgetguard.events.webhook import Webhook

            webhook = _Listener(Webhook(alerts.webhook), is_quick=False)
            self._listeners.update(dict.fromkeys(alerts.events, (webhook,)))

    def on(self, event: str, callback: Callable[[Event], object]) -> None:
        if event not in EVENTS:
            raise ConfigError(f"{event!r} is not an event; use one of {', '.join(EVENTS)}")
        self._listeners[event] += (_Listener(callback),)

    def announce(self, notice: Notice) -> None:
        level = logging.INFO if notice.event in _QUIET else logging.WARNING
        log.log(level, "%s", notice.message, extra={"budgetguard_event": notice.event})
        if "opentelemetry.trace" in sys.modules:
            _counters()[0].add(1, {"budgetguard.event": notice.event})
        event = Event(notice.event, notice.message, datetime.now(UTC), notice.facts)
        for listener in self._listeners[notice.event]:
            with contextlib.suppress(RuntimeError):  # no thread can start while Python shuts down
                listener.tell(event)


def trace_operation(record: Record) -> None:
    """Put an operation's outcome on the current span and in the metrics, if the app uses OpenTelemetry."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return
    if record.state == "settled":
        labels = {"currency": record.currency, "provider": record.provider or "", "model": record.model or ""}
        _counters()[1].add(record.amount / NANO, labels)
    if (span := trace.get_current_span()).is_recording():
        facts = {name: getattr(record, name) for name in ("state", "currency", "tenant", "user", "task")}
        facts |= {"operation": record.key, "hold": record.hold / NANO, "amount": record.amount / NANO}
        span.set_attributes({f"budgetguard.{name}": fact for name, fact in facts.items() if fact is not None})


@cache
def _counters() -> tuple[Any, Any]:
    from opentelemetry import metrics

    meter = metrics.get_meter("budgetguard")
    return (
        meter.create_counter("budgetguard.events", description="Refusals, overruns and other events"),
        meter.create_counter("budgetguard.spent", description="Settled cost, in whole currency units"),
    )


@atexit.register
def _deliver_last_events() -> None:
    """A short script should not end before its alert has left."""
    deadline = time.monotonic() + 3
    for delivered in list(_undelivered):
        delivered.wait(deadline - time.monotonic())
