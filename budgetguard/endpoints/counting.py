"""Counting a prompt properly, on this machine. It is slow, so callers keep it off the event loop."""

import base64
import contextlib
import functools
import io
import json
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from budgetguard.concurrency import start_thread
from budgetguard.endpoints.base import entries
from budgetguard.endpoints.prompted import Prompted, with_margin

_SLICE = 4000  # tiktoken is slow on a long run without spaces, and can panic; cutting only adds tokens
_FRAME = 4  # tokens around each value: a role, separators, a field's name
_PREAMBLE, _TOOL = 300, 20  # tokens of instructions around tools, schemas and audio, and for each tool
_PDF_PAGE = 4000
_NOT_TEXT = ("image_url", "file_data", "input_audio", "audio_url")
_OPAQUE = (
    "encrypted_content",
    "tools",
)  # rendered in a form that we cannot count, but never above their bytes


def prompt_text(request: Prompted) -> tuple[list[str], int] | None:
    """The prompt's text, and a bound on the tokens beside it. None if the request does not show it all."""
    inputs = request.inputs
    if inputs.is_hidden or b'"data:text/' in request.raw:
        return None
    texts: list[str] = []
    tools = len(entries(request.body, "tools") + entries(request.body, "functions") + inputs.tools)
    other = inputs.allowance + inputs.image_tokens + _PREAMBLE + _TOOL * tools
    is_prompt = (*request.prompt_fields, "instructions", "prompt").__contains__
    for value in _leaves([value for field, value in request.body.items() if is_prompt(field)]):
        other += _FRAME + (len(value) if isinstance(value, bytes) else 0)
        texts += [value] if isinstance(value, str) else []
    rest = {field: value for field, value in request.body.items() if not is_prompt(field)}
    return [*texts, json.dumps(rest, ensure_ascii=False)], other  # a schema renders shorter than its JSON


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        if value.get("type") == "base64":
            return
        is_tool_result = value.get("role") == "tool" or "output" in value
        for field, inner in value.items():
            if is_tool_result and isinstance(inner, str):  # parallel results reach the model as JSON
                yield json.dumps(inner, ensure_ascii=False)
            elif field in _OPAQUE:
                yield msgspec.json.encode(inner)
            elif field not in _NOT_TEXT:
                yield from _leaves(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner)
    else:
        yield value


def count_locally(request: Prompted, deadline: float) -> int | None:
    """With tiktoken for the models that it knows, and PDFs by their pages. None if that fails or is slow."""
    with contextlib.suppress(BaseException):  # a panic in tiktoken's Rust is no Exception
        can_encode = request.model.is_openai and request.site.config.tiktoken
        shown = prompt_text(request) if can_encode or request.inputs.pdfs else None
        encoding = _encoding_for(request.model.listed_as, deadline) if can_encode and shown else None
        if shown and (encoding or request.inputs.pdfs):
            texts, other = shown
            tokens = 0
            for text in texts:
                for start in range(0, len(text), _SLICE):
                    piece = text[start : start + _SLICE]
                    tokens += len(encoding.encode_ordinary(piece) if encoding else piece.encode())
                    _check(deadline)
            page = max(_PDF_PAGE, request.model.image_tokens)
            return (
                with_margin(tokens)
                + other
                + sum(_pdf_tokens(pdf, page, deadline) for pdf in request.inputs.pdfs)
            )
    return None


def _pdf_tokens(encoded: str, page_image: int, deadline: float) -> int:
    """The model sees each page as an image, beside its text."""
    import pypdf

    tokens = 0
    for page in pypdf.PdfReader(io.BytesIO(base64.b64decode(encoded))).pages:
        tokens += page_image + len(page.extract_text().encode(errors="replace"))
        _check(deadline)
    return tokens


def _check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError


def _encoding_for(model: str, deadline: float) -> Any:
    import tiktoken

    try:
        loader, loaded, worth_waiting_until = _start_loading(tiktoken.encoding_name_for_model(model))
    except KeyError:
        return None
    loader.join(max(min(deadline, worth_waiting_until) - time.monotonic(), 0))
    return loaded[0] if loaded else None


@functools.cache
def _start_loading(name: str) -> tuple[Any, list[Any], float]:
    """The first use downloads a vocabulary, which on a closed network can hang. Only that thread hangs."""
    import tiktoken

    loaded: list[Any] = []

    def load() -> None:
        with contextlib.suppress(Exception):
            loaded.append(tiktoken.get_encoding(name))

    return start_thread(load, "tiktoken"), loaded, time.monotonic() + 1.5
