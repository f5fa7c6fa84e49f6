"""The ledger beside someone else's totals, by day and model."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, date
from decimal import Decimal
from typing import Literal

from budgetguard.config import model_family
from budgetguard.errors import ConfigError
from budgetguard.ledger import Ledger
from budgetguard.reports.spend import PRUNED, Line, Selection, report
from budgetguard.reports.spreadsheet import Sheet

Verdict = Literal["matches", "unconfirmed", "differs"]
"""It is "unconfirmed" if operations that are open, or only assumed, can explain the whole difference."""


@dataclass(frozen=True)
class Pair:
    day: str
    model: str | None
    currency: str
    theirs: Decimal
    spent: Decimal
    unconfirmed: Decimal
    difference: Decimal
    """Theirs less what the ledger has as spent."""
    verdict: Verdict


@dataclass(frozen=True)
class Comparison:
    since: date
    until: date
    pairs: list[Pair]
    lacks_pruned: bool

    @property
    def differences(self) -> int:
        return sum(pair.verdict == "differs" for pair in self.pairs)


def compare(
    ledger: Ledger,
    sheet: Sheet,
    *,
    tolerance: Decimal,
    provider: str | None = None,
    tenant: str | None = None,
    utc: bool = False,
) -> Comparison:
    """Over the days from the sheet's first to its last, in its currencies. By model if it has that column."""
    zone, by_model = UTC if utc else ledger.config.timezone, "model" in sheet.columns
    theirs: defaultdict[tuple[str, str, str], Decimal] = defaultdict(Decimal)
    for row in sheet.rows:
        if (
            provider
            and "provider" in sheet.columns
            and row.names.get("provider", "").lower() != provider.lower()
        ):
            continue
        if tenant and "tenant" in sheet.columns and row.names.get("tenant") != tenant:
            continue
        theirs[str(row.day(zone)), model_family(row.names.get("model", "")), row.currency] += row.amount
    if not theirs:
        raise ConfigError("no row of the file is for that provider or tenant")

    since, until = (date.fromisoformat(key[0]) for key in (min(theirs), max(theirs)))
    selection = Selection(since, until, {"provider": provider, "tenant": tenant}, utc)
    found = report(ledger, ("day", "model") if by_model else ("day",), selection)
    currencies = {currency for *_, currency in theirs}
    # Pruned spend has no model, so such a day is compared as a whole.
    pruned = {line.names["day"] for line in found.lines if line.names.get("model") == PRUNED}
    for day, model, currency in [key for key in theirs if key[0] in pruned and key[1] != PRUNED]:
        theirs[day, PRUNED, currency] += theirs.pop((day, model, currency))
    ours: defaultdict[tuple[str, str, str], list[Line]] = defaultdict(list)
    for line in found.lines:
        day, model = str(line.names["day"]), line.names.get("model") or ""
        if line.currency in currencies:
            ours[day, PRUNED if day in pruned else model, line.currency].append(line)
    pairs = []
    for key in sorted(theirs.keys() | ours.keys()):
        figures = [(line.spent, line.assumed, line.held + line.unknown) for line in ours[key]]
        spent, assumed, open_ = (sum((row[n] for row in figures), Decimal(0)) for n in range(3))
        difference = theirs[key] - spent
        verdict: Verdict = "differs"
        if abs(difference) <= tolerance:
            verdict = "matches"
        elif -assumed - tolerance <= difference <= open_ + tolerance:
            verdict = "unconfirmed"
        pairs.append(
            Pair(key[0], key[1] or None, key[2], theirs[key], spent, assumed + open_, difference, verdict)
        )
    return Comparison(since, until, pairs, found.lacks_pruned)
