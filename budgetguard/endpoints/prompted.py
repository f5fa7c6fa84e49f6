"""What the endpoints that take a prompt and write text have in common."""

import re
from functools import cached_property
from typing import Any, ClassVar

from budgetguard.endpoints.base import LEAST_OUTPUT, Endpoint, Json, entries, whole_number
from budgetguard.endpoints.inputs import Inputs, growth_when_normalised
from budgetguard.errors import LimitExceeded
from budgetguard.pricing import STANDARD, Model, Pass

_WORTH_COUNTING = 2000  # tokens; below this, counting saves less than it costs
_IMAGE_IN_WINDOW = 1500
_SLOW_BYTES = 1_000_000
_TOOL_VARIANT = re.compile(r"(_tool_(bm25|regex)|_toolset|_preview)?(_\d{8}|_\d{4}_\d\d_\d\d)?$")


def with_margin(tokens: int) -> int:
    return tokens + tokens // 25 + 32


def without_margin(tokens: int) -> int:
    return tokens * 25 // 26


class Prompted(Endpoint):
    model: Model
    prompt_fields: ClassVar[tuple[str, ...]]
    cap_fields: ClassVar[tuple[str, ...]] = ()
    smallest_cap: ClassVar[int] = 1
    count_route: ClassVar[str | None] = None
    count_fields: ClassVar[tuple[str, ...]] = ()

    counted: int | None = None  # input tokens, once they have been counted properly
    known_tier: str | None = None

    # The output cap

    def prepare(self, most_output: int | None) -> None:
        config = self.site.config
        self.bound_is_slow = len(self.raw) > _SLOW_BYTES
        asked = [
            whole_number(self.body, field, 0) for field in self.cap_fields if self.body.get(field) is not None
        ]
        if config.mode == "shadow":
            self.cap = min(asked, default=self.model.max_output or config.default_output_tokens)
        elif self.cap_fields:
            # Some servers read a cap of zero as none at all.
            cap = min((cap for cap in asked if cap or self.smallest_cap == 0), default=None)
            if cap is None:
                cap, self.cap_source = self.default_cap(), "default_output_tokens"
            for ceiling in (config.max_output_tokens, most_output):
                if ceiling is not None and ceiling < cap:
                    cap, self.cap_source = ceiling, "max_output_tokens"
            if self.cap_source == "max_output_tokens" and cap <= self.thinking:
                raise LimitExceeded(
                    f"max_output_tokens = {cap} leaves nothing beside the thinking budget of {self.thinking}",
                    limit="max_output_tokens",
                    remedy="raise the one or lower the other",
                )
            self.set_cap(cap)

    def default_cap(self) -> int:
        largest = self.model.max_output or self.model.context_window // 2
        return min(self.site.config.default_output_tokens + self.thinking, largest)

    def cap_field(self) -> str:
        return self.cap_fields[0]

    def set_cap(self, cap: int) -> None:
        """Exactly one cap goes on the wire, in the caller's own field if they used one."""
        self.cap, own = (
            max(cap, self.smallest_cap),
            [f for f in self.cap_fields if self.body.get(f) is not None],
        )
        field = own[0] if len(own) == 1 else self.cap_field()
        for other in self.cap_fields:
            if other != field and other in self.body:
                del self.body[other]
                self.is_rewritten = True
        self.edit(field, self.cap)

    # The input bound

    @cached_property
    def inputs(self) -> Inputs:
        inputs = Inputs(self.model)
        inputs.note_caching(self.body)
        for field in self.prompt_fields:
            inputs.add(self.body.get(field))
        tools = entries(self.body, "tools") + [tool for tool in inputs.tools if isinstance(tool, dict)]
        inputs.allowance += self.model.template_tokens * (2 if tools else 1)
        for tool in tools:
            inputs.note_caching(tool)
        self.survey(inputs, tools)
        return inputs

    def survey(self, inputs: Inputs, tools: list[Json]) -> None:
        """Add what this API's own fields and tools bring in."""

    def use_server_tool(self, kind: Any) -> None:
        name = _TOOL_VARIANT.sub("", str(kind)[:64], count=1)
        self.tools.append(name)
        self.need_ceiling(name)

    @cached_property
    def _text_bound(self) -> int:
        growth = 0 if self.model.is_openai else growth_when_normalised(self.raw)
        return len(self.raw) - self.inputs.media_bytes + self.inputs.allowance + growth

    @cached_property
    def quick_bound(self) -> int:
        return self._bound(self.model.image_weight)

    @property
    def bound_if_uncountable(self) -> int:
        """Hidden input is then taken for text, or a small budget could send none to some models."""
        return self._bound(self.model.image_weight if self.inputs.pdfs else 1)

    def _bound(self, window_weight: int) -> int:
        inputs, tokens = self.inputs, self._text_bound
        if inputs.is_hidden or inputs.pdfs:
            tokens = max(tokens, self.context_window() * window_weight)
        return tokens + inputs.image_tokens  # which some models bill above what they take of the window

    def context_window(self) -> int:
        return self.model.context_window

    @property
    def input_bound(self) -> int:
        return min(self.quick_bound, self.counted or self.quick_bound)

    @property
    def is_worth_counting(self) -> bool:
        return self.counted is None and self.quick_bound > _WORTH_COUNTING

    @property
    def needs_counting(self) -> bool:
        """Whether the quick bound would reprice the request, or leave our cap no room in the window."""
        thresholds = self.model.thresholds
        return self.is_worth_counting and (
            (bool(thresholds) and self.quick_bound > thresholds[0]) or self._may_crowd_window()
        )

    def fit_cap_to_window(self) -> None:
        """Prompt and cap together may not pass the context window, or the provider rejects the request.

        Only a real count can say so: a mere bound would shorten answers that have room.
        """
        if self.input_bound < self.quick_bound and self._may_crowd_window():
            inputs = self.inputs
            text = without_margin(self.input_bound - inputs.image_tokens)
            room = self.context_window() - text - inputs.images * _IMAGE_IN_WINDOW
            if LEAST_OUTPUT <= room < (self.cap or 0):
                self.set_cap(room)

    def _may_crowd_window(self) -> bool:
        if self.cap_source != "default_output_tokens" or self.inputs.is_hidden or self.inputs.pdfs:
            return False
        is_near = self.quick_bound - self.inputs.image_tokens + (self.cap or 0) > self.context_window()
        return is_near and b'"encrypted_content"' not in self.raw  # which counts as its bytes

    # The dearest rate

    def tiers(self) -> tuple[str, ...]:
        """An absent tier means the project's setting, which may be the fast one."""
        tier = self.known_tier or self.body.get("service_tier")
        if tier in (None, "auto"):
            tier = self.site.config.service_tier
        if tier in (None, "auto"):
            return (STANDARD, *filter(self.model.offers, ("priority", "fast")))
        return (str(tier),) if self.known_tier else (STANDARD, str(tier))

    def input_units(self) -> tuple[str, ...]:
        lifetimes = self.inputs.cache_lifetimes
        longer = (f"cache_write_{ttl}" for ttl in ("1h", "12h") if ttl in lifetimes)
        return ("input", "cache_write", *longer, *["input_audio"] * self.inputs.has_hidden_audio)

    def is_regional(self) -> bool:
        return self.site.vendor.regional

    def one_pass(
        self, model: Model | None = None, *, reread: int = 0, capped: int = 1, output: int = 0
    ) -> Pass:
        """A run over the prompt, and over `reread` tokens that earlier runs added to it."""
        return Pass(
            model or self.model,
            self.input_bound + reread,
            capped,
            output,
            {"input_audio": self.inputs.audio_tokens} if self.inputs.audio_tokens else {},
            ("batch",) if self.site.in_batch else self.tiers(),
            self.is_regional(),
            self.input_units(),
        )

    def passes(self) -> list[Pass]:
        return [self.one_pass()]

    def longest_output(self, model: Model) -> int:
        return model.max_output or model.context_window
