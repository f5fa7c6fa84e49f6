import csv
import io
import json
import tracemalloc
from datetime import UTC, date, datetime

import pytest
import sqlalchemy as sa
from starlette.testclient import TestClient

from budgetguard import OutsideSpend
from budgetguard.dashboard import create_app
from budgetguard.reports import overview, spend
from budgetguard.reports.display import money
from tests.commands import HOSTILE_NAMES, Command, buy, lose, start
from tests.support import Clock, D

MARCH = "--month", "2026-03"


@pytest.fixture
def cli(ledger):
    return Command(ledger)


@pytest.fixture
def march(guard):
    clock = Clock(guard, datetime(2026, 3, 31, 23, tzinfo=UTC).timestamp())
    guard.admin.record(
        [
            OutsideSpend("before", 100, date(2026, 2, 28), "acme"),
            OutsideSpend("a", "$1.000000001", date(2026, 3, 1), "acme", "u1", "sales", "gpt-4o-2024-08-06"),
            OutsideSpend("b", 2, date(2026, 3, 1), "globex", "u1", "sales", "gpt-4o-mini", "OpenAI"),
            OutsideSpend("c", "7 EUR", date(2026, 3, 2), "acme"),
        ]
    )
    with guard.task("report", id="root", tenant="acme"):
        buy(guard, "d", 4, name="child")
        lose(guard, "e", 8)
        guard.reserve("f", 16)
        guard.reserve("g", 32).release()
    guard.ledger.catch_up()
    return clock


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("tenant", [("acme", "5.000000001"), ("globex", "2")]),
        ("user", [("acme", None, "4"), ("globex", "u1", "2"), ("acme", "u1", "1.000000001")]),
        ("task", [("root", "report", "4"), (None, None, "3.000000001")]),
        ("model", [(None, "4"), ("gpt-4o-mini", "2"), ("gpt-4o", "1.000000001")]),
        ("day", [("2026-03-01", "3.000000001"), ("2026-03-31", "4")]),
        ("month,cost-center", [("2026-03", None, "4"), ("2026-03", "sales", "3.000000001")]),
    ],
)
def test_a_report_sums_exactly_and_keeps_currencies_apart(both_databases, march, cli, by, expected):
    found = cli.json("report", "--by", by, *MARCH)
    assert [(*n["names"].values(), n["spent"]) for n in found["lines"] if n["currency"] == "USD"] == expected
    assert [
        (t["currency"], t["operations"], t["spent"], t["held"], t["unknown"]) for t in found["totals"]
    ] == [
        ("EUR", 1, "7", "0", "0"),
        ("USD", 5, "7.000000001", "16", "8"),
    ]


def test_a_report_is_narrowed_by_days_and_names(both_databases, march, cli):
    def spent(*options):
        return [total["spent"] for total in cli.json("report", *options)["totals"]]

    assert spent() == []
    assert spent("--until", "2026-02-28") == ["100"]
    assert spent("--since", "2026-03-31") == ["4"]
    assert spent(*MARCH, "--model", "GPT-4o-2024-11-20") == ["1.000000001"]
    assert spent(*MARCH, "--provider", "openai") == spent(*MARCH, "--tenant", "globex") == ["2"]
    assert "the first 1 of 3 lines" in cli("report", *MARCH, "--limit", 1)
    assert cli("report", *MARCH, "--limit", 1, "--csv").splitlines() == [
        "tenant,currency,operations,spent,assumed,held,unknown",
        "acme,EUR,1,7,0,0,0",
        "acme,USD,4,5.000000001,0,16,8",
        "globex,USD,1,2,0,0,0",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--by colour", "cannot report by 'colour'"),
        ("--since 03/04/2026", "not a day"),
        ("--month 2026-13", "not a month"),
        ("--month 2026-03 --since 2026-03-02", "not both"),
        ("--since 2026-03-02 --until 2026-03-01", "after its end"),
    ],
)
def test_a_bad_report_option_is_one_line(march, cli, options, cause):
    assert cause in cli.error("report", *options.split())


def test_export_gives_every_operation(both_databases, march, cli):
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(cli("export", *MARCH)))}
    assert sorted(rows) == list("abcdefg")
    assert (rows["a"]["amount"], rows["a"]["reserved_at"]) == ("1.000000001", "2026-03-01T00:00:00+00:00")
    assert (rows["g"]["state"], rows["g"]["amount"], rows["g"]["hold"]) == ("released", "0", "32")
    [line] = map(json.loads, cli("export", "--tenant", "globex", "--json").splitlines())
    assert (line["id"], line["amount"], line["details"]) == (rows["b"]["id"], "2", {})


