"""Azure, Bedrock, Vertex and Foundry through `wrap`, and the two ways to guard without it."""

import asyncio
import re
from unittest import mock

import anthropic
import openai
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import budgetguard
from budgetguard import BudgetExceeded, ConfigError, Unbounded
from budgetguard.clients import sdks
from budgetguard.testing import FakeProvider, Reply
from tests.support import chat, message, records, states, used

BEDROCK_MODEL = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
VERTEX_MODEL = "claude-haiku-4-5@20251001"


@pytest.fixture
def provider():
    with FakeProvider(
        rates={BEDROCK_MODEL: ("1.1", "5.5"), VERTEX_MODEL: ("1.1", "5.5"), "prod": ("2.5", "10")}
    ) as fake:
        yield fake


def cloud_client(cloud, url, prefix=""):
    kind = getattr(openai if cloud == "AzureOpenAI" else anthropic, prefix + cloud)
    options = {
        "AzureOpenAI": {"azure_endpoint": url, "api_key": "key", "api_version": "1"},
        "AnthropicBedrock": {
            "base_url": url,
            "aws_access_key": "id",
            "aws_secret_key": "secret",
            "aws_region": "us-east-1",
        },
        "AnthropicVertex": {
            "base_url": f"{url}/v1",
            "access_token": "token",
            "project_id": "p",
            "region": "us-east5",
        },
        "AnthropicFoundry": {"base_url": f"{url}/anthropic", "api_key": "key"},
    }
    return kind(**options[cloud])


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("prefix", ["", "Async"])
@pytest.mark.parametrize(
    ("cloud", "model", "vendor"),
    [
        ("AzureOpenAI", "prod", "azure"),
        ("AnthropicBedrock", BEDROCK_MODEL, "aws"),
        ("AnthropicVertex", VERTEX_MODEL, "google"),
        ("AnthropicFoundry", "claude-haiku-4-5", "azure"),
    ],
)
def test_a_cloud_client_is_metered_at_its_own_prices(
    make_guard, provider, cloud, model, vendor, prefix, stream
):
    guard, bare = (
        make_guard(prices={"prod": {"same_as": "gpt-4o"}}),
        cloud_client(cloud, provider.url, prefix),
    )
    client = guard.wrap(bare).with_options(max_retries=0)

    async def call():
        result = (chat if cloud == "AzureOpenAI" else message)(client, model=model, stream=stream)
        result = await result if prefix else result
        return ([event async for event in result] if prefix else list(result)) if stream else result

    assert asyncio.run(call())
    assert type(client) is type(bare)
    assert used(guard.balance()) == (provider.bill, 0, 0)
    assert records(guard)[0].provider == vendor


def test_an_azure_deployment_is_priced_by_its_own_name_not_the_bodys(guard, provider):
    client = openai.AzureOpenAI(
        azure_endpoint=provider.url, azure_deployment="prod", api_key="key", api_version="1"
    )
    with pytest.raises(Unbounded, match=r'prices\."prod"'):
        chat(guard.wrap(client), model="gpt-4o-mini")


def test_bedrocks_signature_covers_the_capped_body_which_is_never_lowered(make_guard, provider):
    guard = make_guard(max_output_tokens=400)
    client = guard.wrap(cloud_client("AnthropicBedrock", provider.url))
    message(client, model=BEDROCK_MODEL, max_tokens=9000)
    [seen] = provider.requests
    names, signature = re.search(
        r"SignedHeaders=(\S+), Signature=(\w+)", seen.headers["authorization"]
    ).groups()
    request = AWSRequest(
        "POST", provider.url + seen.path, {n: seen.headers[n] for n in names.split(";")}, seen.content
    )
    request.context["timestamp"] = seen.headers["x-amz-date"]
    signer = SigV4Auth(Credentials("id", "secret"), "bedrock", "us-east-1")
    assert (
        signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        == signature
    )
    assert seen.body["max_tokens"] == 400
    with guard.task(cap="$0.002"), pytest.raises(BudgetExceeded):
        message(client, model=BEDROCK_MODEL)
    assert len(provider.requests) == 1


@pytest.fixture
def module_settings(provider, monkeypatch):
    for name, value in {
        "api_key": "key",
        "base_url": f"{provider.url}/v1/",
        "api_type": None,
        "_client": None,
        "http_client": None,
    }.items():
        monkeypatch.setattr(openai, name, value)


def test_install_guards_later_clients_once_and_can_be_undone(guard, provider, module_settings):
    earlier = openai.OpenAI(**provider.openai)
    chat(openai)
    guard.install()
    guard.install()
    try:
        chat(earlier)
        assert states(guard) == []
        chat(openai.OpenAI(**provider.openai).with_options(timeout=5))
        chat(guard.wrap(openai.OpenAI(**provider.openai), tenant="acme").copy())
        asyncio.run(message(anthropic.AsyncAnthropic(**provider.anthropic)))
        message(cloud_client("AnthropicBedrock", provider.url), model=BEDROCK_MODEL)
        chat(openai)
        openai.http_client = openai.DefaultHttpxClient()
        chat(openai)
    finally:
        guard.uninstall()
    chat(openai.OpenAI(**provider.openai))
    chat(openai)
    assert [record.tenant for record in records(guard)] == [None, "acme", None, None, None, None]


def test_the_module_stand_ins(provider, module_settings):
    from budgetguard import anthropic as guarded_anthropic
    from budgetguard import openai as guarded_openai

    assert guarded_openai.RateLimitError is openai.RateLimitError
    assert guarded_anthropic.types.Message is anthropic.types.Message
    chat(guarded_openai.OpenAI(**provider.openai), model="gpt-4o")
    message(guarded_anthropic.Anthropic(**provider.anthropic), model="claude-haiku-4-5")
    chat(guarded_openai, model="gpt-4o")
    guarded_openai.api_key = "another-key"
    chat(guarded_openai, model="gpt-4o")
    assert provider.requests[-1].headers["authorization"] == "Bearer another-key"
    with mock.patch.object(guarded_openai, "OpenAI"), mock.patch.object(guarded_openai, "api_key", "patched"):
        assert isinstance(openai.OpenAI, type) and openai.api_key == "patched"
    assert openai.api_key == "another-key"
    chat(openai, model="gpt-4o")  # the real module stays bare
    assert budgetguard.audit().operations == 4


def test_an_sdk_that_is_too_old_or_has_moved_its_seam_is_refused(guard, provider, monkeypatch):
    client = anthropic.Anthropic(**provider.anthropic)
    monkeypatch.setattr(
        anthropic.Anthropic, "copy", lambda self: anthropic.Anthropic.__new__(anthropic.Anthropic)
    )
    with pytest.raises(ConfigError, match="elsewhere"):
        guard.wrap(client)
    monkeypatch.setattr(anthropic, "__version__", "0.99.1")
    monkeypatch.setattr(sdks, "_named", sdks.Sdk)
    with pytest.raises(ConfigError, match=r"0\.99\.1 is too old"):
        guard.wrap(client)


def test_azure_behind_a_path_prefix_finds_its_routes(guard, provider):
    options = {"azure_endpoint": f"{provider.url}/team", "azure_deployment": "gpt-4o", "api_version": "1"}
    client = guard.wrap(openai.AzureOpenAI(**options, api_key="key"))
    provider.reply = Reply(content={"usage": {"input_tokens": 1, "output_tokens": 1}})
    client.responses.create(model="gpt-4o", input="hi")
    chat(client)
    client.files.create(file=b"x", purpose="user_data")
    assert states(guard) == ["settled"] * 2
