"""A fake provider that speaks both APIs over loopback HTTP, injects faults and keeps its own bill.

with FakeProvider() as provider:
    guard = Guard({"prices": provider.prices}, ledger=path)
    client = guard.wrap(openai.OpenAI(**provider.openai))
"""

import json
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal, Self
from urllib.parse import unquote

from budgetguard.testing import shapes
from budgetguard.testing.jobs import Jobs
from budgetguard.testing.server import Received, Sent, Server
from budgetguard.testing.shapes import Answer, Json

__all__ = ["FakeProvider", "Received", "Reply"]

_DOLLARS_PER_MILLION = {
    "fake-model": ("1", "10"),
    "gpt-4o-mini": ("0.15", "0.6"),
    "gpt-4o": ("2.5", "10"),
    "text-embedding-3-small": ("0.02", "0"),
    "claude-haiku-4-5": ("1", "5"),
    "claude-sonnet-4-6": ("3", "15"),
}
_SHAPES: dict[str, tuple[Callable[[Answer], Json], Callable[[Answer], Iterable[Json]]]] = {
    "chat/completions": (shapes.chat, shapes.chat_events),
    "completions": (shapes.completion, shapes.completion_events),
    "responses": (shapes.response, shapes.response_events),
    "responses/compact": (shapes.response, shapes.response_events),
    "messages": (shapes.message, shapes.message_events),
    "embeddings": (shapes.embedding, lambda _: ()),
}
_MODEL_IN_PATH = re.compile(r"/(?:model|models|deployments)/([^/]+?)(/invoke|:\w*[rR]awPredict|/)")
_TOOL_RESULT = re.compile(r'"(tool_result|function_call_output|tool_call_id)"')


@dataclass(frozen=True)
class Reply:
    """How the provider treats one request."""

    output_tokens: int = 100
    """How long the answer is if no cap cuts it."""
    input_tokens: int | None = None
    """By default a quarter of the prompt's bytes."""
    text: str = "Hello from the fake provider."
    tool_arguments: Mapping[str, Any] | None = None
    """With these, a request that offers tools and has no tool result yet gets a call of its first tool."""
    delay: float = 0
    chunks: int = 4
    chunk_delay: float = 0
    status: int = 200
    """502 and 504 are a gateway's, and billed. Other errors are the provider's own, and free."""
    fault: Literal["timeout", "drop", "cut", "stall", "malformed", "no_usage", "ignore_cap"] | None = None
    """All are billed. A stream is cut, or stalls, halfway."""
    content: bytes | Iterable[bytes] | Json | None = None
    """Sent as it is, on any route, and not billed."""
    headers: Mapping[str, str] = field(default_factory=dict)


