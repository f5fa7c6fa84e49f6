import re
import sys
from pathlib import Path

import pytest

import budgetguard
from budgetguard import Guard
from budgetguard.concurrency import BLOCKING, finish
from budgetguard.ledger.schema import Account
from budgetguard.testing import Reply
from budgetguard.tools.operations import reserve
from tests.commands import HOSTILE_NAMES, Command, buy, lose
from tests.support import Clock, D, chat, outcome, states, used

WHO = "--by", "ops", "--reason", "checked"


@pytest.fixture
def cli(ledger):
    return Command(ledger)


@pytest.fixture
def configure(ledger):
    """Writes the file that the command will find, and returns a guard that reads it too."""
    guards = []

    def write(text=""):
        Path("budgetguard.toml").write_text(text)
        guards.append(Guard(ledger=ledger))
        guards[-1].balance()
        return guards[-1]

    yield write
    for guard in guards:
        guard.close()


def test_status_shows_each_budget_with_the_fullest_first(both_databases, configure, cli):
    guard = configure(
        '[service]\nmonthly = "$100"\n[tenants."*"]\ndaily = "$10"\n[tenants.idle]\ndaily = "$0"\n'
        '[users."*"]\ntotal = "$8"\n'
    )
    buy(guard, "a", 2, tenant="acme", user="u1")
    lose(guard, "b", 1, tenant="acme", user="u1")
    with guard.task(tenant="acme:x", user="u1"):
        guard.reserve("c", 5)
    found = cli.json("status")
    assert [(b["name"], b["spent"], b["held"], b["unknown"], b["used"]) for b in found["budgets"]] == [
        ("", "2", "5", "1", 0.08),
        ("idle", "0", "0", "0", 1),
        ("acme:x", "0", "5", "0", 0.5),
        ("acme", "2", "0", "1", 0.3),
    ]
    assert found["unknown"] == 1
    assert [(b["name"], b["cap"]) for b in cli.json("status", "--tenant", "acme")["budgets"]] == [
        ("acme", "10"),
        ("u1", "8"),
    ]
    assert cli.json("status", "--users", "--limit", 2)["more_budgets"] == 4
    assert re.search(r"tenant acme +daily +██▒·······\s+30% +\$2.00 +\$0.00 +\$1.00 +\$10.00", cli("status"))


def test_status_turns_a_period_that_nothing_has_touched(configure, cli):
    guard = configure('[service]\ndaily = "$10"\ntotal = "$10"\n')
    Clock(guard).now -= 2 * 86400
    buy(guard, "a", 4)
    assert {b["period"]: b["spent"] for b in cli.json("status")["budgets"]} == {"daily": "0", "total": "4"}


def test_caps_are_set_listed_cleared_and_journalled(both_databases, configure, cli):
    guard = configure('[tenants.acme]\ndaily = "$10"\n')
    cli("caps", "set", "$20", "--tenant", "acme", *WHO)
    cli("caps", "set", "30", "--tenant", "acme", "--until", "2h")
    assert guard.balance(tenant="acme").cap == 30
    assert [(c["cap"], c["source"], c["in_force"], bool(c["until"])) for c in cli.json("caps")] == [
        ("10", "file", False, False),
        ("20", "ledger", False, False),
        ("30", "ledger", True, True),
    ]
    cli("caps", "set", "unlimited", "--tenant", "acme")
    assert guard.balance(tenant="acme").cap is None
    cli("caps", "clear", "--tenant", "acme")
    assert guard.balance(tenant="acme").cap == 10
    cli("caps", "set", "1", "--period", "per-call")
    changes = cli.json("caps", "history", "--tenant", "acme")
    assert (len(changes), changes[0]["action"]) == (4, "caps cleared")
    assert (changes[-1]["by"], changes[-1]["reason"]) == ("ops", "checked")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("caps set lots", "not an amount"),
        ("caps set 5 --period yearly", "not a period"),
        ("caps set 5 --until tomorrow", "not a moment"),
        ("caps set 5 --until 2020-01-01", "in the past"),
        ("caps set 5 --tenant *", "only in the file"),
        ("caps set 5 --tenant a --model b", "one scope"),
        ("cancel nothing", "no task"),
        ("trace nothing", "no task or operation"),
        ("queue --older-than week", "not a duration"),
        ("queue release --by a --reason b", "either ids"),
        ("queue release x --all --by a --reason b", "either ids"),
        ("queue --tenant a release --all --by a --reason b", "after `release`"),
        ("approvals grant x --by a", "no approval"),
        ("reconcile --import no_such_module", "cannot import"),
        ("prune --before 30d", "--yes"),
        ("prices show no-such-model", "No price is known"),
        ("prices show gpt-4o --tier odd", "no known price in the tier"),
    ],
)
def test_bad_input_is_one_line(configure, cli, command, cause):
    configure()
    assert cause in cli.error(*command.split())
    assert cli.json("caps", "history") == []


