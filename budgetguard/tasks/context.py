"""Which task the running code belongs to, also in generators and after a fork."""

import asyncio
import contextvars
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from budgetguard.tasks import Task

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_EVENT_LOOP = asyncio.BaseEventLoop.run_forever.__code__  # what it runs has a context of its own
_ENTERING = {"__enter__", "__aenter__", "enter_context", "enter_async_context"}


@dataclass(slots=True, eq=False)
class Block:
    """One `with task(...)`, as the code inside it sees it."""

    task: "Task"
    outer: "Block | None" = None
    inherited: bool = False  # by a thread or forked process that was merely started inside it
    generator: FrameType | None = None  # that holds it open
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
_in_generators: dict[FrameType, Block] = {}


def current_block() -> Block | None:
    block = _current.get()
    while block and block.ended_elsewhere and block.opener == _driver():
        block = block.outer
    frame = sys._getframe(1) if _in_generators else None
    while frame and frame.f_code is not run_in.__code__ and frame.f_code is not _EVENT_LOOP:
        if own := _in_generators.get(frame):
            return block if block and own in block.and_outer() else own
        frame = frame.f_back
    return block


def run_in(block: Block | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _current.set(block)
    try:
        return work(*args, **kwargs)
    finally:
        _current.reset(token)


def enter(task: "Task", outer: Block | None, caller: FrameType) -> Block:
    block = Block(task, outer, generator=_holding_generator(caller))
    if block.generator:
        block.opener, _in_generators[block.generator] = _driver(), block
    block.token = _current.set(block)
    return block


def leave(block: Block) -> None:
    if generator := block.generator:
        _in_generators.pop(generator, None)
        block.generator = None  # a frame keeps its locals alive
        if enclosing := next((b for b in block.and_outer() if b.generator is generator), None):
            _in_generators[generator] = enclosing
    innermost = _current.get()
    while innermost and innermost is not block and innermost.opener:  # of a generator that was left
        innermost = innermost.outer
    try:
        if innermost is block and block.token:
            _current.reset(block.token)
            return
    except ValueError:  # this is a copy of the context that opened it
        _current.set(block.outer)
    block.ended_elsewhere = True


def _holding_generator(frame: FrameType) -> FrameType | None:
    """The generator that has the `with` statement, which may go through context managers of the app's."""
    generator = None
    while True:
        is_generator, caller = frame.f_code.co_flags & _GENERATOR, frame.f_back
        generator = frame if is_generator else generator
        if not caller or (caller if is_generator else frame).f_code.co_name not in _ENTERING:
            return generator
        frame = caller


def _driver() -> int:
    try:
        return id(asyncio.current_task())
    except RuntimeError:
        return threading.get_ident()


def _after_fork() -> None:
    if block := current_block():
        _current.set(Block(block.task, inherited=True))
    _in_generators.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
