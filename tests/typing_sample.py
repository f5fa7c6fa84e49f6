"""User code that must pass strict mypy. It is checked, not run."""

from decimal import Decimal
from typing import assert_type

import anthropic
import openai
import tenacity
from openai.types.chat import ChatCompletion

import budgetguard
from budgetguard import AsyncAnthropic, OpenAI
from budgetguard import openai as guarded_openai

assert_type(OpenAI(), openai.OpenAI)
assert_type(guarded_openai.OpenAI(), openai.OpenAI)
assert_type(AsyncAnthropic(), anthropic.AsyncAnthropic)
assert_type(budgetguard.wrap(anthropic.Anthropic(), tenant="acme"), anthropic.Anthropic)
assert_type(OpenAI().chat.completions.create(model="gpt-4o", messages=[]), ChatCompletion)
assert_type(budgetguard.reserve("key", "$1").submit().settle(1), budgetguard.Operation)

with budgetguard.task("report", cap="$2", max_steps=3) as job:
    assert_type(job.balance().available, Decimal | None)

budgetguard.task(max_step=3)  # type: ignore[call-arg]


@tenacity.retry(retry=budgetguard.retry_unless_refused)
@budgetguard.paid("$1")
async def search(query: str) -> list[str]:
    return [query]


async def main() -> None:
    async with budgetguard.task():
        assert_type(await search("x"), list[str])