def test_a_kill_switch_stops_spending_until_it_is_lifted(both_databases, guard, cli):
    buy(guard, "a", 1, tenant="acme")
    assert cli.run("stop", "--tenant", "acme", *WHO) == (0, "Stopped: tenant acme (checked)\n", "")
    assert "never spent" in cli.run("stop", "--tenant", "acmee").err
    assert isinstance(outcome(lambda: buy(guard, "b", 1, tenant="acme")), budgetguard.Cancelled)
    assert cli("resume").startswith("Not stopped: service\nStopped: tenant acme")
    assert "Stopped: tenant acme" in cli("status")
    assert cli.json("resume", "--tenant", "acme")["changed"]
    assert buy(guard, "b", 1, tenant="acme").state == "settled"
    cli("stop")
    assert isinstance(outcome(lambda: buy(guard, "c", 1)), budgetguard.Cancelled)


def test_a_task_is_shown_traced_and_cancelled(both_databases, guard, cli):
    with guard.task("report", id="job/1", cap=["$9", "9 EUR"]):
        paid = buy(guard, "a", 2, name="search")
        buy(guard, "b", "3 EUR", name="write")
    guard.ledger.catch_up()
    assert [task["id"] for task in cli.json("tree")] == ["job/1"]
    root = cli.json("tree", "job/1")
    assert [child["name"] for child in root["children"]] == ["search", "write"]
    assert (root["balance"]["spent"], root["other_currencies"][0]["spent"]) == ("2", "3")
    assert paid.id in cli("trace", "job/1")
    assert "3.00 EUR" in cli("tree", "job/1")
    assert "and more" in cli("trace", "job/1", "--limit", 2)
    assert "and more" not in cli("trace", "job/1", "--limit", 4)
    assert re.search(r"settled +\$2.00 +-\$2.00", cli("trace", paid.id))
    assert "not a task" in cli.error("tree", paid.id)
    cli("cancel", "job/1")
    assert cli.json("tree", "job/1")["children"][0]["state"] == "cancelled"
    assert cli.json("status")["switches"] == []


def test_unknowns_are_resolved_one_by_one_and_in_bulk(both_databases, guard, cli):
    clock = Clock(guard)
    clock.now -= 7200
    old = lose(guard, "old", 1, tenant="acme")
    clock.now += 7200
    lose(guard, "new", 2, tenant="acme")
    lose(guard, "other", 4, provider="Mail", tenant="globex")
    review = buy(guard, "dear", 8, 16, tenant="acme")
    assert len(cli.json("queue")) == len(cli.json("queue", "list")) == 4
    assert [op["id"] for op in cli.json("queue", "--older-than", "1h")] == [old.id]

    assert "3 operations would be released" in cli("queue", "release", "--all", "--dry-run", *WHO)
    assert "no operation 'typo'" in cli.error("queue", "release", old.id, "typo", *WHO)
    assert "awaits no review" in cli.error("queue", "accept", old.id, *WHO)
    assert used(guard.balance()) == (16, 0, 7)

    assert cli("queue", "settle", old.id, "--amount", "0.25", *WHO) == "1 operation settled at $0.25.\n"
    assert cli("queue", "release", "--tenant", "acme", *WHO) == "1 operation released.\n"
    assert cli("queue", "settle", "--provider", "mail", *WHO) == "1 operation settled at $4.00.\n"
    assert [op["id"] for op in cli.json("queue")] == [review.id]
    cli("queue", "accept", review.id, *WHO)
    assert (cli.json("queue"), used(guard.balance())) == ([], (D("20.25"), 0, 0))
    assert cli.json("trace", old.id)["journal"][-1]["by"] == "ops"


def test_the_queue_shows_a_dead_workers_operation_without_writing(guard, cli):
    Clock(guard).now -= 7200
    guard.reserve("a", 1).submit(timeout=1)
    assert [op["state"] for op in cli.json("queue")] == states(guard) == ["submitted"]
    cli("queue", "release", "--all", *WHO)
    assert states(guard) == ["released"]


def test_the_command_that_a_refusal_names_grants_the_approval(both_databases, configure, cli):
    guard = configure('[approvals]\nabove = "$5"\n')
    first, second = (outcome(guard.reserve, key, 9) for key in "ab")
    assert [(a["name"], a["maximum"]) for a in cli.json("approvals")] == [("a", "9"), ("b", "9")]
    cli(*re.search("`budgetguard (.+?)`", str(first))[1].split())
    cli("approvals", "deny", second.approval, "--by", "ops")
    assert guard.reserve("a", 9).state == "reserved"
    assert "denied by ops" in str(outcome(guard.reserve, "b", 9))
    assert cli.json("approvals", "list") == []


def test_reconcile_asks_providers_and_the_tools_of_a_module(guard, gpt, provider, cli, monkeypatch):
    provider.script(Reply(fault="no_usage"))
    gpt(guard).responses.create(model="gpt-4o-mini", input="hi")
    Path("shop_tools.py").write_text(
        "import budgetguard\n"
        "def find(key): raise budgetguard.NotCharged\n"
        "@budgetguard.paid('$1', lookup=find)\n"
        "def order_from_shop(): ...\n"
    )
    operation = finish(
        reserve(guard.spending, BLOCKING, "k", 1, provider="order_from_shop", tool="order_from_shop")
    )
    operation.submit().mark_unknown()  # as another process left it
    assert states(guard) == ["unknown", "unknown"]
    assert "0 resolved, 2 still open. No API key" in cli("reconcile")

    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("OPENAI_API_KEY", "fake-key")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.openai["base_url"])
    provider.script(Reply(status=401))
    assert cli.json("reconcile", code=1)["failed"] == 1
    assert cli.json("reconcile", "--import", "shop_tools")["resolved"] == 2
    assert used(guard.balance()) == (provider.bill, 0, 0)


