"""Proposals from a JSON Lines file, each labelled with what it really cost."""

import functools
import logging
import unicodedata
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from budgetguard.config import Config, model_family
from budgetguard.errors import ConfigError
from budgetguard.ledger.periods import timestamp
from budgetguard.ledger.scopes import checked_name
from budgetguard.money import NANO, parse_money
from budgetguard.reports.replay.proposals import MOST_PROPOSALS, News, Output, Proposal, own_task, task_node
from budgetguard.spending import new_record
from budgetguard.tasks import Payer

log = logging.getLogger("budgetguard")

_LONGEST_LINE = 10_000
_LATEST = 10**10  # seconds since 1970; it also catches milliseconds
_MILLION = 10**6

Amount = str | int | float
Name = str | int
Seconds = Annotated[float, msgspec.Meta(ge=0, le=10**9)]
Tokens = Annotated[int, msgspec.Meta(ge=0, le=10**9)]


class Line(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    at: float | str
    hold: Amount
    cost: Amount
    seconds: Seconds | None = None
    outcome: Literal["settled", "released", "unknown"] | None = None
    receipt_seconds: Seconds | None = None
    id: Name | None = None
    retry_of: Name | None = None
    tenant: Name | None = None
    user: Name | None = None
    cost_center: Name | None = None
    task: Name | None = None
    model: str | None = None
    counted_hold: Amount | None = None
    output_price: Amount | None = None
    max_output_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    output_cost: Amount | None = None
    note: str | None = None


_decode = msgspec.json.Decoder(Line, strict=False).decode


def read_proposals(path: Path, config: Config) -> list[Proposal]:
    proposals: list[Proposal] = []
    named: dict[str, Proposal] = {}
    number = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = iter(functools.partial(file.readline, _LONGEST_LINE + 1), "")
            for number, text in enumerate(lines, 1):
                if len(text) > _LONGEST_LINE:
                    raise ValueError(f"it is over {_LONGEST_LINE:,} characters; write one proposal a line")
                if not text.strip():
                    continue
                if len(proposals) == MOST_PROPOSALS:
                    raise ValueError(f"a replay takes at most {MOST_PROPOSALS:,} proposals; split the file")
                line = _parse(text)
                proposals.append(_proposal(line, f"line {number}", config))
                _link(line, proposals[-1], named)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the proposals: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the file is not UTF-8; save it as UTF-8") from None
    except ValueError as error:
        raise ConfigError(f"{path}, line {number}: {error}") from None
    if not proposals:
        raise ConfigError(f"{path}: the file holds no proposals")
    for field in ("tenant", "user", "cost_center"):
        _warn_of_lookalikes(path, proposals, field)
    return proposals


def _warn_of_lookalikes(path: Path, proposals: list[Proposal], field: str) -> None:
    """Names are exact, as in the ledger, so a slip of spelling gets a budget of its own."""
    spellings: dict[str, str] = {}
    for name in filter(None, dict.fromkeys(getattr(proposal.record, field) for proposal in proposals)):
        first = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().strip(" \t."), name)
        if first != name:
            log.warning("%s: %s %a and %a look alike, but have separate budgets", path, field, first, name)
            return


def _parse(text: str) -> Line:
    try:
        return _decode(text)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`$.", "`")[:200]) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{error}; write one whole JSON object on each line") from None


def _proposal(line: Line, key: str, config: Config) -> Proposal:
    tenant, user, cost_center, task, model = (
        _name(line, field) for field in ("tenant", "user", "cost_center", "task", "model")
    )
    (hold, cost, counted, price, output_cost), currency = _amounts(line)
    assert hold is not None and cost is not None
    if counted is not None and counted > hold:
        raise ValueError("counted_hold is above hold, but counting only lowers a hold")
    lineage = (task_node(task, None, {}, config),) if task else own_task(key, config)
    payer = Payer(tenant, user, cost_center, lineage)
    return Proposal(
        new_record("call", payer, key, currency, model=model and model_family(model)),
        lineage,
        _moment(line.at, config),
        hold * NANO,
        cost,
        _news(line, cost),
        _output(line, price, output_cost, cost),
        None if counted is None else counted * NANO,
    )


