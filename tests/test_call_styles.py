"""Every way to call either SDK gives what the bare SDK gives, and is settled once."""

import asyncio
import contextlib
import inspect
import subprocess
import sys

import anthropic
import httpx2
import openai
import pydantic
import pytest

import budgetguard
from budgetguard.testing import FakeProvider, Reply
from tests.support import HI, ROOT, chat, message, states, used

CHAT = {"model": "fake-model", "messages": HI}
RESPONSE = {"model": "fake-model", "input": "hi"}
MESSAGE = {**CHAT, "max_tokens": 500}


class City(pydantic.BaseModel):
    name: str


async def got(value):
    return await value if inspect.isawaitable(value) else value


async def listed(stream):
    stream = await got(stream)
    return [item async for item in stream] if hasattr(stream, "__aiter__") else list(stream)


@contextlib.asynccontextmanager
async def entered(manager):
    async with contextlib.AsyncExitStack() as stack:
        is_async = hasattr(manager, "__aenter__")
        yield await stack.enter_async_context(manager) if is_async else stack.enter_context(manager)


async def by_next(stream):
    stream, items = await got(stream), []
    while item := await anext(stream, None) if hasattr(stream, "__anext__") else next(stream, None):
        items.append(item)
    return items


async def by_with(stream):
    async with entered(await got(stream)) as opened:
        return await listed(opened)


async def final(manager, method):
    async with entered(manager) as stream:
        return [len(await listed(stream)), await got(getattr(stream, method)())]


async def raw(call):
    response = await got(call)
    parsed = await got(response.parse())
    headers = dict(response.headers)
    return [type(response), headers, await listed(parsed) if hasattr(parsed, "response") else parsed]


async def streaming_response(manager, method):
    async with entered(manager) as response:
        return await (raw(response) if method == "parse" else listed(response.iter_lines()))


def styles_of(resource, request):
    return {
        "plain": lambda c: got(resource(c).create(**request)),
        "for": lambda c: listed(resource(c).create(**request, stream=True)),
        "next": lambda c: by_next(resource(c).create(**request, stream=True)),
        "with": lambda c: by_with(resource(c).create(**request, stream=True)),
        "raw": lambda c: raw(resource(c).with_raw_response.create(**request)),
        "raw stream": lambda c: raw(resource(c).with_raw_response.create(**request, stream=True)),
        "streaming": lambda c: streaming_response(
            resource(c).with_streaming_response.create(**request), "parse"
        ),
        "lines": lambda c: streaming_response(
            resource(c).with_streaming_response.create(**request, stream=True), "lines"
        ),
        "with_options": lambda c: got(resource(c.with_options(timeout=9).copy()).create(**request)),
    }


STYLES = {
    (sdk, f"{api} {name}"): style
    for sdk, api, resource, request in [
        (openai, "chat", lambda c: c.chat.completions, CHAT),
        (openai, "responses", lambda c: c.responses, RESPONSE),
        (
            openai,
            "completions",
            lambda c: c.completions,
            {"model": "fake-model", "prompt": "hi", "max_tokens": 200},
        ),
        (anthropic, "messages", lambda c: c.messages, MESSAGE),
        (anthropic, "beta", lambda c: c.beta.messages, MESSAGE),
    ]
    for name, style in styles_of(resource, request).items()
} | {
    (openai, "embeddings"): lambda c: got(c.embeddings.create(model="text-embedding-3-small", input="hi")),
    (openai, "chat parse"): lambda c: got(c.chat.completions.parse(**CHAT, response_format=City)),
    (openai, "responses parse"): lambda c: got(c.responses.parse(**RESPONSE, text_format=City)),
    (openai, "beta responses"): lambda c: got(c.beta.responses.create(**RESPONSE)),
    (openai, "chat helper"): lambda c: final(c.chat.completions.stream(**CHAT), "get_final_completion"),
    (openai, "responses helper"): lambda c: final(c.responses.stream(**RESPONSE), "get_final_response"),
    (openai, "post"): lambda c: got(c.post("/chat/completions", body=CHAT, cast_to=object)),
    (openai, "post a stream"): lambda c: got(
        c.post("/chat/completions", body={**CHAT, "stream": True}, cast_to=str)
    ),
    (anthropic, "parse"): lambda c: got(c.messages.parse(**MESSAGE, output_format=City)),
    (anthropic, "helper"): lambda c: final(c.messages.stream(**MESSAGE), "get_final_message"),
    (anthropic, "beta helper"): lambda c: final(c.beta.messages.stream(**MESSAGE), "get_final_message"),
    (anthropic, "post"): lambda c: got(c.post("/v1/messages", body=MESSAGE, cast_to=object)),
}


@pytest.fixture(scope="module")
def shared_tls():
    return httpx2.create_ssl_context()  # loading certificates is most of the cost of a client