class FakeProvider:
    def __init__(
        self, reply: Reply | None = None, *, rates: Mapping[str, tuple[str, str]] | None = None
    ) -> None:
        """`rates` adds models, with their input and output prices in dollars per million tokens."""
        self.reply = reply or Reply()
        self.bill = Decimal(0)
        self.requests: list[Received] = []
        """All but those to the count routes, which are in `counts`."""
        self.counts: list[Received] = []
        self.on_request: Callable[[Received], Reply | None] = lambda _: None
        """Chooses a reply for a request that the script does not cover."""
        self._rates = {**_DOLLARS_PER_MILLION, **(rates or {})}
        self._script: deque[Reply] = deque()
        self._lock, self._closed, self._answers = threading.Lock(), threading.Event(), 0
        self._jobs = Jobs(
            lambda route, body: _SHAPES[route][0](self._answer(route, body, self.reply, Decimal("0.5")))
        )
        self._server = Server(self._respond)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    @property
    def openai(self) -> dict[str, Any]:
        """Arguments for an OpenAI client."""
        return {"base_url": f"{self.url}/v1", "api_key": "fake-key"}

    @property
    def anthropic(self) -> dict[str, Any]:
        return {"base_url": self.url, "api_key": "fake-key"}

    @property
    def prices(self) -> dict[str, Any]:
        """The `prices` setting for the models that only this provider has."""
        own = (name for name in self._rates if name == "fake-model" or name not in _DOLLARS_PER_MILLION)
        return {name: dict(zip(("input", "output"), self._rates[name], strict=True)) for name in own}

    def script(self, *replies: Reply) -> None:
        """Use these for the next requests, in order."""
        self._script.extend(replies)

    def finish_jobs(self) -> None:
        """Complete every batch and background response."""
        self._jobs.finish()

    def close(self) -> None:
        self._closed.set()
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _respond(self, request: Received) -> Sent:
        path, body = request.path.partition("?")[0], request.body
        route = re.sub(r"^/(anthropic/|openai/)?(v1/)?(deployments/[^/]+/)?", "", path)
        if named := _MODEL_IN_PATH.search(path):  # Azure, Bedrock or Vertex
            body = {"stream": path.endswith("-stream")} | body | {"model": unquote(named[1])}
            route = route if named[2] == "/" else "messages"
        if route in ("messages/count_tokens", "responses/input_tokens"):
            self.counts.append(request)
            return Sent.json({"input_tokens": self.reply.input_tokens or _count(body)})
        with self._lock:
            self.requests.append(request)
            scripted = self._script.popleft() if self._script else None
        reply = scripted or self.on_request(request) or self.reply
        sent = self._reply_to(route, request, body, reply)
        self._closed.wait(3600 if reply.fault == "timeout" else reply.delay)
        if reply.fault in ("timeout", "drop"):
            raise ConnectionError
        return replace(sent, headers={**sent.headers, **reply.headers})

    def _reply_to(self, route: str, request: Received, body: Json, reply: Reply) -> Sent:
        if reply.content is not None:
            is_json = isinstance(reply.content, dict)
            return Sent.json(reply.content, reply.status) if is_json else Sent(reply.status, reply.content)  # type: ignore[arg-type]
        if reply.status not in (200, 502, 504):
            return Sent.json(shapes.error(reply.status, "an injected fault"), reply.status)
        if request.method != "POST" or route not in _SHAPES:
            with self._lock:
                sent = self._jobs.respond(route, request)
            return sent or Sent.json(shapes.error(404, "no such route"), 404)
        if body.get("model") not in self._rates:
            return Sent.json(shapes.error(404, "no such model"), 404)
        if body.get("max_tokens") and body.get("max_completion_tokens"):
            return Sent.json(shapes.error(400, "two output caps"), 400)

        answer, (as_whole, as_events) = self._answer(route, body, reply), _SHAPES[route]
        whole, request.cost = as_whole(answer), answer.cost
        if route == "responses" or body.get("store"):
            self._jobs.stored[f"{route}/{whole['id']}"] = whole
        if reply.status != 200:
            return Sent(reply.status, b"<h1>Bad gateway</h1>", {"content-type": "text/html"})
        if body.get("stream"):
            return self._stream(list(as_events(answer)), route, request, reply)
        if body.get("background"):
            return Sent.json(self._jobs.in_background(whole))
        content = json.dumps(whole | {"usage": None} if reply.fault == "no_usage" else whole).encode()
        if reply.fault in ("cut", "stall"):
            return Sent(200, self._paced([content[:20], content[20:]], reply))
        return Sent(200, content[:20] if reply.fault == "malformed" else content)

    def _answer(self, route: str, body: Json, reply: Reply, share: Decimal = Decimal(1)) -> Answer:
        """It is billed now, whether or not it ever arrives."""
        caps = [
            body[f]
            for f in ("max_tokens", "max_completion_tokens", "max_output_tokens")
            if body.get(f) is not None
        ]
        wanted = 0 if route == "embeddings" else reply.output_tokens
        written = wanted if reply.fault == "ignore_cap" else min([wanted, *caps])
        read, choices = reply.input_tokens or _count(body), body.get("n") or 1
        per_input, per_output = map(Decimal, self._rates[body["model"]])
        cost = (read * per_input + written * choices * per_output) * share / 10**6
        with self._lock:
            self.bill += cost
            self._answers += 1
            answer = Answer(
                str(self._answers),
                body["model"],
                read,
                written * choices,
                reply.text,
                written < wanted,
                reply.chunks,
                choices=choices,
                cost=cost,
            )
        if (
            reply.tool_arguments is not None
            and body.get("tools")
            and not _TOOL_RESULT.search(json.dumps(body))
        ):
            tool = body["tools"][0]
            answer.tool, answer.text = tool.get("function", tool)["name"], json.dumps(reply.tool_arguments)
        return answer

    def _stream(self, events: list[Json], route: str, request: Received, reply: Reply) -> Sent:
        is_chat = route.endswith("completions")
        wants_usage = not is_chat or (request.body.get("stream_options") or {}).get("include_usage")
        if reply.fault == "no_usage" or not wants_usage:
            del events[-2 if route == "messages" else -1]
        if request.path.endswith("-stream"):
            frames = self._paced(list(map(shapes.bedrock_frame, events)), reply)
            return Sent(200, frames, {"content-type": "application/vnd.amazon.eventstream"})
        pieces = [*map(shapes.server_sent, events), *[b"data: [DONE]\n\n"] * is_chat]
        if reply.fault == "malformed":
            pieces[1:] = [b"event: content_block_delta\ndata: {not json\n\n"]
        return Sent(200, self._paced(pieces, reply), {"content-type": "text/event-stream"})

    def _paced(self, pieces: list[bytes], reply: Reply) -> Iterator[bytes]:
        for number, piece in enumerate(pieces):
            if number == len(pieces) // 2 and reply.fault in ("cut", "stall"):
                self._closed.wait(3600 if reply.fault == "stall" else 0)
                raise ConnectionError
            if reply.chunk_delay:
                self._closed.wait(reply.chunk_delay)
            yield piece


def _count(body: Json) -> int:
    prompt = [
        body[field]
        for field in ("system", "instructions", "messages", "input", "prompt", "tools")
        if field in body
    ]
    return len(json.dumps(prompt, ensure_ascii=False).encode()) // 4 or 1
