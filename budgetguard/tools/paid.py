"""The `paid` decorator: a tool that reserves, submits and settles by itself."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from budgetguard.concurrency import ASYNC, BLOCKING, Runtime, finish, on_event_loop
from budgetguard.errors import ApprovalRequired, ConfigError, NotCharged, OperationConflict, Unbounded
from budgetguard.ledger import transitions
from budgetguard.ledger.scopes import new_id
from budgetguard.money import Amount, Money, parse_money
from budgetguard.spending import Spending
from budgetguard.tools.operations import SUBMITTED_SECONDS, Operation, Receipt, reserve

Tool = TypeVar("Tool", bound=Callable[..., Any])
Lookup = Callable[[str], Any]
"""Takes an idempotency key. Returns its `Receipt` or None, or raises `NotCharged`. It may be async."""

_KEY_PARAMETER = "idempotency_key"


class Parts(Protocol):
    spending: Spending


_lookups: dict[tuple[str | None, str], dict[object, Lookup | None]] = {}


def lookup_for(provider: str | None, tool: str) -> Lookup | None:
    """For reconciliation in a process that has imported the tool. Namesakes cannot speak for each other."""
    namesakes = list(_lookups.get((provider, tool), {}).values())
    return namesakes[0] if len(namesakes) == 1 else None


@dataclass(frozen=True)
class PaidTool:
    parts: Callable[[], Parts]
    max_cost: Amount | Callable[..., Amount] | None = None
    provider: str | None = None
    merchant: str | None = None
    key: Callable[..., str] | None = None
    cost: Callable[[Any], Amount] | None = None
    lookup: Lookup | None = None
    name: str | None = None
    wait: float = 0
    timeout: float = SUBMITTED_SECONDS

    def __call__(self, tool: Tool) -> Tool:
        if not callable(tool):
            raise ConfigError('paid needs its parentheses, as in @paid("$1")')
        name, signature = self.name or tool.__name__, inspect.signature(tool)
        if inspect.isgeneratorfunction(tool) or inspect.isasyncgenfunction(tool):
            raise ConfigError(f"{name} is a generator, so it would be settled before it has run")
        if self.max_cost is not None and not callable(self.max_cost):
            parse_money(self.max_cost)
        _lookups.setdefault((self.provider or name, name), {})[getattr(tool, "__code__", tool)] = self.lookup
        takes_key = _KEY_PARAMETER in signature.parameters
        # Frameworks show a tool's parameters to the model, which must not choose the key.
        shown = signature.replace(
            parameters=[p for p in signature.parameters.values() if p.name != _KEY_PARAMETER]
        )

        def run(runtime: Runtime, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = shown.bind(*args, **kwargs)  # a wrong call fails before anything is held

            def effect(key: str) -> Any:
                full = signature.bind_partial()
                full.arguments.update(given.arguments, **({_KEY_PARAMETER: key} if takes_key else {}))
                return tool(*full.args, **full.kwargs)

            return self._run(runtime, name, effect, args, kwargs)

        def sync_tool(*args: Any, **kwargs: Any) -> Any:
            if on_event_loop() and inspect.iscoroutinefunction(inspect.unwrap(tool)):
                return async_tool(*args, **kwargs)  # a plain decorator hides that it is async
            return finish(run(BLOCKING, args, kwargs))

        async def async_tool(*args: Any, **kwargs: Any) -> Any:
            return await run(ASYNC, args, kwargs)

        wrapper: Any = functools.wraps(tool)(async_tool if inspect.iscoroutinefunction(tool) else sync_tool)
        wrapper.__signature__ = shown
        wrapper.__annotations__ = {k: v for k, v in wrapper.__annotations__.items() if k != _KEY_PARAMETER}
        return cast(Tool, wrapper)

    async def _run(
        self,
        runtime: Runtime,
        name: str,
        effect: Callable[[str], Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        spending = self.parts().spending
        most = self.max_cost(*args, **kwargs) if callable(self.max_cost) else self.max_cost
        hold = parse_money(most) if most is not None else _ceiling(spending, name)
        key = self.key(*args, **kwargs) if self.key else new_id(name[:200])
        terms = {
            "provider": self.provider or name,
            "merchant": self.merchant,
            "wait": self.wait,
            "tool": name,
        }
        admit = functools.partial(reserve, spending, runtime, key, hold, is_ceiling=most is None, **terms)  # type: ignore[arg-type]

        try:
            operation = await admit()
        except ApprovalRequired:
            if self.key:
                raise
            raise ConfigError(
                f"The tool {name} needs approval, so give it a key= that finds the grant again"
            ) from None
        if operation.state != "reserved":  # a retry: the effect may have happened
            if receipt := await self._find_receipt(runtime, operation):
                return receipt
            operation = await admit()
        await operation._submit(runtime, self.timeout)
        try:
            result = await resolved(effect(operation.id), runtime)
            actual = result if isinstance(result, Receipt) else self.cost(result) if self.cost else None
            if actual is None:  # a fixed price; for a ceiling, the most that we can say
                await operation._hold.settle(runtime, hold.nanos, assumed=most is None)
            else:
                await operation._settle(runtime, actual)
        except BaseException as error:
            # One from an inner paid tool says nothing of what this one did before.
            if isinstance(error, NotCharged) and not vars(error).get("_is_used"):
                vars(error)["_is_used"] = True
                await operation._release(runtime, str(error) or None)
                raise
            reason = f"the tool ended with {type(error).__name__}"
            operation._hold.conclude_soon(lambda tx, record: transitions.mark_unknown(tx, record, reason))
            raise
        return result

    async def _find_receipt(self, runtime: Runtime, operation: Operation) -> Receipt | None:
        """None only once it is proved that the effect did not happen."""
        receipt = await look_up(self.lookup, operation, runtime) if self.lookup else None
        if receipt is None and operation.state != "released":
            raise OperationConflict(
                f"Operation {operation._hold.record.name!r} is already {operation.state} and no receipt was"
                " found, so it is not repeated; give the tool a lookup, or see `budgetguard queue`"
            )
        return receipt


async def look_up(lookup: Lookup, operation: Operation, runtime: Runtime) -> Receipt | None:
    """Ask the provider what became of an operation, and record the answer."""
    try:
        receipt: Receipt | None = await resolved(lookup(operation.id), runtime)
    except NotCharged as proof:
        if operation.state == "unknown":  # while it is submitted, its worker may yet reach the provider
            await operation._release(runtime, str(proof) or "the look-up found no charge")
        return None
    if receipt:
        await operation._settle(runtime, receipt)
    return receipt


async def resolved(result: Any, runtime: Runtime) -> Any:
    if inspect.iscoroutine(result):
        return asyncio.run(result) if runtime.blocks else await result
    return result


def _ceiling(spending: Spending, name: str) -> Money:
    ceilings = spending.config.ceilings
    if (ceiling := ceilings.get(name, ceilings.get("*"))) is not None:
        return ceiling
    refusal = Unbounded(
        f"The tool {name} has no maximum cost", remedy=f'give it max_cost, or set [ceilings] {name} = "$1.00"'
    )
    spending.report(refusal)
    if spending.config.mode == "shadow":
        return Money(0)
    raise refusal
