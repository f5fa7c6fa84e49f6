import json
import os
import re
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import typer

from budgetguard.cli import app
from budgetguard.config import load_config
from tests.commands import Command, run, start
from tests.support import ROOT

NEED_A_LEDGER = [
    *("status", "report", "export", "tree", "trace x", "caps", "caps history", "queue", "approvals", "audit"),
    *("dashboard --port 0", "compare x.csv", "import x.csv", "caps set 5", "caps clear", "stop", "resume"),
    *(
        "cancel x",
        "reconcile",
        "prune --before 9d --yes",
        "approvals grant x --by a",
        "approvals deny x --by a",
    ),
    *(f"queue {verb} x --by a --reason b" for verb in ("settle", "release", "accept")),
]


@pytest.fixture
def cli(ledger):
    return Command(ledger)


@pytest.mark.parametrize("command", NEED_A_LEDGER)
def test_a_mistyped_ledger_is_one_line_and_is_not_created(command, tmp_path):
    Path("x.csv").write_text("date,amount\n2026-01-05,1\n")
    assert "There is no ledger at" in Command("typo/ledger.db").error(*command.split())
    assert [path.name for path in tmp_path.iterdir()] == ["x.csv"]


def test_an_empty_database_is_left_empty_until_it_is_migrated(both_databases, cli):
    for command in ("status", "stop", "status"):
        assert "budgetguard migrate" in cli.error(command)
    assert "s3cret" not in cli("migrate") + cli("doctor") + cli("status", "--json")
    for command in ("report", "tree", "caps", "caps history", "queue", "approvals", "audit", "export"):
        assert cli(*command.split())


def test_a_typo_in_the_configuration_is_one_line(cli):
    Path("budgetguard.toml").write_text('[service]\ndayly = "$5"\n')
    for command in ("status", "doctor", "migrate"):
        assert "did you mean daily?" in cli.error(command)


def test_a_file_that_is_no_ledger_is_one_line(cli):
    Path(cli.ledger).write_text("not a database, but long enough to be read as one" * 40)
    assert "not a database" in cli.error("status")


def test_every_command_has_json_and_help():
    def leaves(command):
        children = getattr(command, "commands", {})
        return [leaf for child in children.values() for leaf in leaves(child)] or [command]

    ours = [c for c in leaves(typer.main.get_command(app)) if not c.callback.__module__.endswith(".memory")]
    assert len(ours) > 25
    assert [c.name for c in ours if not (c.help and any("--json" in p.opts for p in c.params))] == []


def test_help_and_status_import_no_more_than_they_need(cli):
    cli("migrate")
    program = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import budgetguard.__main__"

    def imported(*arguments):
        command, environment = [sys.executable, "-c", program, *arguments], {**os.environ, "PYTHONPATH": ROOT}
        return set(subprocess.check_output(command, env=environment, text=True).split())

    heavy = {"openai", "anthropic", "alembic", "genai_prices", "starlette", "tiktoken"}
    assert not imported("--help") & (heavy | {"sqlalchemy", "pydantic"})
    assert imported("--ledger", cli.ledger, "status") & (heavy | {"sqlalchemy"}) == {"sqlalchemy"}


def test_init_writes_a_file_whose_every_line_is_valid_and_never_overwrites():
    assert run("init").code == 0
    text = (path := Path("budgetguard.toml")).read_text()
    assert load_config().service.caps
    path.write_text(re.sub(r"^# (\[|\w+ = )", r"\1", text, flags=re.MULTILINE))
    assert load_config().tenants["acme"].owner == "finance"
    assert "exists already" in run("init").err
    assert load_config().mode == "shadow"
    assert run("init", "no/such/folder.toml").code == 1


def test_prices_show_what_a_call_is_charged(cli):
    assert cli.json("prices", "show", "gpt-4o-mini")["rates"]["output"] == {
        "price": "0.6",
        "per": "per million",
    }
    assert cli.json("prices", "show", "claude-haiku-4-5")["provider"] == "anthropic"
    Path("budgetguard.toml").write_text('[prices.house]\ninput = "$3"\noutput = "$8"\ndiscount = "50%"\n')
    assert re.search(r"input +\$1.50 +per million", cli("prices", "show", "house"))


def test_a_price_update_is_used_by_later_processes_and_a_bad_one_changes_nothing(cli):
    model = {"id": "novel", "match": {"equals": "novel"}, "prices": {"input_mtok": 7, "output_mtok": 9}}
    Path("table.json").write_text(
        json.dumps([{"id": "openai", "name": "O", "api_pattern": "x", "models": [model]}])
    )
    Path("page.html").write_text("<h1>Sign in</h1>")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        server.RequestHandlerClass = type(
            "Quiet", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None}
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        update = "prices", "update", "--url"
        assert cli.json(*update, f"http://127.0.0.1:{server.server_port}/table.json")["models"] == 1
        assert "not a genai-prices" in cli.error(*update, f"http://127.0.0.1:{server.server_port}/page.html")
        assert "404" in cli.error(*update, f"http://127.0.0.1:{server.server_port}/gone")
        server.shutdown()
    assert "$7.00" in start("prices", "show", "novel").communicate()[0]


def test_doctor_names_what_is_in_use_and_what_is_wrong(cli, monkeypatch):
    def states(code):
        return {check["name"]: check["state"] for check in cli.json("doctor", code=code)["checks"]}

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "no-vocabularies")
    assert (
        states(1).items() >= {"configuration": "warning", "ledger": "problem", "tokenizer": "warning"}.items()
    )
    assert not Path(cli.ledger).exists()
    Path("budgetguard.toml").write_text('tiktoken = false\n[service]\ndaily = "$1"\n')
    cli("migrate")
    assert (
        states(0).items()
        >= dict.fromkeys(("configuration", "ledger", "caps", "openai", "tokenizer"), "ok").items()
    )
    assert cli.ledger in cli("doctor")
    monkeypatch.setattr("budgetguard.clients.sdks.OLDEST", {"openai": (999, 0)})
    assert states(1)["openai"] == "problem"
