"""OpenAI responses: in the foreground, in the background, and compaction."""

import re
from typing import ClassVar

from budgetguard.endpoints.base import Json, Reader, entries, reported, section, whole_number, word
from budgetguard.endpoints.inputs import Inputs
from budgetguard.endpoints.openai_usage import read_usage, tier_of
from budgetguard.endpoints.prompted import Prompted
from budgetguard.pricing import Part, Pass, Usage

_BUILT_IN_TOOL = 2000  # tokens of instructions that come with a tool of OpenAI's design
_PRO_MODE = 2000
_BACKGROUND_SECONDS = 25 * 3600
_PLAIN_TOOLS = ("function", "custom", "namespace")
_CLIENT_TOOLS = ("computer", "computer_use_preview", "local_shell", "apply_patch")


class ResponsesReader(Reader):
    marker = re.compile(rb'\.(?:completed|incomplete|failed)"')

    def read_event(self, event: Json) -> bool:
        self.reply = section(event, "response") or self.reply
        self.ended |= event.get("type") in ("response.completed", "response.incomplete", "response.failed")
        return True

    def usage(self) -> Usage | None:
        usage = read_usage(self.reply) if self.ended and not self.is_pending() else None
        if usage:
            usage.was_cut = section(self.reply, "incomplete_details").get("reason") == "max_output_tokens"
            if (
                self.reply.get("tools")
                or self.reply.get("tool_usage")
                or len(entries(self.reply, "output")) > 1
            ):
                self._add_tool_fees(usage)
        return usage

    def _add_tool_fees(self, usage: Usage) -> None:
        counts, output = usage.parts[0].counts, entries(self.reply, "output")
        calls = [item.get("type") for item in output]
        tools = {str(tool.get("type")): tool for tool in entries(self.reply, "tools")}
        tool_usage = section(self.reply, "tool_usage")
        searches = sum(  # opening a page or finding in one is not a search
            item.get("type") == "web_search_call"
            and section(item, "action").get("type", "search") == "search"
            for item in output
        )
        if "web_search" in tool_usage:
            searches = reported(tool_usage, "web_search", "num_requests")
        is_preview = any(kind.startswith("web_search_preview") for kind in tools)
        counts["web_search_preview" if is_preview else "web_search"] = searches
        counts["file_search"] = calls.count("file_search_call")

        container = section(tools.get("code_interpreter", {}), "container")
        if container or "code_interpreter" not in tools:  # one that is named by id was paid for when made
            started = {
                str(item.get("container_id"))
                for item in output
                if item.get("type") == "code_interpreter_call"
            }
            counts["container_gb"] = len(started) * _gigabytes(container)
        shell = section(tools.get("shell", {}), "environment")
        if "shell_call" in calls and shell.get("type") == "container_auto":
            counts["container_gb"] = counts.get("container_gb", 0) + _gigabytes(shell)
        if "image_generation_call" in calls:
            drawn = read_usage({"usage": tool_usage.get("image_gen")})
            painter = word(tools.get("image_generation", {}), "model") or "gpt-image-1"
            usage.parts += [Part(drawn.parts[0].counts, painter)] if drawn else []
            usage.is_complete = drawn is not None

    def is_pending(self) -> bool:
        return self.reply.get("status") in ("queued", "in_progress") and bool(
            self.reply.get("background") or self.ended
        )

    def lookup(self) -> str | None:
        reference = word(self.reply, "id")
        can_be_fetched = self.reply.get("store") is not False or self.reply.get("background")
        return f"responses/{reference}" if reference and can_be_fetched else None

    def evidence(self) -> tuple[str | None, int | None]:
        return tier_of(self.reply), None


class Responses(Prompted):
    routes = ("responses",)
    results = {"responses/*": ResponsesReader, "responses/*/cancel": ResponsesReader}
    prompt_fields = ("input",)
    cap_fields: ClassVar[tuple[str, ...]] = ("max_output_tokens",)
    smallest_cap = 16
    count_route = "responses/input_tokens"
    count_fields = (
        *("model", "input", "instructions", "previous_response_id", "conversation", "reasoning", "text"),
        *("tools", "tool_choice", "parallel_tool_calls", "truncation"),
    )

    def prepare(self, most_output: int | None) -> None:
        super().prepare(most_output)
        if self.body.get("background"):
            self.job_seconds = _BACKGROUND_SECONDS
        most_calls = self.site.config.max_tool_calls
        if (
            most_calls
            and self.site.config.mode == "enforce"
            and any(map(_runs_on_server, entries(self.body, "tools")))
        ):
            self.edit(
                "max_tool_calls", min(most_calls, whole_number(self.body, "max_tool_calls", most_calls))
            )

    def survey(self, inputs: Inputs, tools: list[Json]) -> None:
        inputs.is_hidden |= any(
            self.body.get(field) for field in ("previous_response_id", "conversation", "prompt")
        )
        if section(self.body, "reasoning").get("mode") == "pro":
            inputs.allowance += _PRO_MODE
        for tool in tools:
            if tool.get("type", "function") not in _PLAIN_TOOLS:
                inputs.allowance += _BUILT_IN_TOOL
            if _runs_on_server(tool):
                self.use_server_tool(tool["type"])
        if section(self.body, "multi_agent").get("enabled"):
            self.use_server_tool("multi_agent")
        if self.body.get("prompt"):  # it can bring server tools that the request does not show
            self.use_server_tool("stored_prompt")

    def passes(self) -> list[Pass]:
        reach = self.input_bound + (self.cap or 0)
        edits = entries(self.body, "context_management")
        may_compact = any(reach >= whole_number(edit, "compact_threshold", 0) for edit in edits)
        if not (may_compact or self.inputs.asks_for_compaction):
            return [self.one_pass()]
        summary = self.longest_output(self.model)  # the cap does not govern it
        return [
            self.one_pass(),
            self.one_pass(reread=self.cap or 0, capped=0, output=summary),
            self.one_pass(reread=summary, capped=0),
        ]

    def reader(self) -> Reader:
        return ResponsesReader()


class Compaction(Responses):
    """It has no cap field, so it can write as much as the model can."""

    routes = ("responses/compact",)
    results = {}
    cap_fields = ()

    def passes(self) -> list[Pass]:
        return [self.one_pass(reread=_BUILT_IN_TOOL, capped=0, output=self.longest_output(self.model))]


def _gigabytes(container: Json) -> int:
    return int(str(container.get("memory_limit") or "1g").rstrip("g"))


def _runs_on_server(tool: Json) -> bool:
    kind = tool.get("type", "function")
    if kind == "shell":
        return bool(section(tool, "environment").get("type", "local") != "local")
    return kind not in _PLAIN_TOOLS + _CLIENT_TOOLS and tool.get("execution") != "client"
