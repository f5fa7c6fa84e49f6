"""Batches: every request is capped and bounded, held at creation, and settled from the results."""

import time
from collections.abc import Iterable
from typing import IO, Any

import msgspec

from budgetguard.endpoints import messages, openai_usage
from budgetguard.endpoints.base import Endpoint, Json, Reader, Site, entries, reported, section, word
from budgetguard.endpoints.bodies import parse_body
from budgetguard.endpoints.chat import Chat
from budgetguard.endpoints.completions import Completions
from budgetguard.endpoints.counting import count_locally
from budgetguard.endpoints.embeddings import Embeddings
from budgetguard.endpoints.prompted import Prompted
from budgetguard.endpoints.responses import Responses, ResponsesReader
from budgetguard.errors import Refused, Unbounded
from budgetguard.pricing import Model, Part, Pass, Usage

_BATCH_SECONDS = 26 * 3600
_PDF_SECONDS = 5
_BATCHABLE: dict[str, type[Prompted]] = {
    kind.routes[0]: kind for kind in (Chat, Completions, Embeddings, Responses)
}


class Manifest(msgspec.Struct):
    """The bound of a batch's requests. For an uploaded file it waits in the ledger for the batch."""

    hold: int = 0
    requests: int = 0
    largest_prompt: int = 0
    models: list[str] = []
    tools: set[str] = set()

    def add(self, request: Prompted) -> None:
        if request.inputs.pdfs:  # or each would hold a whole context window
            request.counted = count_locally(request, time.monotonic() + _PDF_SECONDS)
        request.counted = request.counted or request.bound_if_uncountable
        ask = request.ask(passes := request.passes(), may_lower=False)
        self.hold += ask.amount(ask.units)
        self.requests += 1
        self.largest_prompt = max(self.largest_prompt, request.input_bound)
        self.models = list(dict.fromkeys([*self.models, *(one.model.name for one in passes)]))
        self.tools.update(request.tools)


def _capped(kind: type[Prompted], site: Site, body: Json, most_output: int | None) -> Prompted:
    """One request of a batch. Its body is capped in place."""
    request = kind(site._replace(in_batch=True), body, msgspec.json.encode(body))
    request.prepare(most_output)
    return request


def cap_batch_file(
    site: Site, lines: Iterable[bytes], capped: IO[bytes], most_output: int | None
) -> Manifest:
    manifest = Manifest()
    for number, line in enumerate(lines, 1):
        if not (line := line.removeprefix(b"\xef\xbb\xbf").strip()):
            continue
        try:
            entry = parse_body(line)
            route = str(entry.get("url")).removeprefix("/v1").strip("/")
            if route in _BATCHABLE:
                manifest.add(_capped(_BATCHABLE[route], site, section(entry, "body"), most_output))
            elif route != "moderations":
                manifest.hold += site.prices.ceiling(route, is_tool=False)
                manifest.tools.add(route)
        except Refused as refusal:
            raise Unbounded(f"Line {number} of the batch file: {refusal}") from None
        capped.write(msgspec.json.encode(entry) + b"\n")
    return manifest


class ResultsReader(Reader):
    """A file of results, from either provider. It counts only when it has been read to its end."""

    is_lines = True

    def __init__(self, details: Json | None = None) -> None:
        super().__init__(details)
        self._usage, self._lines = Usage([], tier="batch"), 0

    def read_event(self, event: Json) -> bool:
        self._lines += 1
        result, response = section(event, "result"), section(event, "response")
        if result.get("type") == "succeeded":
            usage = messages.read_usage(section(result, "message"))
        elif response.get("status_code") == 200:
            usage = _openai_line(section(response, "body"))
        else:
            return True  # failed, cancelled and expired requests are not billed
        if usage:
            self._usage.parts += [Part(counts, named or usage.model) for counts, named in usage.parts]
            self._usage.regional |= usage.regional
        self._usage.is_complete &= bool(usage and usage.is_complete)
        return True

    def read_garbage(self) -> None:
        self._usage.is_complete = False

    def read_end(self) -> None:
        self.ended = True

    def usage(self) -> Usage | None:
        return self._usage if self.ended and self._lines >= self.details.get("results", 1) else None


def _openai_line(body: Json) -> Usage | None:
    if body.get("object") == "response":
        reader = ResponsesReader()
        reader.read(body)
        return reader.usage()
    return openai_usage.read_usage(body, needs_output=False)


class _Batch(Endpoint):
    job_seconds = _BATCH_SECONDS
    manifest: Manifest | None = None

    def find_model(self) -> Model | None:
        return None

    def passes(self) -> list[Pass]:
        if self.manifest is None:  # a file that we did not see being uploaded
            self.need_ceiling("batches", is_tool=False)
            return []
        self.fixed_hold, self.tools = self.manifest.hold, sorted(self.manifest.tools)
        passes = [Pass(self.priced(name)) for name in self.manifest.models]  # the fixed hold covers them
        self.model = passes[0].model if passes else None
        self.details["largest_prompt"] = self.manifest.largest_prompt
        return passes


class AnthropicBatchReader(Reader):
    def is_pending(self) -> bool:
        return self.lookup() is not None

    def lookup(self) -> str | None:
        return f"messages/batches/{reference}/results" if (reference := word(self.reply, "id")) else None


class AnthropicBatch(_Batch):
    routes = ("messages/batches",)
    results = {"messages/batches/*/results": ResultsReader}

    bound_is_slow = True

    def prepare(self, most_output: int | None) -> None:
        bodies = (section(request, "params") for request in entries(self.body, "requests"))
        self._requests = [_capped(messages.Messages, self.site, body, most_output) for body in bodies]
        self.details["results"] = len(self._requests)
        self.is_rewritten = any(request.content() is not request.raw for request in self._requests)

    def passes(self) -> list[Pass]:
        self.manifest = Manifest()
        for request in self._requests:
            self.manifest.add(request)
        return super().passes()

    def reader(self) -> Reader:
        return AnthropicBatchReader()


class OpenAIBatchReader(Reader):
    """A finished batch gives totals, which stand as assumed until its file of results is read."""

    def _has_finished(self) -> bool:
        return self.reply.get("status") in ("completed", "failed", "expired", "cancelled")

    def usage(self) -> Usage | None:
        usage = openai_usage.read_usage(self.reply, needs_output=False) if self._has_finished() else None
        if usage:
            usage.tier, usage.is_exact, usage.largest_prompt = (
                "batch",
                False,
                self.details.get("largest_prompt"),
            )
            usage.is_complete = not self.details.get("tools")
        return usage

    def is_void(self) -> bool:
        has_answers = self.reply.get("output_file_id") or reported(self.reply, "request_counts", "completed")
        return self._has_finished() and not has_answers

    def is_pending(self) -> bool:
        return self.lookup() is not None

    def lookup(self) -> str | None:
        if self._has_finished() and (output := word(self.reply, "output_file_id")):
            return f"files/{output}/content"
        return f"batches/{reference}" if (reference := word(self.reply, "id")) else None


class OpenAIBatch(_Batch):
    routes = ("batches",)
    results = {
        "batches/*": OpenAIBatchReader,
        "batches/*/cancel": OpenAIBatchReader,
        "files/*/content": ResultsReader,
    }

    def needs_note(self) -> str | None:
        return manifest_key(word(self.body, "input_file_id"))

    def take_note(self, value: Any) -> None:
        self.manifest = msgspec.convert(value, Manifest)

    def reader(self) -> Reader:
        return OpenAIBatchReader()


def manifest_key(file_id: str | None) -> str:
    return f"manifest:{file_id}"
