"""The examples and every code sample in the docs run, against the fake provider."""

import importlib
import os
import re
import subprocess
import sys
import tomllib

import pytest
from fastapi.testclient import TestClient

import budgetguard
from budgetguard.config import load_config
from budgetguard.testing import Reply
from tests.support import HAS_VOCABULARIES, ROOT, D, require

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def environment(provider, monkeypatch, tmp_path):
    for vendor in ("openai", "anthropic"):
        for setting, value in getattr(provider, vendor).items():
            monkeypatch.setenv(f"{vendor}_{setting}".upper(), value)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    (tmp_path / "budgetguard.toml").write_text(f"tiktoken = {str(HAS_VOCABULARIES).lower()}\n")


def python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(("name", "cap"), [("quickstart", "0.001"), ("workers", "0.005")])
def test_an_example_spends_up_to_its_cap(provider, name, cap):
    output = python(ROOT / "examples" / f"{name}.py")
    assert output.splitlines()[-1] == f"spent {provider.bill.normalize()} of {cap}"
    assert D(cap) * D("0.7") < provider.bill <= D(cap)


def test_the_local_server_example_equals_the_servers_usage(provider):
    output = python(ROOT / "examples" / "local_server.py", provider.url, "fake-model")
    assert "messages  streamed" in output and "cannot cover" in output
    assert f"reported ${provider.bill.normalize()}" in output and output.endswith(": equal\n")


def test_the_web_app_turns_refusals_into_replies(provider, monkeypatch, tmp_path):
    with (tmp_path / "budgetguard.toml").open("a") as config:
        config.write('[tenants."*"]\ndaily = "$0.001"')
    monkeypatch.setenv("API_KEYS", '{"k1": "acme", "k2": "globex"}')
    with TestClient(importlib.import_module("examples.fastapi_app").app) as web:

        def post(path, key):
            return web.post(
                path, json={"question": "hi", "tenant": "globex"}, headers={"authorization": f"Bearer {key}"}
            )

        assert post("/ask", "wrong").status_code == 401
        assert "Hello" in post("/ask", "k1").json()["answer"]
        assert "Hello" in post("/stream", "k1").text
        provider.script(Reply(output_tokens=10**6))
        assert post("/stream", "k1").text.endswith("event: refused\ndata: BudgetExceeded\n\n")
        assert 402 in [post("/ask", "k1").status_code for _ in range(9)]
        for path in ("/ask", "/stream"):
            reply = post(path, "k1")
            assert (reply.status_code, reply.json()) == (402, {"error": "BudgetExceeded"})
            assert 0 < int(reply.headers["retry-after"]) <= 86401
        assert budgetguard.balance(tenant="acme").spent == provider.bill
        assert post("/ask", "k2").status_code == 200


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples(page, "python")], ids=lambda page: page.name
)
def test_a_pages_python_runs_in_order(page, tmp_path):
    if page.name == "frameworks.md":
        require(importlib.util.find_spec("langchain_openai"), "the frameworks group")
    (script := tmp_path / "page.py").write_text("\n".join(samples(page, "python")), "utf-8")
    python(script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_configurations_load_and_its_links_lead_somewhere(page):
    for sample in samples(page, "toml"):
        load_config(tomllib.loads(sample))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
