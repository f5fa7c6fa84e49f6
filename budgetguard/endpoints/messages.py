"""Anthropic messages, beta too, also on Bedrock and Vertex."""

import re

from budgetguard.endpoints.base import Json, Reader, entries, reported, section, whole_number, word
from budgetguard.endpoints.inputs import Inputs
from budgetguard.endpoints.prompted import Prompted
from budgetguard.pricing import STANDARD, Part, Pass, Usage

# Tokens of instructions that Anthropic adds.
_TOOL_USE, _STRUCTURED_OUTPUT, _BUILT_IN_TOOL, _TOOL_SET, _CITATIONS, _COMPACTION = (
    1000,
    300,
    2000,
    8000,
    1000,
    1000,
)

_CLIENT_TOOL = re.compile(r"(bash|text_editor|computer|browser|memory|wait)(_toolset)?_\d{8}")
_COMPACTS_AT = 150_000
_MOST_ADVICE = 20
_STANDARD_REGIONS = (None, "global", "not_available")


class MessagesReader(Reader):
    marker = re.compile(rb'message_(?:start|delta|stop)"')

    _is_final = False

    def read(self, reply: Json) -> None:
        super().read(reply)
        self._is_final = True

    def read_event(self, event: Json) -> bool:
        kind = event.get("type")
        if kind == "message_start":
            self.reply = section(event, "message")
        elif kind == "message_delta":  # its counts are running totals, and null means unchanged
            news = {field: value for field, value in section(event, "usage").items() if value is not None}
            self.reply.update(
                usage=section(self.reply, "usage") | news,
                stop_reason=section(event, "delta").get("stop_reason"),
            )
            self._is_final = "output_tokens" in news and bool(self.reply["stop_reason"])
        self.ended |= kind == "message_stop"
        return True

    def usage(self) -> Usage | None:
        return read_usage(self.reply) if self._is_final else None

    def evidence(self) -> tuple[str | None, int | None]:
        usage = section(self.reply, "usage")
        return word(usage, "speed"), _prompt_tokens(usage) or None


def read_usage(message: Json) -> Usage | None:
    usage, answered = section(message, "usage"), word(message, "model")
    runs = entries(usage, "iterations") or [usage]  # the top level leaves out compaction and advice
    if usage.get("output_tokens") is None or not any(map(_prompt_tokens, runs)):
        return None
    # After a fallback the message names the last model, so each run must name its own.
    fell_back = any(run.get("type") == "fallback_message" for run in runs)
    parts = [
        Part(_counts(run), word(run, "model") if fell_back or run.get("model") != answered else None)
        for run in runs
    ]
    parts[0].counts["web_search"] = reported(usage, "server_tool_use", "web_search_requests")
    return Usage(
        parts,
        None if fell_back else answered,
        "fast" if usage.get("speed") == "fast" else STANDARD,
        regional=usage.get("inference_geo") not in _STANDARD_REGIONS,
        was_cut=message.get("stop_reason") == "max_tokens",
    )


def _counts(run: Json) -> dict[str, int]:
    long_writes = reported(run, "cache_creation", "ephemeral_1h_input_tokens")
    return {
        "input": reported(run, "input_tokens"),
        "output": reported(run, "output_tokens"),
        "cache_read": reported(run, "cache_read_input_tokens"),
        "cache_write_1h": long_writes,
        # The split by lifetime can be far below the total, which rules.
        "cache_write": max(reported(run, "cache_creation_input_tokens") - long_writes, 0),
    }


def _prompt_tokens(run: Json) -> int:
    return sum(reported(run, f"{kind}input_tokens") for kind in ("", "cache_read_", "cache_creation_"))


