"""Each framework's real package, with a tool call: metered to the provider's bill, and stopped by a cap."""

import asyncio
import importlib.util

import anthropic
import openai
import pydantic
import pytest

import budgetguard
from budgetguard.testing import Reply
from tests.support import HI, outcome, require, states, used

GPT, CLAUDE = "gpt-4o-mini", "claude-haiku-4-5"


class City(pydantic.BaseModel):
    name: str


def weather(name: str) -> str:
    """Tell the weather in a city."""
    return "rain"


def langchain(sdk, how, wrap):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    if sdk is anthropic:
        clients = (
            {"client": wrap(sdk.Anthropic(timeout=30)), "async_client": wrap(sdk.AsyncAnthropic(timeout=30))}
            if wrap
            else {}
        )
        model = ChatAnthropic(model=CLAUDE, timeout=30, **clients)
    elif wrap:
        root, async_root = wrap(sdk.OpenAI()), wrap(sdk.AsyncOpenAI())
        model = ChatOpenAI(
            model=GPT,
            root_client=root,
            client=root.chat.completions,
            root_async_client=async_root,
            async_client=async_root.chat.completions,
        )
    else:
        model = ChatOpenAI(model=GPT)
    model = model.bind_tools([weather])
    if how == "streamed":
        first, *rest = model.stream("hi")
        return sum(rest, first).tool_calls
    return (model.invoke("hi") if how == "sync" else asyncio.run(model.ainvoke("hi"))).tool_calls


def agents(sdk, how, wrap):
    import agents

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel(GPT, wrap(sdk.AsyncOpenAI())) if wrap else GPT
    agent = agents.Agent("assistant", model=model, tools=[agents.function_tool(weather)])

    async def streamed():
        return [event async for event in agents.Runner.run_streamed(agent, "hi").stream_events()]

    if how == "sync":
        return agents.Runner.run_sync(agent, "hi")
    return asyncio.run(streamed() if how == "streamed" else agents.Runner.run(agent, "hi"))


def pydantic_ai(sdk, how, wrap):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if not wrap:
        model = f"openai:{GPT}" if sdk is openai else f"anthropic:{CLAUDE}"
    elif sdk is openai:
        model = OpenAIResponsesModel(GPT, provider=OpenAIProvider(openai_client=wrap(sdk.AsyncOpenAI())))
    else:
        model = AnthropicModel(
            CLAUDE, provider=AnthropicProvider(anthropic_client=wrap(sdk.AsyncAnthropic()))
        )
    agent = Agent(model, tools=[weather])

    async def streamed():
        async with agent.run_stream("hi") as run:
            return await run.get_output()

    return (
        agent.run_sync("hi")
        if how == "sync"
        else asyncio.run(streamed() if how == "streamed" else agent.run("hi"))
    )


def instructor(sdk, how, wrap):
    import instructor

    model, kind = (GPT, "OpenAI") if sdk is openai else (CLAUDE, "Anthropic")
    if wrap:
        client = getattr(instructor, f"from_{sdk.__name__}")(
            wrap(getattr(sdk, "Async" * (how == "async") + kind)())
        )
    else:
        client = instructor.from_provider(f"{sdk.__name__}/{model}", async_client=how == "async")
    request = {"model": model, "messages": HI, "response_model": City, "max_tokens": 500}
    if how == "streamed":
        return list(client.create_partial(**request))
    return client.create(**request) if how == "sync" else asyncio.run(client.create(**request))


def refusal_in(error):
    while error is not None and not isinstance(error, budgetguard.Refused):
        error = getattr(error, "__cause__", None)
    return error


@pytest.mark.parametrize("guarded_by", ["wrap", "install"])
@pytest.mark.parametrize("how", ["sync", "async", "streamed"])
@pytest.mark.parametrize(
    ("run", "sdk"),
    [
        (run, sdk)
        for run in (langchain, agents, pydantic_ai, instructor)
        for sdk in (openai, anthropic)
        if (run, sdk) != (agents, anthropic)
    ],
    ids=lambda value: value.__name__,
)
def test_a_framework_is_metered_and_stopped(guard, provider, monkeypatch, request, run, sdk, how, guarded_by):
    package = {langchain: "langchain_openai"}.get(run, run.__name__)
    require(importlib.util.find_spec(package), f"{package} (the frameworks group)")
    provider.reply = Reply(tool_arguments={"name": "Oslo"})
    for vendor in ("openai", "anthropic"):
        for setting, value in getattr(provider, vendor).items():
            monkeypatch.setenv(f"{vendor}_{setting}".upper(), value)
    if guarded_by == "install":
        guard.install()
        request.addfinalizer(guard.uninstall)
    wrap = guard.wrap if guarded_by == "wrap" else None

    with guard.task(cap="$1") as job:
        assert run(sdk, how, wrap)
    calls = 2 if run in (agents, pydantic_ai) else 1
    assert states(guard) == ["settled"] * calls
    assert used(job.balance()) == (provider.bill, 0, 0)
    with guard.task(cap=0):
        assert isinstance(refusal_in(outcome(run, sdk, how, wrap)), budgetguard.BudgetExceeded)
    assert len(provider.requests) == calls
