"""The settings, their defaults and their rules."""

import re
from collections.abc import Callable
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    field_validator,
    model_validator,
)

from budgetguard.money import USD, Money, parse_decimal, parse_money

Period = Literal["hourly", "daily", "weekly", "monthly", "total"]
PERIODS: tuple[Period, ...] = get_args(Period)

EventName = Literal["threshold", "refused", "overrun", "unknown", "cut", "approval"]

Caps = dict[tuple[str, str], int]
"""Nano-units by period (or "per_call") and currency."""

_SNAPSHOT = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8}|latest)$")


def model_family(name: str) -> str:
    """The name under which a model is budgeted: its dated snapshots share one budget."""
    return _SNAPSHOT.sub("", name.lower())


def parse_amounts(value: object) -> dict[str, int]:
    """One amount or a list with one for each currency, as nano-units by currency."""
    if value is None or (isinstance(value, str) and value.strip().lower() == "unlimited"):
        return {}
    amounts = [parse_money(item) for item in (value if isinstance(value, list) else [value])]
    by_currency = {amount.currency: amount.nanos for amount in amounts}
    if not amounts or len(by_currency) < len(amounts):
        raise ValueError("give exactly one amount for each currency")
    return by_currency


def _dollars(value: object) -> Decimal:
    number, currency = parse_decimal(value)
    if currency != USD:
        raise ValueError("model prices are in dollars, and nothing is converted")
    return number


def _share(value: object) -> Decimal:
    written = re.fullmatch(r"\s*(\d{1,2}(?:\.\d+)?)\s*%\s*", str(value))
    if not written:
        raise ValueError('write a percentage below 100, such as "15%"')
    return Decimal(written[1]) / 100


def _zone(name: object) -> ZoneInfo:
    try:
        return ZoneInfo(str(name))
    except (LookupError, ValueError, OSError):
        known = {zone.lower(): zone for zone in available_timezones()}
        if spelled := known.get(str(name).strip().lower()):
            return ZoneInfo(spelled)
        raise ValueError(f'{name!r} is not a time zone; use an IANA name such as "Europe/Berlin"') from None


def _web_address(url: str) -> str:
    if not re.match(r"https?://[^\s/]+\S*$", url):
        raise ValueError("write an address that starts with https://")
    if not (url.isascii() and re.match(r"https?://([^/@]*@)?(\[.*\]|[^/:]+)(:\d+)?([/?#]|$)", url)):
        raise ValueError("write its port as a number, and percent-encode what is not ASCII")
    return url


def _respelled(table: dict[Any, Any], spell: Callable[[Any], str], clash: str) -> dict[str, Any]:
    """The table under its keys' usual spelling. Two keys that become one are refused, so neither is lost."""
    clean = {spell(key): value for key, value in table.items()}
    if len(clean) < len(table):
        raise ValueError(clash)
    return clean


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


