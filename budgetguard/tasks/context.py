"""Which task the running code belongs to, and how that follows it into threads, pools and generators."""

import asyncio
import contextvars
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    from budgetguard.tasks import Task


@dataclass(slots=True, eq=False)
class Block:
    """One `with task(...)`, as the code inside it sees it."""

    task: "Task"
    outer: "Block | None" = None
    inherited: bool = False  # by a thread or forked process that was merely started inside it
    generator: int | None = None  # the id of the generator's frame that opened it
    opener: int | None = None  # the thread or asyncio task that drove that generator
    ended_elsewhere: bool = False
    token: "contextvars.Token[Block | None] | None" = None

    def and_outer(self) -> Iterator["Block"]:
        block: Block | None = self
        while block:
            yield block
            block = block.outer


_current: contextvars.ContextVar[Block | None] = contextvars.ContextVar("budgetguard_task", default=None)
# A generator has no context of its own. Servers resume one in a new context for each item, which loses the
# block, and close an abandoned one in another, which leaves the block behind.
_in_generators: dict[int, Block] = {}


def current_block() -> Block | None:
    block = _current.get()
    while block and block.ended_elsewhere and block.opener == _driver():
        block = block.outer
    frame = sys._getframe(1) if _in_generators else None
    while frame:
        if own := _in_generators.get(id(frame)):
            return block if block and own in block.and_outer() else own
        frame = frame.f_back
    return block


def enter(task: "Task", outer: Block | None, caller: FrameType) -> Block:
    block = Block(task, outer)
    if caller.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        block.generator, block.opener = id(caller), _driver()
        _in_generators[block.generator] = block
    block.token = _current.set(block)
    return block


def leave(block: Block) -> None:
    if block.generator:
        _in_generators.pop(block.generator, None)
        if enclosing := next(
            (b for b in block.and_outer() if b is not block and b.generator == block.generator), None
        ):
            _in_generators[block.generator] = enclosing
    is_current = _current.get() is block
    try:
        if is_current and block.token:
            _current.reset(block.token)
            return
    except ValueError:  # this is a copy of the context that opened it
        _current.set(block.outer)
    block.ended_elsewhere = True


def _driver() -> int:
    try:
        return id(asyncio.current_task())
    except RuntimeError:
        return threading.get_ident()


@functools.cache
def follow_threads() -> None:
    """Patch the standard library, which carries context into asyncio tasks but not into threads or pools."""
    wrapt.wrap_function_wrapper(threading.Thread, "start", _start)
    wrapt.wrap_function_wrapper(ThreadPoolExecutor, "submit", _submit)
    wrapt.wrap_function_wrapper(Future, "add_done_callback", _submit)
    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module, "ProcessPoolExecutor.submit", _submit),
        "concurrent.futures.process",
    )
    wrapt.register_post_import_hook(_follow_pools, "multiprocessing.pool")


def _follow_pools(module: Any) -> None:
    def hand_out(method: Any, pool: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def call(func: Callable[..., Any], *rest: Any, **options: Any) -> Any:
            return method(_in_this_task(func, is_local=isinstance(pool, module.ThreadPool)), *rest, **options)

        return call(*args, **kwargs)

    for name in ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"):
        wrapt.wrap_function_wrapper(module.Pool, name, hand_out)


def _submit(submit: Any, receiver: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args:
        return submit(*args, **kwargs)
    work = _in_this_task(args[0], is_local=isinstance(receiver, ThreadPoolExecutor | Future))
    return _run_in(None, submit, work, *args[1:], **kwargs)  # a worker that starts now inherits nothing


def _in_this_task(work: Callable[..., Any], *, is_local: bool) -> Callable[..., Any]:
    """Each piece of work brings its task, or the lack of one, whichever worker runs it."""
    block = current_block()
    if block and not is_local:
        block = Block(block.task, inherited=block.inherited)  # all that another process needs
    return functools.partial(_run_in, block, work)


def _start(start: Any, thread: threading.Thread, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if block := None if thread.name.startswith("budgetguard-") else current_block():
        run = thread.run

        def run_in_task() -> None:
            vars(thread).pop("run", None)  # no cycle keeps the finished thread alive
            _run_in(Block(block.task, inherited=True), run)

        thread.run = run_in_task  # type: ignore[method-assign]
    return start(*args, **kwargs)


def _run_in(block: Block | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _current.set(block)
    try:
        return work(*args, **kwargs)
    finally:
        _current.reset(token)


def _after_fork() -> None:
    if block := _current.get():
        _current.set(Block(block.task, inherited=True))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
