"""Options that several commands take."""

import getpass
import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from budgetguard.errors import ConfigError

Tenant = Annotated[str | None, typer.Option(metavar="NAME", help="This tenant.")]
User = Annotated[str | None, typer.Option(metavar="NAME", help="This user, within --tenant.")]
CostCenter = Annotated[str | None, typer.Option(metavar="NAME", help="This cost center.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="This model, with its dated snapshots.")]
Provider = Annotated[str | None, typer.Option(metavar="NAME", help="This provider.")]
Tool = Annotated[str | None, typer.Option(metavar="NAME", help="This tool.")]
Task = Annotated[str | None, typer.Option(metavar="ID", help="This task.")]

By = Annotated[str, typer.Option(metavar="NAME", help="Who decides, for the journal.")]
ByOrLogin = Annotated[
    str | None, typer.Option("--by", metavar="NAME", help="Who decides; by default your login name.")
]
Reason = Annotated[str, typer.Option(help="Why, for the journal.")]
MaybeReason = Annotated[str | None, typer.Option(help="Why, for the journal.")]

Limit = Annotated[
    int, typer.Option(min=0, max=10**9, metavar="N", help="Show at most this many; 0 shows all.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")]

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_DURATION = re.compile(r"(\d{1,4}) ?([smhdw])", re.ASCII)


def author(by: str | None) -> str | None:
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None


def parse_duration(text: str) -> timedelta:
    if not (written := _DURATION.fullmatch(text.strip())):
        raise ConfigError(f"{text!r:.40} is not a duration; write it as 30m, 12h or 7d")
    return timedelta(seconds=int(written[1]) * _SECONDS[written[2]])


def parse_moment(text: str, *, direction: int) -> datetime:
    """A day, a time, or a duration that is counted from now: forward (1) or back (-1)."""
    if _DURATION.fullmatch(text.strip()):
        return datetime.now(UTC) + direction * parse_duration(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or not 1971 <= moment.year < 3000:
        raise ConfigError(f"{text!r:.40} is not a moment; write it as 2026-03-31, 2026-03-31T18:00 or 12h")
    return moment