Amounts = Annotated[dict[str, int], PlainValidator(parse_amounts)]
Dollars = Annotated[Decimal, PlainValidator(_dollars)]
Share = Annotated[Decimal, PlainValidator(_share)]
Count = Annotated[int, Field(ge=0, le=10**12), BeforeValidator(_number)]
Tokens = Annotated[int, Field(gt=0, le=10**9), BeforeValidator(_number)]
Seconds = Annotated[float, Field(ge=0, le=10**10), BeforeValidator(_number)]
Status = Annotated[int, Field(ge=400, le=599)]
_ANY_CASE = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _ignore_key_spelling(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        clash = "a key is set twice, in two spellings"
        return _respelled(table, lambda key: re.sub(r"[- ]", "_", str(key).strip().lower()), clash)


class BudgetSettings(Section):
    hourly: Amounts = {}
    daily: Amounts = {}
    weekly: Amounts = {}
    monthly: Amounts = {}
    total: Amounts = {}
    per_call: Amounts = {}
    owner: str | None = None

    @cached_property
    def caps(self) -> Caps:
        return {
            (period, currency): nanos
            for period in (*PERIODS, "per_call")
            for currency, nanos in getattr(self, period).items()
        }


class Limits(Section):
    cap: Amounts = {}
    max_steps: Count | None = None
    max_seconds: Seconds | None = None
    max_depth: Count | None = None
    max_children: Count | None = None
    max_input_bytes: Count | None = None
    max_output_tokens: Tokens | None = None
    max_repeats: Count | None = None

    @cached_property
    def counts(self) -> dict[str, float]:
        """The limits that are set, other than the cap."""
        return {name: value for name, value in self if name.startswith("max_") and value is not None}


class ModelSettings(Section):
    same_as: str | None = None
    discount: Share | None = None
    max_output_tokens: Tokens | None = None
    context_window: Tokens | None = None
    cap_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    template_tokens: Count | None = None
    tiers: dict[str, Annotated[Decimal, Field(gt=0)]] = {}
    # Per million:
    input: Dollars | None = None
    output: Dollars | None = None
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None
    cache_write_12h: Dollars | None = None
    input_audio: Dollars | None = None
    output_audio: Dollars | None = None
    input_image: Dollars | None = None
    output_image: Dollars | None = None
    characters: Dollars | None = None
    # Each:
    request: Dollars | None = None
    web_search: Dollars | None = None
    web_search_preview: Dollars | None = None
    file_search: Dollars | None = None
    container_gb: Dollars | None = None
    image: Dollars | None = None
    audio_minute: Dollars | None = None
    video_second: Dollars | None = None
    large_video_second: Dollars | None = None

    @cached_property
    def rates(self) -> dict[str, Decimal]:
        return {unit: rate for unit, rate in self if isinstance(rate, Decimal) and unit != "discount"}


class ProviderSettings(Section):
    discount: Share | None = None
    billed_statuses: list[Status] = []
    free_statuses: list[Status] = []


class ApprovalSettings(Section):
    above: Amounts = {}
    providers: list[str] = []
    valid_seconds: Seconds = 24 * 3600


class AlertSettings(Section):
    thresholds: list[Annotated[int, Field(gt=0, le=100)]] = [50, 80, 95]
    webhook: Annotated[str, AfterValidator(_web_address)] | None = Field(default=None, repr=False)
    events: list[EventName] = ["threshold", "refused", "overrun", "approval"]


class MemorySettings(Section):
    max_entry_bytes: Count = 16_384
    max_entries: Count = 10_000
    max_bytes: Count = 10_000_000
    max_writes_per_minute: Count = 600


class Config(Section):
    ledger: str = Field(default="", repr=False)
    mode: Annotated[Literal["enforce", "shadow"], _ANY_CASE] = "enforce"
    timezone: Annotated[ZoneInfo, PlainValidator(_zone)] = ZoneInfo("UTC")

    default_output_tokens: Tokens = 16_384
    max_output_tokens: Tokens | None = None
    max_tool_calls: Tokens | None = None
    lower_to_fit: bool = True
    wait_seconds: Seconds = 30
    service_tier: Annotated[str | None, _ANY_CASE] = None
    stream_usage: bool = True
    abandoned_streams: Annotated[Literal["keep", "drain"], _ANY_CASE] = "keep"
    tiktoken: bool = True
    follow_threads: bool = True
    allow_unattributed: bool = False

    ledger_timeout_seconds: Seconds = 30
    reservation_seconds: Seconds = 15 * 60
    timeout_margin_seconds: Seconds = 60
    assume_spent_seconds: Seconds = 7 * 24 * 3600
    child_lease_seconds: Seconds = 60

    service: BudgetSettings = Field(default_factory=BudgetSettings.model_construct)
    tenants: dict[str, BudgetSettings] = {}
    users: dict[str, BudgetSettings] = {}
    cost_centers: dict[str, BudgetSettings] = {}
    models: dict[str, BudgetSettings] = {}
    tasks: Limits = Field(default_factory=Limits.model_construct)
    prices: dict[str, ModelSettings] = {}
    providers: dict[str, ProviderSettings] = {}
    ceilings: dict[str, Annotated[Money, PlainValidator(parse_money)]] = {}
    approvals: ApprovalSettings = Field(default_factory=ApprovalSettings.model_construct)
    alerts: AlertSettings = Field(default_factory=AlertSettings.model_construct)
    memory: MemorySettings = Field(default_factory=MemorySettings.model_construct)

    _path: Path | None = None

    @field_validator("tenants", "users", "cost_centers", "models")
    @classmethod
    def _exact_names(cls, sections: dict[str, BudgetSettings]) -> dict[str, BudgetSettings]:
        for name in sections:
            if name != "*" and ("*" in name or name != name.strip()):
                raise ValueError(f'{name!r} would match nothing; write an exact name, or "*" alone for all')
        return sections

    @field_validator("tenants", "users", "cost_centers", "models")
    @classmethod
    def _inherit_star(cls, sections: dict[str, BudgetSettings]) -> dict[str, BudgetSettings]:
        star = sections.get("*", BudgetSettings.model_construct())
        return {
            name: star.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})
            for name, own in sections.items()
        }

    @field_validator("models")
    @classmethod
    def _by_family(cls, sections: dict[str, BudgetSettings]) -> dict[str, BudgetSettings]:
        clash = "a model and its dated snapshots share one budget; keep one section for them"
        return _respelled(sections, model_family, clash)

    @field_validator("prices", "providers")
    @classmethod
    def _any_case(cls, sections: dict[str, Any]) -> dict[str, Any]:
        return _respelled(sections, str.lower, "a name has two sections, in two spellings")

    @field_validator("ceilings")
    @classmethod
    def _route_spelling(cls, ceilings: dict[str, Money]) -> dict[str, Money]:
        return {re.sub(r"^(POST )?/?(v1/)?", "", name): amount for name, amount in ceilings.items()}

    @property
    def path(self) -> Path | None:
        """The file that this was read from."""
        return self._path

    def budget_for(self, kind: str, name: str) -> BudgetSettings | None:
        if kind == "service":
            return self.service
        sections: dict[str, BudgetSettings] = getattr(self, f"{kind}s")
        return sections.get(name) or sections.get("*")

    @cached_property
    def required_identities(self) -> frozenset[str]:
        """Which of "tenant" and "user" every call must have."""
        capped = (
            kind for kind in ("tenant", "user") if any(s.caps for s in getattr(self, f"{kind}s").values())
        )
        return frozenset(() if self.allow_unattributed else capped)

    def located(self, path: Path | None, ledger: str) -> Self:
        config = self.model_copy(update={"ledger": ledger})
        config._path = path
        return config
