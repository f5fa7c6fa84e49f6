"""Real traffic, replayed through guarded clients and priced a second time by genai-prices itself."""

import gzip
import json
import statistics
import time
from decimal import Decimal

import anthropic
import httpx2
import openai
import pytest
from genai_prices import Usage, calc_price

from budgetguard import Unbounded
from budgetguard.endpoints import classify
from budgetguard.endpoints.base import Site
from budgetguard.endpoints.counting import count_locally
from budgetguard.money import to_decimal
from budgetguard.pricing import Vendor
from tests.support import SHARED, D, needs_tiktoken, records

RECORDINGS = SHARED / "recorded" / "exchanges.jsonl.gz"
CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
pytestmark = pytest.mark.skipif(not RECORDINGS.exists(), reason="the recordings are not here")


def last_object(exchange):
    if not exchange["stream"]:
        return json.loads(exchange["response"])
    lines = [
        line[5:]
        for line in exchange["response"].splitlines()
        if line.startswith("data:") and "[DONE]" not in line
    ]
    return json.loads(lines[-1]).get("response", {})


def anthropic_cost(exchange):
    usage, total = exchange["usage"], 0
    searches = (usage.get("server_tool_use") or {}).get("web_search_requests", 0)
    for run in usage.get("iterations") or [usage]:
        read, written = run.get("cache_read_input_tokens") or 0, run.get("cache_creation_input_tokens") or 0
        counts = Usage(
            input_tokens=run["input_tokens"] + read + written,
            cache_read_tokens=read,
            cache_write_tokens=written,
            output_tokens=run["output_tokens"],
        )
        total += calc_price(
            counts, run.get("model") or exchange["model"], provider_id="anthropic"
        ).total_price
    return total + D("0.01") * searches


def openai_cost(exchange):
    usage, reply = exchange["usage"], last_object(exchange)
    inside = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    audio = inside.get("audio_tokens") or 0
    counts = Usage(
        input_tokens=usage.get("prompt_tokens", usage.get("input_tokens")) - audio,
        cache_read_tokens=inside.get("cached_tokens") or 0,
        cache_write_tokens=inside.get("cache_write_tokens") or 0,
        output_tokens=usage.get("completion_tokens", usage.get("output_tokens", 0)),
    )
    context = {"service_tier": reply.get("service_tier") or "default"}
    total = calc_price(counts, exchange["model"], provider_id="openai", price_context=context).total_price
    total += audio * (32 if exchange["model"].startswith("gpt-audio") else 40) / D(10**6)
    output = reply.get("output") or []
    searches = sum(
        i["type"] == "web_search_call" and i.get("action", {}).get("type", "search") == "search"
        for i in output
    )
    searches = reply.get("tool_usage", {}).get("web_search", {}).get("num_requests", searches)
    is_dear = "server_tool:web_search_preview" in exchange["tags"] and exchange["model"].startswith("gpt-4")
    total += searches * (D("0.025") if is_dear else D("0.01"))
    total += D("0.0025") * sum(item["type"] == "file_search_call" for item in output)
    return total + D("0.03") * any(item["type"] == "code_interpreter_call" for item in output)


def replay(guard):
    """Yields each exchange that was sent, or refused, with its error."""
    current = {}

    def answer(request):
        if request.url.path.endswith(("count_tokens", "input_tokens")):
            return httpx2.Response(404)
        kind = "text/event-stream" if current["stream"] else "application/json"
        return httpx2.Response(current["status"], text=current["response"], headers={"content-type": kind})

    options = {
        "api_key": "key",
        "max_retries": 0,
        "http_client": httpx2.Client(transport=httpx2.MockTransport(answer)),
    }
    clients = {
        "openai": guard.wrap(openai.OpenAI(base_url="http://127.0.0.1/", **options)),
        "anthropic": guard.wrap(anthropic.Anthropic(base_url="http://127.0.0.1/", **options)),
    }
    for line in gzip.decompress(RECORDINGS.read_bytes()).splitlines():
        current.update(exchange := json.loads(line))
        headers = {"anthropic-beta": exchange["beta"]} if exchange["beta"] else {}
        try:
            clients[exchange["provider"]].post(
                exchange["path"],
                body=exchange["request"],
                cast_to=httpx2.Response,
                options={"headers": headers},
            )
        except (openai.OpenAIError, anthropic.AnthropicError) as error:
            yield exchange, error
        else:
            yield exchange, None


def test_no_hold_is_low_and_each_settlement_is_exact(make_guard):
    guard = make_guard(ceilings={"*": "$5"})
    sent = []
    for exchange, error in replay(guard):
        if isinstance(error, Unbounded):  # only a model that does not exist
            assert exchange["status"] in (400, 404) and "No price is known" in str(error), exchange["id"]
        else:
            assert (error is None) == (exchange["status"] == 200), (exchange["id"], error)
            sent.append(exchange)

    ratios, inexact = [], {}
    for exchange, record in zip(sent, records(guard), strict=True):
        if exchange["status"] != 200:
            assert record.state == "released", exchange["id"]
        elif record.state != "settled" or record.assumed:
            assert record.amount > 0, exchange["id"]
            tags = {"zero_usage", "background", "server_tool:image_generation"}
            inexact[exchange["id"]] = exchange["usage"] is None or tags & set(exchange["tags"])
        else:
            cost = (anthropic_cost if exchange["provider"] == "anthropic" else openai_cost)(exchange)
            assert 0 <= to_decimal(record.amount) - cost < Decimal("1e-9"), (exchange["id"], record.details)
            assert record.hold >= record.amount > 0, exchange["id"]
            if record.basis == "bound":
                has_cap = any(exchange["request"].get(field) for field in CAP_FIELDS)
                ratios.append((record.hold / record.amount, has_cap))
    assert all(inexact.values()), inexact
    assert guard.audit().ok

    print(f"\n{len(sent)} sent, {len(inexact)} without an exact cost")
    for label, kinds in (("all", (True, False)), ("own cap", (True,)), ("forced cap", (False,))):
        cuts = statistics.quantiles(chosen := [r for r, has_cap in ratios if has_cap in kinds], n=20)
        print(
            f"hold over cost, {label} ({len(chosen)}): median {cuts[9]:.0f}, 95th percentile {cuts[18]:.0f}"
        )


@needs_tiktoken
def test_no_counted_input_is_below_the_real_one(guard):
    counted = 0
    for exchange in map(json.loads, gzip.decompress(RECORDINGS.read_bytes()).splitlines()):
        usage, route = exchange["usage"], exchange["path"].removeprefix("/v1/")
        if not usage or any(tag.startswith(("server_tool:", "iterations")) for tag in exchange["tags"]):
            continue
        site = Site(guard.config, guard.prices, Vendor(exchange["provider"]))
        request = classify("POST", route).endpoint(
            site, exchange["request"], json.dumps(exchange["request"]).encode()
        )
        if tokens := count_locally(request, time.monotonic() + 20):
            fields = (
                "prompt_tokens",
                "input_tokens",
                "cache_read_input_tokens",
                "cache_creation_input_tokens",
            )
            assert tokens + request.inputs.audio_tokens >= sum(usage.get(f) or 0 for f in fields), exchange[
                "id"
            ]
            counted += 1
    assert counted > 800


def test_without_ceilings_only_server_tools_are_refused(guard):
    for exchange, error in replay(guard):
        if exchange["status"] == 200:
            needs_ceiling = any(tag.startswith("server_tool:") for tag in exchange["tags"])
            assert isinstance(error, Unbounded) == needs_ceiling, (exchange["id"], error)
