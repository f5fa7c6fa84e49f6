"""One module for each paid API, without I/O, and the table that says which a route belongs to.

To add an endpoint, subclass `Endpoint` (or `Prompted`) in a new module here and list it in `METERED`.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from budgetguard.endpoints.base import Endpoint, Reader
from budgetguard.endpoints.batches import AnthropicBatch, OpenAIBatch
from budgetguard.endpoints.ceilings import Session, Unmetered
from budgetguard.endpoints.chat import Chat
from budgetguard.endpoints.completions import Completions
from budgetguard.endpoints.decisions import Decisions
from budgetguard.endpoints.embeddings import Embeddings
from budgetguard.endpoints.media import Images, Speech, Transcription, Video
from budgetguard.endpoints.messages import Messages
from budgetguard.endpoints.responses import Compaction, Responses

METERED: tuple[type[Endpoint], ...] = (
    *(Chat, Responses, Messages, Completions, Embeddings, Compaction, Decisions),
    *(AnthropicBatch, OpenAIBatch, Images, Speech, Transcription, Video),
)

FREE = (
    # Both
    *("files", "agents", "agents/*", "skills", "skills/*", "skills/*/versions", "vaults", "vaults/**"),
    # OpenAI
    *("moderations", "responses/input_tokens", "uploads", "uploads/**", "conversations", "conversations/**"),
    *(
        "responses/*/cancel",
        "batches/*/cancel",
        "chat/completions/*",
        "organization",
        "organization/**",
        "projects/*/roles",
    ),
    *("projects/*/roles/*", "projects/*/groups/*/roles", "projects/*/users/*/roles"),
    *("webhook_endpoints", "webhook_endpoints/**", "assistants", "assistants/*", "threads", "threads/*"),
    *("threads/*/messages", "threads/*/messages/*", "threads/*/runs/*", "threads/*/runs/*/cancel"),
    *("agents/automations/*/pause", "agents/environments/*/files", "agents/environments/templates"),
    *("agents/environments/templates/*", "agents/history_stores/*", "agents/memory_stores/**"),
    *("audio/voice_consents", "audio/voice_consents/*", "chatkit/sessions/*/cancel", "containers/*/files"),
    *("evals", "evals/*", "evals/*/runs/*", "evals/*/runs/*/cancel", "fine_tuning/alpha/graders/validate"),
    *("fine_tuning/jobs/*/cancel", "fine_tuning/jobs/*/pause", "fine_tuning/checkpoints/*/permissions"),
    *(
        f"{call}/*/{verb}"
        for call in ("live/sessions", "realtime/calls")
        for verb in ("hangup", "refer", "reject")
    ),
    *("vector_stores/*", "vector_stores/*/files/*", "vector_stores/*/file_batches/*/cancel"),
    # Anthropic
    *("messages/count_tokens", "messages/batches/*/cancel", "model/*/count-tokens", "organizations/**"),
    *(
        "agents/*/archive",
        "deployments/*/archive",
        "deployments/*/pause",
        "dreams/*/archive",
        "dreams/*/cancel",
    ),
    *("sessions/*/archive", "sessions/*/resources", "sessions/*/resources/*", "sessions/*/threads/*/archive"),
    *("environments", "environments/**", "memory_stores", "memory_stores/**", "tunnels", "tunnels/**"),
    *("user_profiles", "user_profiles/**", "compliance/**"),
)

_READING = ("GET", "HEAD", "OPTIONS", "DELETE")
_VERTEX_COUNT = "/models/count-tokens:rawPredict"


class Route(NamedTuple):
    name: str
    endpoint: type[Endpoint] | None = None  # None: free
    model: str | None = None
    result_reader: type[Reader] | None = None  # for a free route whose reply can tell an earlier outcome
    is_known: bool = True


_UNDER_CEILING: tuple[type[Endpoint], ...] = (Session, Unmetered)
_PAID = {route: kind for kind in METERED + _UNDER_CEILING for route in kind.routes}
_RESULTS = {route: reader for kind in METERED for route, reader in kind.results.items()}


@lru_cache(maxsize=1024)
def classify(method: str, path: str) -> Route:
    """`path` is relative to the API's root. A write that is not known to be free is never free."""
    if method not in _READING and not path.endswith(_VERTEX_COUNT):
        if path in _PAID:
            return Route(path, _PAID[path])
        if path not in FREE:
            for name, match in _matches(_PAID, path):
                return Route(name, _PAID[name], unquote(match["model"]) if "{model}" in name else None)
            if not any(_matches(FREE, path)):
                return Route(path, Unmetered, is_known=False)
    reader = next((_RESULTS[name] for name, _ in _matches(_RESULTS, path)), None)
    return Route(path, result_reader=reader if method != "DELETE" else None)


def _matches(routes: Iterable[str], path: str) -> Iterator[tuple[str, re.Match[str]]]:
    for route in routes:
        if route.partition("/")[0] == path.partition("/")[0]:
            pattern = route.replace("**", ".+").replace("*", "[^/]+").replace("{model}", "(?P<model>[^/]+?)")
            if match := re.fullmatch(pattern, path):
                yield route, match