def _name(line: Line, field: str) -> str | None:
    name = getattr(line, field)
    return None if name is None else checked_name(field, str(name))


def _amounts(line: Line) -> tuple[list[int | None], str]:
    amounts = []
    for field in ("hold", "cost", "counted_hold", "output_price", "output_cost"):
        written = getattr(line, field)
        try:
            amounts.append(None if written is None else parse_money(written))
        except ConfigError as error:
            raise ValueError(f"{field}: {error}") from None
    currencies = {amount.currency for amount in amounts if amount and amount.nanos}
    if len(currencies) > 1:
        raise ValueError(f"it mixes {' and '.join(sorted(currencies))}, and nothing is converted")
    currency = currencies.pop() if currencies else parse_money(line.hold).currency
    return [amount.nanos if amount else None for amount in amounts], currency


def _moment(written: float | str, config: Config) -> float:
    try:
        if isinstance(written, str) and not written.replace(".", "", 1).isdigit():
            moment = timestamp(datetime.fromisoformat(written.strip()), config.timezone)
        else:
            moment = float(written)
    except (ValueError, OverflowError):
        moment = -1
    if not 0 <= moment < _LATEST:
        raise ValueError(
            f'at: {written!r:.60} is not a time; write "2026-03-02T09:00:00Z", or seconds since 1970'
        )
    return moment


def _news(line: Line, cost: int) -> tuple[News, ...]:
    state, seconds, late = line.outcome or "settled", line.seconds or 0.0, line.receipt_seconds
    first = News(seconds, state, cost if state == "settled" else None)
    if late is None:
        if state == "released" and cost:
            raise ValueError("a released proposal costs nothing, unless receipt_seconds brings a late bill")
        return (first,)
    if state == "settled":
        raise ValueError('receipt_seconds needs the outcome "unknown" or "released"; else use seconds')
    if late < seconds:
        raise ValueError("receipt_seconds is below seconds; both count from the sending")
    return first, News(late, "settled", cost)


def _output(line: Line, price: int | None, output_cost: int | None, cost: int) -> Output | None:
    cap, tokens = line.max_output_tokens, line.output_tokens
    if price is None:
        if (cap, tokens, output_cost) != (None, None, None):
            raise ValueError("max_output_tokens, output_tokens and output_cost need output_price")
        return None
    if tokens is None:
        raise ValueError("output_price needs output_tokens, to tell whether a lower cap cuts the answer")
    if cap is not None and tokens > cap:
        raise ValueError("output_tokens is above max_output_tokens")
    if output_cost is None:
        output_cost = min(cost, tokens * price // _MILLION)
    if output_cost > cost:
        raise ValueError("output_cost is above cost, of which it is a part")
    return Output(price * NANO // _MILLION, cap, 0, True, tokens, output_cost)


def _link(line: Line, proposal: Proposal, named: dict[str, Proposal]) -> None:
    if (name := _name(line, "retry_of")) is not None:
        earlier = named.get(name)
        if earlier is None or earlier.at > proposal.at:
            raise ValueError(f"retry_of: {name!r} is not the id of an earlier proposal on a line above")
        if earlier.retry:
            raise ValueError(f"retry_of: {name!r} is already retried on {earlier.retry.record.key}")
        earlier.retry, proposal.is_retry = proposal, True
        if line.task is None:  # a call and its retries are one task
            record = proposal.record
            proposal.lineage = earlier.lineage
            record.lineage, record.task = earlier.record.lineage, earlier.record.task
    if (name := _name(line, "id")) is not None and named.setdefault(name, proposal) is not proposal:
        raise ValueError(f"id: {name!r} is already used on {named[name].record.key}")
