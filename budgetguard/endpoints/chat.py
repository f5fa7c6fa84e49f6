"""OpenAI chat completions, and the many servers that imitate them."""

import re
from decimal import Decimal
from typing import ClassVar

import msgspec

from budgetguard.endpoints.base import Json, Reader, entries, reported, section, whole_number, word
from budgetguard.endpoints.inputs import Inputs
from budgetguard.endpoints.openai_usage import read_usage, tier_of
from budgetguard.endpoints.prompted import Prompted
from budgetguard.pricing import Pass, Usage


class ChatReader(Reader):
    marker = re.compile(rb'_(?:reason"\s*:\s*"|tokens")')  # a finish_reason that is set, or usage

    hides_usage = is_stored = reports_cost = False
    search_unit: str | None = None
    _was_cut = _usage_is_final = False

    def read(self, reply: Json) -> None:
        super().read(reply)
        self._was_cut = any(choice.get("finish_reason") == "length" for choice in entries(reply, "choices"))
        self._usage_is_final = True

    def read_event(self, event: Json) -> bool:
        reasons = {str(choice.get("finish_reason")) for choice in entries(event, "choices")} - {"None", ""}
        self._was_cut |= "length" in reasons
        self.has_answer |= bool(reasons)
        self.reply.update({k: event[k] for k in ("id", "model", "service_tier", "usage") if event.get(k)})
        is_usage_chunk = bool(event.get("usage")) and not event.get("choices")
        # Some servers put running totals on every chunk. Those count only at the stream's end mark.
        self._usage_is_final |= is_usage_chunk and self.has_answer
        return not (is_usage_chunk and self.hides_usage)

    def read_end(self) -> None:
        self._usage_is_final = self.ended = True

    def usage(self) -> Usage | None:
        usage = read_usage(self.reply) if self._usage_is_final else None
        if usage:
            usage.was_cut = self._was_cut
            if self.search_unit:  # a search model searches once, and does not say so
                usage.parts[0].counts[self.search_unit] = 1
            if (
                self.reports_cost
                and not self.reply["usage"].get("is_byok")
                and reported(self.reply, "usage", "cost")
            ):
                usage.billed = Decimal(str(self.reply["usage"]["cost"]))
        return usage

    def lookup(self) -> str | None:
        reference = word(self.reply, "id")
        return f"chat/completions/{reference}" if reference and self.is_stored else None

    def evidence(self) -> tuple[str | None, int | None]:
        return tier_of(self.reply), None


class Chat(Prompted):
    routes = ("chat/completions",)
    results = {"chat/completions/*": ChatReader}
    prompt_fields: ClassVar[tuple[str, ...]] = ("messages",)
    cap_fields: ClassVar[tuple[str, ...]] = ("max_completion_tokens", "max_tokens")

    _hides_usage = False

    def prepare(self, most_output: int | None) -> None:
        super().prepare(most_output)
        options = section(self.body, "stream_options")
        if self.body.get("stream") and self.site.config.stream_usage and not options.get("include_usage"):
            self.edit("stream_options", {**options, "include_usage": True})
            self._hides_usage = True

    def cap_field(self) -> str:
        return self.model.cap_field

    def survey(self, inputs: Inputs, tools: list[Json]) -> None:
        for tool in tools:
            if tool.get("type", "function") not in ("function", "custom"):
                self.use_server_tool(tool["type"])
        name = self.model.listed_as
        asks_for_search = any(
            self.body.get(field) is not None for field in ("web_search_options", "search_parameters")
        )
        if asks_for_search or re.search(r"-search-|deep-research|:online$", name):
            self.use_server_tool("web_search")
        for field in ("plugins", "data_sources"):  # OpenRouter's and Azure's own tools
            if self.body.get(field):
                self.use_server_tool(field)

    def choices(self) -> int:
        return max(whole_number(self.body, "n", 1), 1)

    def passes(self) -> list[Pass]:
        prediction, choices = self.body.get("prediction"), self.choices()
        rejected = len(msgspec.json.encode(prediction)) * choices if prediction else 0  # billed as output
        backups = self.body.get("models")  # OpenRouter tries these in turn
        models = [self.model, *map(self.priced, backups if isinstance(backups, list) else ())]
        passes = [self.one_pass(model, capped=choices, output=rejected) for model in models]
        if self.body.get("audio") or "audio" in str(self.body.get("modalities")):
            passes[0].output_units = ("output", "output_audio")
        return passes

    def reader(self) -> Reader:
        reader = ChatReader()
        reader.hides_usage, reader.is_stored = self._hides_usage, bool(self.body.get("store"))
        reader.reports_cost = self.site.vendor.name == "openrouter"
        reader.search_unit = (
            "web_search_preview" if self.model.is_openai and "web_search" in self.tools else None
        )
        return reader