def client_of(sdk, is_async, provider, tls):
    kind = getattr(sdk, "Async" * is_async + ("OpenAI" if sdk is openai else "Anthropic"))
    http = (sdk.DefaultAsyncHttpxClient if is_async else sdk.DefaultHttpxClient)(verify=tls)
    return kind(**getattr(provider, sdk.__name__), http_client=http)


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(("sdk", "name"), STYLES, ids=lambda value: getattr(value, "__name__", value))
def test_the_caller_sees_what_the_bare_sdk_gives(guard, sdk, name, is_async, shared_tls):
    seen = []
    for wrap in (lambda client: client, guard.wrap):
        with FakeProvider(Reply(text='{"name": "Oslo"}')) as provider:
            seen.append(asyncio.run(STYLES[sdk, name](wrap(client_of(sdk, is_async, provider, shared_tls)))))
    assert repr(seen[1]) == repr(seen[0])
    assert states(guard) == ["settled"]
    assert used(guard.balance()) == (provider.bill, 0, 0)
    assert provider.bill > 0


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("sdk", [openai, anthropic], ids=["openai", "anthropic"])
def test_each_turn_of_a_tool_runner_is_metered(guard, provider, sdk, is_async, shared_tls):
    provider.reply, asked = Reply(tool_arguments={"name": "Oslo"}), []

    def weather(name: str) -> str:
        """Tell the weather."""
        asked.append(name)
        return "rain"

    async def async_weather(name: str) -> str:
        """Tell the weather."""
        return weather(name)

    client = guard.wrap(client_of(sdk, is_async, provider, shared_tls))
    if sdk is anthropic:
        tool = anthropic.beta_async_tool(async_weather) if is_async else anthropic.beta_tool(weather)
        run = client.beta.messages.tool_runner(**MESSAGE, tools=[tool]).until_done()
    else:
        runners = pytest.importorskip("openai.lib.responses_tool_runner")
        prefix, execute = "Async" * is_async, async_weather if is_async else weather
        schema = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}
        tool = getattr(runners, f"{prefix}RegisteredFunction")(schema, lambda call: execute(**call))
        run = getattr(runners, f"{prefix}ResponsesToolRunner")(functions=[tool]).run(client, RESPONSE)
    asyncio.run(got(run))
    assert asked == ["Oslo"]
    assert states(guard) == ["settled"] * 2
    assert guard.balance().spent == provider.bill


@pytest.mark.parametrize(
    "name", ["OpenAI", "AsyncOpenAI", "AzureOpenAI", "AsyncAzureOpenAI", "Anthropic", "AsyncAnthropic"]
)
def test_a_drop_in_class_makes_the_sdks_own_class(name, provider):
    real = getattr(anthropic if "Anthropic" in name else openai, name)
    options = (
        {"api_version": "1", "azure_endpoint": provider.url}
        if "Azure" in name
        else {"base_url": provider.url}
    )
    client = getattr(budgetguard, name)(api_key="key", **options)
    assert type(client) is real
    assert isinstance(client, getattr(budgetguard, name))
    with budgetguard.task(cap=0), pytest.raises(budgetguard.BudgetExceeded):
        asyncio.run(
            got(
                message(client, model="claude-haiku-4-5")
                if "Anthropic" in name
                else chat(client, model="gpt-4o")
            )
        )
    assert provider.requests == []


def test_an_apps_subclass_of_a_drop_in_class_is_guarded(provider):
    class Ours(budgetguard.OpenAI):
        pass

    client = Ours(**provider.openai)
    chat(client.with_options(timeout=5), model="gpt-4o")
    assert type(client) is Ours
    assert not isinstance(openai.OpenAI(**provider.openai), Ours)
    assert budgetguard.balance().spent == provider.bill > 0


def test_wrapping_leaves_the_original_alone_and_never_charges_twice(guard, provider):
    bare = openai.OpenAI(**provider.openai)
    twice = guard.wrap(guard.wrap(bare))
    chat(bare)
    assert states(guard) == []
    chat(twice)
    chat(twice.copy(http_client=openai.DefaultHttpxClient()))
    assert states(guard) == ["settled"] * 2


def test_a_legacy_httpx_client_works(guard, gpt, provider):
    httpx = pytest.importorskip("httpx")
    client = gpt(guard, http_client=httpx.Client())
    assert len(list(chat(client, stream=True))) == 6
    with guard.task(cap="$0.004"):  # so the request is rebuilt with a lower cap
        chat(client)
    assert guard.balance().spent == provider.bill


def test_wrap_names_what_it_cannot_guard(guard, provider):
    with pytest.raises(budgetguard.ConfigError, match="not str"):
        guard.wrap("client")


def test_importing_the_package_loads_no_sdk_and_no_database():
    check = (
        "import sys, budgetguard; print({'openai', 'anthropic', 'sqlalchemy', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], cwd=ROOT, text=True).strip() == "set()"


def test_user_code_keeps_its_types_under_strict_mypy():
    command = [sys.executable, "-m", "mypy", "--strict", "tests/typing_sample.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