class Messages(Prompted):
    routes = (
        "messages",
        "model/{model}/invoke",
        "model/{model}/invoke-with-response-stream",
        "projects/*/locations/*/publishers/anthropic/models/{model}:rawPredict",
        "projects/*/locations/*/publishers/anthropic/models/{model}:streamRawPredict",
    )
    prompt_fields = ("system", "messages")
    cap_fields = ("max_tokens",)
    smallest_cap = 0
    count_route = "messages/count_tokens"
    count_fields = (
        *(
            "model",
            "messages",
            "system",
            "tools",
            "tool_choice",
            "thinking",
            "output_config",
            "output_format",
        ),
        *("mcp_servers", "thread"),
    )

    def prepare(self, most_output: int | None) -> None:
        self.thinking = whole_number(section(self.body, "thinking"), "budget_tokens", 0)
        asked = whole_number(self.body, "max_tokens", self.thinking + 1)
        if self.thinking >= asked:  # legal with interleaved thinking, where the budget spans several turns
            self.thinking = 0
        super().prepare(most_output)
        most_calls = self.site.config.max_tool_calls
        if most_calls and self.site.config.mode == "enforce":
            for tool in entries(self.body, "tools"):
                if str(tool.get("type")).startswith(("web_search", "web_fetch", "advisor")):
                    tool["max_uses"] = min(most_calls, whole_number(tool, "max_uses", most_calls))
                    self.is_rewritten = True

    def survey(self, inputs: Inputs, tools: list[Json]) -> None:
        body = self.body
        inputs.is_hidden |= section(body, "thread").get("type", "create") != "create"
        inputs.allowance += _TOOL_USE * bool(tools) + _COMPACTION * bool(body.get("compaction"))
        inputs.allowance += _STRUCTURED_OUTPUT * bool(body.get("output_format") or body.get("output_config"))
        inputs.allowance += _CITATIONS * inputs.has_citations
        for tool in tools:
            kind = str(tool.get("type") or "custom")
            if kind != "custom":
                inputs.allowance += _TOOL_SET if "_toolset_" in kind else _BUILT_IN_TOOL
            if kind != "custom" and not _CLIENT_TOOL.fullmatch(kind) and not _is_bounded_advisor(tool):
                self.use_server_tool(kind)
        if body.get("mcp_servers"):
            self.use_server_tool("mcp")
        if isinstance(body.get("fallbacks"), str):  # the server chooses the models
            self.use_server_tool("fallbacks")

    def context_window(self) -> int:
        has_long_context = "context-1m" in f"{self.site.betas}{self.body.get('anthropic_beta')}"
        return max(self.model.context_window, 1_000_000 * has_long_context)

    def tiers(self) -> tuple[str, ...]:
        return (STANDARD, "fast") if (self.known_tier or self.body.get("speed")) == "fast" else (STANDARD,)

    def input_units(self) -> tuple[str, ...]:
        if self.body.get("thread"):  # the server caches a thread as it sees fit
            return ("input", "cache_write_1h")
        return super().input_units() if self.inputs.cache_lifetimes or self.tools else ("input",)

    def is_regional(self) -> bool:
        """With no `inference_geo` the workspace's default applies, which may be a region."""
        region = self.body.get("inference_geo")
        may_default = self.site.vendor.name == "anthropic" and self.model.has_regions
        return super().is_regional() or (may_default if region is None else region != "global")

    def passes(self) -> list[Pass]:
        """`max_tokens` holds for each run of a model, and each run also reads what the earlier ones wrote."""
        cap, passes = self.cap or 0, [self.one_pass()]
        written = cap
        for advisor in filter(_is_bounded_advisor, entries(self.body, "tools")):
            model = self.priced(advisor.get("model"))
            advice = whole_number(advisor, "max_tokens", self.longest_output(model))
            for _ in range(advisor["max_uses"]):
                passes.append(self.one_pass(model, reread=written + _BUILT_IN_TOOL, capped=0, output=advice))
                if advisor.get("caching"):
                    passes[-1].input_units = ("input", "cache_write_1h")
                passes.append(self.one_pass(reread=written + advice))
                written += advice + cap
            passes.append(self.one_pass(reread=written))  # after being told that its uses are spent
        for edit in entries(section(self.body, "context_management"), "edits"):
            trigger = whole_number(section(edit, "trigger"), "value", _COMPACTS_AT)
            if str(edit.get("type")).startswith("compact") and self.input_bound + written - cap >= trigger:
                passes.append(self.one_pass(reread=written + _COMPACTION))
        for fallback in entries(self.body, "fallbacks"):
            own_cap = whole_number(fallback, "max_tokens", 0)
            model = self.priced(fallback.get("model"))
            passes.append(self.one_pass(model, reread=written, capped=int(not own_cap), output=own_cap))
            speed = fallback.get("speed") or (model.offers("fast") and self.body.get("speed"))
            passes[-1].tiers = (STANDARD, "fast") if speed == "fast" else (STANDARD,)
            written += own_cap or cap
        return passes

    def reader(self) -> Reader:
        return MessagesReader()


def _is_bounded_advisor(tool: Json) -> bool:
    uses = tool.get("max_uses")
    return str(tool.get("type")).startswith("advisor") and type(uses) is int and uses <= _MOST_ADVICE
