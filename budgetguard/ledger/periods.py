"""Where periods turn. They come from the clock, so no job has to reset anything."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from budgetguard.ledger.schema import NEVER


def window_around(period: str, moment: float, zone: ZoneInfo) -> tuple[float, float]:
    if period == "total":
        return 0.0, NEVER
    local = datetime.fromtimestamp(moment, zone)
    if period == "hourly":  # by elapsed time: the hour that daylight saving repeats is two windows
        start = float(int(moment) - local.minute * 60 - local.second)
        return start, start + 3600
    first = local.date()
    if period == "daily":
        after = first + timedelta(days=1)
    elif period == "weekly":
        first -= timedelta(days=first.weekday())
        after = first + timedelta(days=7)
    else:
        first = first.replace(day=1)
        after = (first + timedelta(days=31)).replace(day=1)
    return datetime.combine(first, time(), zone).timestamp(), datetime.combine(
        after, time(), zone
    ).timestamp()


def local_day(moment: float, zone: ZoneInfo) -> str:
    return datetime.fromtimestamp(moment, zone).date().isoformat()


def timestamp(moment: date, zone: ZoneInfo) -> float:
    """A day starts, and a time without a zone lies, in the configured zone."""
    exact = moment if isinstance(moment, datetime) else datetime.combine(moment, time())
    return (exact if exact.tzinfo else exact.replace(tzinfo=zone)).timestamp()
