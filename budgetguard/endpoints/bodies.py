"""Reading a request's JSON, within stated limits."""

import contextlib
import gc
import io
import json
from typing import IO, Any

import msgspec

from budgetguard.endpoints.base import Json
from budgetguard.errors import Unbounded

DEEPEST_JSON = 200

_decode = msgspec.json.Decoder(dict[str, Any]).decode


def parse_body(raw: object) -> Json:
    if not isinstance(raw, bytes):
        raise Unbounded(
            "The request's body is not JSON that can be read in advance", remedy="pass it as body=..."
        )
    try:
        body = _decode(raw)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Unbounded(f"The request is not a JSON object ({error})", remedy="correct it") from None
    level: list[Any] = [body]
    for _ in range(DEEPEST_JSON + 1):
        if not (level := gc.get_referents(*level)):  # the contents of every container, at C speed
            return body
    raise _too_deep()


def parse_reply(content: bytes) -> Json | None:
    """None for a malformed reply, which the SDK reports in its own way."""
    # Only Python's own parser takes all that the SDK's does, such as half a surrogate pair.
    for parse in (_decode, json.loads):
        with contextlib.suppress(ValueError, RecursionError):
            return reply if isinstance(reply := parse(content), dict) else None
    return None


def _too_deep() -> Unbounded:
    return Unbounded(
        f"The request's JSON is nested more than {DEEPEST_JSON} levels deep", remedy="flatten it"
    )


def uploads(files: Any) -> list[tuple[str, Any]]:
    """The (field, file) pairs of a multipart request, which httpx also takes as a mapping."""
    return list(files.items() if isinstance(files, dict) else files or ())


def open_upload(file: Any) -> IO[bytes]:
    """The content of one upload, from its start, as httpx will send it."""
    content = file[1] if isinstance(file, tuple) else file
    if isinstance(content, str | bytes):
        return io.BytesIO(content.encode() if isinstance(content, str) else content)
    if content.seekable():
        content.seek(0)
    stream: IO[bytes] = content
    return stream