def test_export_holds_one_page_at_a_time(both_databases, guard, monkeypatch):
    def peak_after_adding(numbers):
        guard.admin.record(OutsideSpend(str(number), 1) for number in numbers)
        tracemalloc.start()
        try:
            assert sum(map(len, spend.export(guard.ledger, spend.Selection()))) == numbers.stop
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(spend, "_PAGE", 50)
    small = peak_after_adding(range(200))
    assert peak_after_adding(range(200, 2000)) < 2 * small


def test_export_into_a_pipe_that_closes_is_quiet(guard, ledger):
    guard.admin.record(OutsideSpend(str(number), 1, tenant="Müller") for number in range(3000))
    with start("--ledger", ledger, "export", PYTHONIOENCODING="ascii") as export:
        assert "Müller" in export.stdout.read(1000)
        export.stdout.close()
        assert export.stderr.read() == ""


def test_a_name_stays_text_in_a_spreadsheet(guard, cli):
    names = [*HOSTILE_NAMES, "+1", "-1", "@x", " =1", "\t=1", 'a,"b"']
    guard.admin.record(OutsideSpend("k", 1, tenant=name) for name in names)
    for command in (["report", "--csv"], ["export"]):
        cells = {row["tenant"] for row in csv.DictReader(io.StringIO(cli(*command)))}
        assert len(cells) == len(names)
        assert {"'=1+2", "'+1", "'-1", "'@x", "' =1", "\\t=1", 'a,"b"', "[red]x[/red]"} < cells
        assert all(cell.isprintable() for cell in cells)


@pytest.mark.parametrize(
    ("amount", "currency", "text"),
    [
        ("0", "USD", "$0.00"),
        ("1234.565", "USD", "$1,234.57"),
        ("0.04567", "USD", "$0.046"),
        ("0.000000001", "USD", "$0.000000001"),
        ("-2.5", "EUR", "-2.50 EUR"),
    ],
)
def test_a_small_amount_never_reads_as_nothing(amount, currency, text):
    assert money(D(amount), currency) == text


def test_the_overview_ranks_projects_and_never_mixes_currencies(both_databases, guard):
    clock = Clock(guard, datetime(2026, 4, 10, 12, tzinfo=UTC).timestamp())
    guard.admin.record(
        [
            *(OutsideSpend(str(n), n, date(2026, 4, 8), f"t{n}", model="m") for n in range(1, 9)),
            OutsideSpend("nobody's", 4, date(2026, 4, 9)),
            OutsideSpend("euros", "1000 EUR", date(2026, 4, 9), "t1"),
        ]
    )
    found = overview.overview(guard.ledger)
    assert (found.currencies, found.month.spent) == (["USD", "EUR"], 40)
    assert found.days[-3:] == [(date(2026, 4, 8), 36), (date(2026, 4, 9), 4), (date(2026, 4, 10), 0)]
    assert found.projected == 40 + 20 * D("20.5")
    assert (found.tenants.leaders[0], found.tenants.rest) == (("t8", 8), 1 + 2 + 4)
    assert overview.overview(guard.ledger, "EUR").tenants.leaders == [("t1", 1000)]
    clock.now += 31 * 86400
    later = overview.overview(guard.ledger)
    assert (later.month.spent, later.tenants.leaders, later.days_before) == (0, [], 40)
    assert overview.overview(guard.ledger, period="total").models.leaders == [("m", 36)]


def test_status_and_the_first_page_never_read_history(guard, ledger):
    """SQLite counts the steps that it takes, which no other load on the machine can change."""
    steps = []

    def count_steps(connection, _):
        connection.set_progress_handler(lambda: steps.append(1), 10)

    def steps_after_adding(numbers):
        for number in numbers:
            buy(guard, str(number), 1, tenant="acme", user=str(number))
        guard.ledger.catch_up()
        steps.clear()
        sa.event.listen(sa.Pool, "connect", count_steps)
        try:
            Command(ledger)("status")
            TestClient(create_app(ledger=ledger), "http://localhost").get("/").raise_for_status()
        finally:
            sa.event.remove(sa.Pool, "connect", count_steps)
        return len(steps)

    few = steps_after_adding(range(10))
    assert 0 < steps_after_adding(range(10, 300)) < 1.1 * few
