"""Carries the current task where Python's own context does not: into threads and pools."""

import asyncio
import functools
import inspect
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import wrapt

from budgetguard.tasks.context import Block, current_block, run_in

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")


@functools.cache
def follow_threads() -> None:
    wrapt.wrap_function_wrapper(threading.Thread, "start", _start)
    wrapt.wrap_function_wrapper(ThreadPoolExecutor, "submit", _submit)
    wrapt.wrap_function_wrapper(Future, "add_done_callback", _submit)
    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module, "ProcessPoolExecutor.submit", _submit),
        "concurrent.futures.process",
    )
    wrapt.register_post_import_hook(_follow_pools, "multiprocessing.pool")


@functools.cache
def follow_asyncio() -> None:
    """Needed only once a generator holds a task, for it may resume in a context that lacks it."""

    def create_task(create: Any, loop: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return run_in(current_block(), create, *args, **kwargs)

    wrapt.wrap_function_wrapper(asyncio.BaseEventLoop, "create_task", create_task)


def _follow_pools(module: Any) -> None:
    def hand_out(method: Any, pool: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = inspect.signature(method).bind(*args, **kwargs)
        given = call.arguments
        given["func"] = _for_worker(given["func"], is_local=isinstance(pool, module.ThreadPool))
        # The pool's own threads run the callbacks, and draw on the input of an imap.
        for name in filter(given.get, ("callback", "error_callback")):
            given[name] = _in_this_task(given[name])
        if method.__name__.startswith("imap"):
            items = itertools.repeat(iter(given["iterable"]))
            given["iterable"] = map(_in_this_task(next), items)
        return method(*call.args, **call.kwargs)

    for name in _POOL_METHODS:
        wrapt.wrap_function_wrapper(module.Pool, name, hand_out)


def _submit(submit: Any, receiver: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args:
        return submit(*args, **kwargs)
    if isinstance(receiver, Future):
        work = _in_this_task(args[0])
    else:
        work = _for_worker(args[0], is_local=isinstance(receiver, ThreadPoolExecutor))
    return run_in(None, submit, work, *args[1:], **kwargs)  # a worker that starts now inherits nothing


def _in_this_task(work: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(run_in, current_block(), work)


def _for_worker(work: Callable[..., Any], *, is_local: bool) -> Callable[..., Any]:
    """Each piece of work brings its task, whichever worker runs it."""
    block = current_block()
    if block is None:
        return functools.partial(_in_workers_own_task, work)
    if not is_local:
        block = Block(block.task, inherited=block.inherited)  # all that another process needs
    return functools.partial(run_in, block, work)


def _in_workers_own_task(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """One that its initializer opened counts; one that it was merely started in does not."""
    block = current_block()
    return run_in(None if block and block.inherited else block, work, *args, **kwargs)


def _start(start: Any, thread: threading.Thread, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if block := None if thread.name.startswith("budgetguard-") else current_block():
        run = thread.run

        def run_in_task() -> None:
            vars(thread).pop("run", None)  # no cycle keeps the finished thread alive
            run_in(Block(block.task, inherited=True), run)

        thread.run = run_in_task  # type: ignore[method-assign]
    return start(*args, **kwargs)
