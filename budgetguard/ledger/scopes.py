"""Who or what a budget belongs to."""

import os
import re
import time
from functools import lru_cache
from typing import NamedTuple

from budgetguard.config import model_family
from budgetguard.errors import ConfigError
from budgetguard.ledger.schema import Record

LONGEST_NAME = 256
_KINDS = ("tenant", "user", "cost_center", "model", "task", "provider", "tool")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")  # PostgreSQL's text holds neither


class Scope(NamedTuple):
    key: str
    kind: str
    name: str
    tenant: str | None  # of a user

    def __str__(self) -> str:
        if self.kind == "service":
            return "service"
        label = f"{self.kind.replace('_', ' ')} {self.name!r}"
        return f"{label} of tenant {self.tenant!r}" if self.tenant else label

    def account_key(self, currency: str) -> str:
        return f"{self.key}:{currency}"


@lru_cache(maxsize=4096)
def scope(kind: str, name: str = "", tenant: str | None = None) -> Scope:
    if kind == "user":  # the length keeps ("a:b", "c") and ("a", "b:c") apart
        return Scope(f"user:{len(tenant or '')}:{tenant or ''}:{name}", kind, name, tenant)
    name = model_family(name) if kind == "model" else name
    return Scope(f"{kind}:{name.lower() if kind in ('provider', 'tool') else name}", kind, name, None)


SERVICE = scope("service")


def named_scope(**names: str | None) -> Scope:
    """The one scope that keywords such as `tenant="acme"` name; with none, the service."""
    if unknown := names.keys() - _KINDS:
        raise ConfigError(f"{unknown.pop()} is not a scope; use {', '.join(_KINDS)}")
    given = {kind: checked_name(kind, name) for kind, name in names.items() if name is not None}
    tenant = given.pop("tenant", None) if "user" in given else None
    if len(given) > 1:
        raise ConfigError(f"name one scope, not {' and '.join(given)}")
    return next((scope(kind, name, tenant) for kind, name in given.items()), SERVICE)


def scopes_of(record: Record) -> tuple[Scope, ...]:
    """Every scope that pays for an operation, the service first."""
    return _scopes(record.tenant, record.user, record.cost_center, record.model, record.lineage)


@lru_cache(maxsize=4096)
def _scopes(
    tenant: str | None, user: str | None, cost_center: str | None, model: str | None, lineage: tuple[str, ...]
) -> tuple[Scope, ...]:
    named = {"tenant": tenant, "user": user, "cost_center": cost_center, "model": model}
    return (
        SERVICE,
        *(scope(kind, name, tenant) for kind, name in named.items() if name is not None),
        *(scope("task", task) for task in lineage),
    )


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise ConfigError(f"{what} must be text, not {type(name).__name__}; pass str(value)")
    if not 0 < len(name) <= LONGEST_NAME:
        raise ConfigError(f"{what} must have 1 to {LONGEST_NAME} characters, not {len(name)}")
    if _UNSTORABLE.search(name):
        raise ConfigError(f"{what} {name!r} holds a NUL or half a surrogate pair, which is not text")
    return str.__str__(name)  # a plain str, also from an enum


def storable(text: str, longest: int = 1000) -> str:
    """Free text, such as a reason, in a form that both databases accept."""
    return _UNSTORABLE.sub("\ufffd", text[:longest])


def new_id(prefix: str) -> str:
    """Ids sort by time, so new rows land at the end of an index however large it is."""
    return f"{prefix}_{time.time_ns() // 1000:013x}{os.urandom(6).hex()}"