def test_audit_fails_on_a_balance_that_the_journal_does_not_explain(both_databases, guard, cli):
    buy(guard, "a", 1)
    assert "all agree" in cli("audit")

    def tamper(tx):
        tx.save(tx.get(Account, "service::USD")).windows["total"].spent += 1

    guard.ledger.run(tamper)
    assert "off the journal" in cli("audit", code=1)
    assert not cli.json("audit", code=1)["ok"]


def test_prune_keeps_the_totals_of_a_report_and_the_audit(both_databases, guard, gpt, cli):
    clock = Clock(guard)
    clock.now -= 90 * 86400
    chat(gpt(guard))
    buy(guard, "kept", 1, tenant="acme")
    clock.now += 90 * 86400
    chat(gpt(guard))
    everything = "report", "--since", "2020-01-01"
    before = [(line["names"], line["spent"]) for line in cli.json(*everything, "--by", "day")["lines"]]
    assert cli.json("prune", "--before", "60d", "--yes") == {"pruned": 1}
    assert [
        (line["names"], line["spent"]) for line in cli.json(*everything, "--by", "day")["lines"]
    ] == before
    assert "(pruned)" in cli(*everything)
    assert "were pruned" in cli.run(*everything, "--tenant", "acme").err
    cli("audit")
    assert "were pruned" in cli.run("replay").err


def test_a_pruned_day_still_matches_the_bill(guard, gpt, cli):
    clock = Clock(guard)
    clock.now -= 90 * 86400
    chat(gpt(guard))
    buy(guard, "kept", 1)
    Path("bill.csv").write_text(cli("export"))
    cli("prune", "--before", "60d", "--yes")
    assert cli.json("compare", "bill.csv", "--tolerance", "0")["differences"] == 0


def test_a_cap_or_switch_on_a_name_that_matches_nothing_warns(both_databases, guard, cli):
    def Buy_Book(): ...

    with guard.task(tenant="acme", user="bob"):
        (tool := guard.paid(1, provider="shop")(Buy_Book))()
    assert "did you mean tenant 'acme'?" in cli.run("caps", "set", "0", "--tenant", "Acme").err
    assert "did you mean user 'bob' of tenant 'acme'?" in cli.run("stop", "--user", "bob").err
    assert "tenant 'Acme' has never spent" in cli("doctor")
    for option in ("--provider", "--tool"):
        assert "never spent" in cli.run("stop", option, "shpo").err
    assert cli.run("stop", "--tool", "buy_book").err == ""
    assert isinstance(outcome(tool), budgetguard.Cancelled)
    assert cli.run("stop", "--provider", "Shop").err == ""


def test_a_dry_run_refuses_and_adds_up_as_the_real_one_does(both_databases, guard, cli):
    lost, bought = lose(guard, "lost", 6), buy(guard, "bought", 1)
    assert "would be settled at $5.00" in cli("queue", "settle", lost.id, "--amount", "5", "--dry-run", *WHO)
    assert "not an amount" in cli.error("queue", "settle", lost.id, "--amount", "x", "--dry-run", *WHO)
    assert "is settled" in cli.error("queue", "release", bought.id, "--dry-run", *WHO)
    assert "put --limit after" in cli.error("queue", "--limit", "1", "release", "--all", *WHO)
    assert states(guard) == ["unknown", "settled"]


def test_undoing_a_release_takes_an_amount(guard, cli):
    cli("queue", "release", (lost := lose(guard, "lost", 6)).id, *WHO)
    assert "give the amount" in cli.error("queue", "settle", lost.id, *WHO)
    assert "settled at $6.00" in cli("queue", "settle", lost.id, "--amount", "6", *WHO)


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_a_name_stays_text_in_the_terminal(configure, cli, name, monkeypatch):
    guard = configure('[tenants."*"]\ndaily = "$50"\n[approvals]\nabove = "$5"\n')
    lost = lose(guard, name, 1, name=name, tenant=name, id=name)
    with guard.task(tenant=name):
        outcome(guard.reserve, "dear", 9)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.setenv("TERM", "xterm")
    spelled = name.encode("unicode_escape").decode()
    for command in (
        *(["status"], ["report"], ["tree"], ["trace", name], ["trace", lost.id], ["queue"], ["approvals"]),
        *(
            ["caps", "set", 5, "--tenant", name],
            ["stop", "--tenant", name],
            ["caps", "history"],
            ["cancel", name],
        ),
    ):
        printed = cli(*command)
        assert spelled in printed, command
        assert name == spelled or name not in printed, command
    assert cli.json("queue")[0]["tenant"] == name
