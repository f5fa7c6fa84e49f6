"""Which edition of the price table is in use: the installed one, or a later download."""

import importlib.metadata
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import msgspec
import platformdirs
from genai_prices import data_snapshot, types
from genai_prices.update_prices import DEFAULT_UPDATE_URL

from budgetguard.errors import ConfigError


@cache
def current_snapshot() -> data_snapshot.DataSnapshot:
    path = _download_path()
    return _parse(path.read_bytes(), str(path)) if path.exists() else data_snapshot.get_snapshot()


def edition() -> tuple[str, datetime]:
    """Where the prices come from, and when they reached this machine."""
    path = _download_path()
    source = str(path) if path.exists() else f"genai-prices {importlib.metadata.version('genai-prices')}"
    arrived = (path if path.exists() else Path(types.__file__)).stat().st_mtime
    return source, datetime.fromtimestamp(arrived, UTC)


def download(url: str = DEFAULT_UPDATE_URL) -> int:
    """Fetch today's table for processes that start later. Returns how many models it prices."""
    import urllib.request

    try:
        with urllib.request.urlopen(url, timeout=30) as reply:
            table = reply.read()
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot fetch prices from {url}: {error}") from None
    snapshot = _parse(table, url)
    path = _download_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".part")
    partial.write_bytes(table)
    partial.replace(path)
    return sum(len(provider.models) for provider in snapshot.providers)


def _download_path() -> Path:
    # Named for the release, so that upgrading genai-prices retires an older download.
    from genai_prices import __version__

    return platformdirs.user_data_path("budgetguard") / f"prices-{__version__}.json"


def _parse(table: bytes, source: str) -> data_snapshot.DataSnapshot:
    # genai-prices can only fetch and parse in one step, so a saved table needs its own parser.
    try:
        payload = msgspec.json.decode(table)
        providers = types._providers_from_raw(payload["providers"] if isinstance(payload, dict) else payload)
    except (ValueError, KeyError, TypeError, AssertionError):
        providers = []
    if not providers:
        raise ConfigError(f"{source} is not a genai-prices table")
    return data_snapshot.DataSnapshot(providers, from_auto_update=True)
