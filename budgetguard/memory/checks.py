"""Checks on what callers pass. No error repeats a text, for it may hold a credential."""

import itertools
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, get_args

from budgetguard.errors import ConfigError, LimitExceeded, Refused
from budgetguard.ledger.scopes import checked_name, storable
from budgetguard.memory.credentials import credential_in
from budgetguard.memory.entry import Entry

LONGEST_SOURCE = 2048
_DEFAULT_DAYS = {"preference": 365, "summary": 90, "fact": 30}
_LONGEST_TTL = timedelta(days=36_500)


def one_of(what: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise ConfigError(f"{what} must be one of {', '.join(get_args(choices))}, not {value!r:.40}")


def checked_text(what: str, text: object, most_bytes: int, limit: str | None = None) -> str:
    """`limit` names the setting behind `most_bytes`, if there is one."""
    if not isinstance(text, str):
        raise ConfigError(f"{what} must be text, not {type(text).__name__}")
    if len(text) > most_bytes or len(text.encode(errors="replace")) > most_bytes:
        remedy = "shorten it" + (f", or raise [memory] {limit}" if limit else "")
        raise LimitExceeded(
            f"The {what} is longer than {most_bytes} bytes", limit=limit or what, remedy=remedy
        )
    if not text.strip():
        raise ConfigError(f"{what} must not be blank")
    if storable(text, len(text)) != text:
        raise ConfigError(f"{what} holds a NUL or half a surrogate pair, which is not text")
    return str.__str__(text)


def refuse_credentials(**texts: str) -> None:
    for what, text in texts.items():
        if found := credential_in(text):
            raise Refused(
                f"The {what} holds what looks like a credential ({found}), so nothing was remembered",
                remedy="take it out, and keep credentials in a secret store",
            )


def lifetime(ttl: float | timedelta | None, kind: str) -> float:
    if ttl is None:
        ttl = timedelta(days=_DEFAULT_DAYS[kind])
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not (is_number and 0 < seconds <= _LONGEST_TTL.total_seconds()):
        raise ConfigError(
            f"ttl must be seconds or a timedelta, above zero and up to 100 years, not {ttl!r:.40}"
        )
    return float(seconds)


def checked_ids(what: str, given: Iterable[str | Entry] | str | Entry, most: int) -> list[str]:
    """Each id once, in the order given."""
    items = [given] if isinstance(given, str | Entry) else given
    if not isinstance(items, Iterable):
        raise ConfigError(f"{what} must be entries or their ids, not {type(given).__name__}")
    ids = [item.id if isinstance(item, Entry) else item for item in itertools.islice(items, most + 1)]
    if len(ids) > most:
        raise LimitExceeded(f"{what} takes at most {most} entries", limit=what, remedy="pass fewer at a time")
    return list(dict.fromkeys(checked_name("an entry's id", id) for id in ids))


def checked_query(query: object, most_chars: int) -> str:
    if not isinstance(query, str):
        raise ConfigError(f"query must be text or None, not {type(query).__name__}")
    if len(query) > most_chars:
        raise LimitExceeded(
            f"The query is longer than {most_chars} characters", limit="query", remedy="shorten it"
        )
    return storable(query, most_chars)


def optional_name(what: str, name: str | None) -> str | None:
    return name if name is None else checked_name(what, name)
