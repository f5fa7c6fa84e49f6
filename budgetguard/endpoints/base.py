"""What every endpoint provides: cap a request, bound it, and read what its reply used."""

import re
from typing import Any, ClassVar, NamedTuple

import msgspec

from budgetguard.config import Config
from budgetguard.errors import Refused, Unbounded
from budgetguard.ledger.asks import Ask
from budgetguard.money import NANO
from budgetguard.pricing import Model, Pass, Prices, Usage, Vendor

Json = dict[str, Any]

LEAST_OUTPUT = 256
_LARGEST_COUNT = 10**11


class Site(NamedTuple):
    """Where a request goes."""

    config: Config
    prices: Prices
    vendor: Vendor
    route: str = ""
    model: str | None = None  # where the address names it
    betas: str = ""
    in_batch: bool = False


class Reader:
    """Reads one reply: a JSON body, or the events of a stream."""

    # Finds the events that are worth parsing. It runs on every chunk, so start it with a literal.
    marker: ClassVar[re.Pattern[bytes]] = re.compile(b"usage")
    is_lines: ClassVar[bool] = False  # the reply is JSON Lines
    is_in_status: bool = False  # success is all there is to know, so the body is left alone

    def __init__(self, details: Json | None = None) -> None:
        self.details = details or {}  # of the operation, when a later reply is read for it
        self.reply: Json = {}
        self.ended = False  # nothing more will be learned
        self.has_answer = False  # the text is complete, so the usage is about to follow

    def read(self, reply: Json) -> None:
        self.reply, self.ended = reply, True

    def read_event(self, event: Json) -> bool:
        """Returns whether the caller should see the event."""
        if isinstance(event.get("usage"), dict):
            self.read(event)
        return True

    def read_end(self) -> None:
        """The stream reached its own end mark, or a file its end."""

    def read_garbage(self) -> None:
        """An event could not be read."""

    def usage(self) -> Usage | None:
        """The final usage, if the reply has given it."""
        return None

    def lookup(self) -> str | None:
        """The route at which the outcome can be fetched later."""
        return None

    def is_pending(self) -> bool:
        """Whether the provider has taken the job, and finishes it later."""
        return False

    def is_void(self) -> bool:
        """Whether the reply proves that nothing is billed."""
        return False

    def evidence(self) -> tuple[str | None, int | None]:
        """The tier and the count of input tokens, as far as an unfinished reply shows them."""
        return None, None


class Endpoint:
    """One request to a paid route."""

    routes: ClassVar[tuple[str, ...]]
    results: ClassVar[dict[str, type[Reader]]] = {}  # routes at which a later reply tells the outcome
    job_seconds: float = 0  # how long the provider may work on after it has replied
    bound_is_slow = False
    reads_body: ClassVar[bool] = True
    is_free = False  # a request that turns out to spend nothing
    overruled: Refused | None = None
    fixed_hold = 0  # nano-dollars that were worked out before
    default_model: ClassVar[str | None] = None

    def __init__(self, site: Site, body: Json, raw: bytes = b"", files: Any = None) -> None:
        self.site, self.body, self.raw, self.files = site, body, raw, files
        self.cap: int | None = None  # the output cap on the wire
        self.cap_source: str | None = None  # the setting that chose it, if the caller did not
        self.thinking = 0
        self.is_rewritten = False
        self._added: Json = {}
        self.tools: list[str] = []  # those that run on the server
        self.ceilings: dict[str, int] = {}
        self.details: Json = {}
        self.model = self.find_model()

    def find_model(self) -> Model | None:
        return self.priced(self.site.model or self.body.get("model") or self.default_model)

    def prepare(self, most_output: int | None) -> None:
        """Edit the body so that its cost has a bound and its reply reports usage."""

    def passes(self) -> list[Pass]:
        """The most that the request can use. It also collects the ceilings that it needs."""
        raise NotImplementedError

    def reader(self) -> Reader:
        raise NotImplementedError

    def needs_note(self) -> str | None:
        """The key of a note in the ledger that the bound depends on. `take_note` gets its value."""
        return None

    def take_note(self, value: Any) -> None:
        raise NotImplementedError

    def edit(self, field: str, value: Any) -> None:
        if self.body.get(field) != value:
            self.is_rewritten |= field in self.body and field not in self._added
            self.body[field] = self._added[field] = value

    def content(self) -> bytes:
        """The body to send. Added fields are spliced in, which spares encoding a long prompt again."""
        if self.is_rewritten or len(self._added) == len(self.body) or not self.raw.endswith(b"}"):
            return msgspec.json.encode(self.body)
        if not self._added:
            return self.raw
        return b"".join((memoryview(self.raw)[:-1], b",", msgspec.json.encode(self._added)[1:]))

    def priced(self, name: object) -> Model:
        if not isinstance(name, str) or not 0 < len(name) <= 256 or not name.isprintable():
            raise Unbounded(f"The request names no model ({name!r:.60})", remedy="pass model=...")
        return self.site.prices.model(self.site.vendor.name, name)

    def need_ceiling(self, name: str, *, is_tool: bool = True) -> None:
        try:
            self.ceilings[name] = self.site.prices.ceiling(name, is_tool=is_tool)
        except Unbounded as refusal:
            self.ceilings[name] = 0
            self.refuse(refusal)

    def refuse(self, refusal: Refused) -> None:
        """For a request that can be metered all the same, as it is in shadow mode."""
        if self.site.config.mode == "enforce":
            raise refusal
        self.overruled = refusal

    def ask(self, passes: list[Pass], *, may_lower: bool) -> Ask:
        fixed, per_token = (self.fixed_hold + sum(self.ceilings.values())) * NANO, 0
        for one in passes:
            fixed += sum(count * rate for _, count, rate in one.items())
            per_token += one.capped * one.dearest(one.output_units) if one.capped else 0
        cap = self.cap or 0
        least = min(cap, self.thinking + LEAST_OUTPUT) if may_lower else cap
        ample = max(self.thinking + self.site.config.default_output_tokens, least) if may_lower else cap + 1
        purpose = f", the least for this request with {least:,} output tokens" if cap else ""
        if self.thinking:
            purpose += f", of which its thinking budget is {self.thinking:,}"
        return Ask(fixed, per_token, cap, ample, least, purpose)


def whole_number(body: Json, field: str, default: int) -> int:
    """A count in a request. One that we cannot read could mean anything to a lenient server."""
    value = body.get(field)
    if value is None:
        return default
    if (isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 12) or (
        isinstance(value, float) and value.is_integer()
    ):
        value = int(value)
    if type(value) is not int or not 0 <= value <= 10**9:
        raise Unbounded(f"{field} = {value!r:.40} does not bound the request", remedy="pass a whole number")
    return value


def reported(usage: object, *path: str) -> int:
    """A count in a reply, zero where it is absent. Raises ValueError for one that cannot be true."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    if usage is None:
        return 0
    if type(usage) not in (int, float) or not 0 <= usage <= _LARGEST_COUNT:  # type: ignore[operator]
        raise ValueError(f"{path[-1]} is not a count")
    return -int(-usage // 1)  # type: ignore[operator]


def section(body: Json, field: str) -> Json:
    value = body.get(field)
    return value if isinstance(value, dict) else {}


def entries(body: Json, field: str) -> list[Json]:
    value = body.get(field)
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def word(body: Json, field: str) -> str | None:
    """A short name or id from a reply, safe to store."""
    value = body.get(field)
    return value if isinstance(value, str) and 0 < len(value) <= 256 and value.isprintable() else None
