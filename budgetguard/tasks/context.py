"""Which task the running code belongs to, and how that follows it into threads."""

import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import wrapt

if TYPE_CHECKING:
    from budgetguard.tasks import Task


class Frame(NamedTuple):
    task: "Task"
    outer: "Frame | None" = None
    inherited: bool = False  # by a thread that was merely started inside the task


current: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("budgetguard_task", default=None)


@functools.cache
def follow_threads() -> None:
    """Patch the standard library, which carries context into asyncio tasks but not into threads."""
    wrapt.wrap_function_wrapper(ThreadPoolExecutor, "submit", _submit)
    wrapt.wrap_function_wrapper(threading.Thread, "start", _start)


def _submit(submit: Any, pool: ThreadPoolExecutor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args or type(pool).__name__ == "InterpreterPoolExecutor":  # which pickles its work
        return submit(*args, **kwargs)
    # Also with no task, so that a reused worker never keeps an old one.
    return submit(functools.partial(_run_in, current.get(), args[0]), *args[1:], **kwargs)


def _start(start: Any, thread: threading.Thread, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if frame := current.get():
        run = thread.run

        def run_in_task() -> None:
            del thread.run  # no cycle keeps the finished thread alive
            _run_in(Frame(frame.task, inherited=True), run)

        thread.run = run_in_task  # type: ignore[method-assign]
    return start(*args, **kwargs)


def _run_in(frame: Frame | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = current.set(frame)
    try:
        return work(*args, **kwargs)
    finally:
        current.reset(token)
