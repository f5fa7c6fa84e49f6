from datetime import UTC, date, datetime
from pathlib import Path

import pytest

from budgetguard import OutsideSpend
from budgetguard.reports import spreadsheet
from budgetguard.reports.spreadsheet import Layout, read_sheet
from tests.commands import Command, buy, lose
from tests.support import Clock, D, records

CLEAN = "date,tenant,amount\n2026-03-04,Müller,1234.50\n2026-03-25,acme,0.125\n2026-03-25,acme,0.125\n"


@pytest.fixture
def cli(guard, ledger):
    guard.balance()
    return Command(ledger)


def saved(text, encoding="utf-8"):
    (path := Path("spend.csv")).write_bytes(text.encode(encoding))
    return path


def test_equal_rows_both_count_and_a_second_import_changes_nothing(both_databases, guard, cli):
    assert cli.json("import", saved(CLEAN), "--dry-run")["totals"] == {"USD": "1234.75"}
    assert records(guard) == []
    assert [cli.json("import", saved(CLEAN))["new"] for _ in range(2)] == [3, 0]
    assert guard.balance(tenant="acme").spent == D("0.25")
    assert "1 new, 3 already in the ledger" in cli("import", saved(CLEAN + "2026-03-25,acme,0.125\n"))
    assert cli.json("import", saved(CLEAN), "--source", "card")["new"] == 3
    assert guard.audit().ok


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("ü", "u\u0308"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("\n", ",\n\n"),
        "sep=;\nMarch spend\n;;\nDate;Tenant;Cost\n04.03.2026;Müller;1.234,50\n25.03.2026;acme;0,125\n"
        "25.03.2026;acme;0,125\nTotal;;1.234,75\n",
        CLEAN + "2026-03-25,Total,1234.75\n",
        CLEAN + ",,1234.75\n",
        CLEAN.replace("1234.50\n", "1234.50\n2026-03-04 Total,,1234.50\n") + ",acme Total,0.25\n",
        'Amount (USD),Day,Tenant\n$0.125,3/25/26,acme\n"$1,234.50",3/4/26,Müller\n1.25E-01,3/25/26,acme',
        'date,tenant,amount\n"Mar 4, 2026",Müller,1\xa0234.50 USD\n25 March 2026,acme,.125\n'
        "date,tenant,amount\n2026/03/25 12:00 AM,acme,0.1250\n",
    ],
)
def test_the_same_rows_saved_another_way_are_the_same_rows(cli, text):
    cli("import", saved(CLEAN))
    assert cli.json("import", saved(text)).items() >= {"rows": 3, "new": 0}.items()


@pytest.mark.parametrize(
    ("row", "options", "day", "amount"),
    [
        ("03/04/2026,1.5", {"date_order": "dmy"}, "2026-04-03", "1.5"),
        ("03/04/2026,1.5", {"date_order": "mdy"}, "2026-03-04", "1.5"),
        ("26/03/04,1.5", {"date_order": "ymd"}, "2026-03-04", "1.5"),
        ("03/03/2026,1.234", {"decimal": "point"}, "2026-03-03", "1.234"),
        ("2026-03-04,1.234", {"decimal": "comma"}, "2026-03-04", "1234"),
        ("2026-03-04 10:00:00 UTC,(2.50)", {}, "2026-03-04", "-2.5"),
    ],
)
def test_an_option_settles_a_doubt(row, options, day, amount):
    [read] = read_sheet(saved(f"date,amount\n{row}\n"), Layout(**options)).rows
    assert (str(read.at.date()), read.amount) == (day, D(amount))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("03/04/2026,1", "line 3: '03/04/2026' could be 2026-04-03 (--date-order dmy) or 2026-03-04"),
        ("25/03/26,1", "could be 2026-03-25 (--date-order dmy) or 2025-03-26 (--date-order ymd)"),
        (
            "25/03/2026,1\n03/26/2026,1",
            "line 4: '03/26/2026' is written another way than '25/03/2026' on line 3",
        ),
        ('2026-03-04,"1,234"', "line 3: '1,234' could be 1234 (--decimal point) or 1.234 (--decimal comma)"),
        ('2026-03-04,1.5\n2026-03-04,"1,5"', "line 4: '1,5' is written another way"),
        ("2026-03-04,1,234.50,,", "line 3 has more cells"),
        ("2026-02-30,1", "line 3: '2026-02-30' is not a date"),
        ("46085,1", "line 3: '46085' is not a date"),
        (",1", "line 3: '' is not a date"),
        *(
            (f"2026-03-04,{cell}", "is not an amount")
            for cell in ("", "-", "NaN", "#DIV/0!", "1e99", "1.2.3", "(1")
        ),
        ("2026-03-04,-5", "line 3: -5 is a credit"),
        ("2026-03-04,$5,,EUR", "line 3 is in both EUR and USD"),
        ("2026-03-04,5,,US 1", "is not a currency"),
        ("2026-03-04,5,a\n2026-03-05,5,a", "line 4 repeats the id 'a' of line 3"),
        ("2026-03-04,5," + "x" * 300, "line 3: the id must have 1 to 256"),
        ('2026-03-04,"5\n2026-03-05,5', "line 3 is not valid CSV"),
        ("2999-01-01,5", "line 3: 2999-01-01 is in the future"),
    ],
)
def test_one_bad_row_is_named_and_nothing_is_imported(guard, cli, rows, cause):
    assert cause in cli.error("import", saved(f"date,amount,id,currency\n2026-03-01,7\n{rows}\n"))
    assert records(guard) == []


def test_a_conflict_with_the_ledger_imports_nothing(both_databases, guard, cli):
    cli("import", saved("id,date,amount\na,2026-03-01,1\n"))
    assert "another amount" in cli.error("import", saved("id,date,amount\nb,2026-03-01,1\na,2026-03-01,2\n"))
    assert guard.balance().spent == 1


def test_columns_currencies_and_encodings_can_be_named(guard, cli):
    path = saved("Datum;Kunde;Netto;Total;Projekt\n25.03.2026;Müller;2,50;9;x\n", "cp1252")
    assert "--encoding" in cli.error("import", path)
    options = ["import", path, "--encoding", "cp1252"]
    assert "--column date=HEADING" in cli.error(*options)
    options += ["--column", "date=Datum", "--column", "amount=netto", "--currency", "eur"]
    assert "no column 'Kunden'" in cli.error(*options, "--column", "tenant=Kunden")
    assert "columns not used: Total, Projekt" in cli.run(*options, "--column", "tenant=Kunde").err
    assert guard.balance(tenant="Müller", currency="EUR").spent == D("2.5")
    assert "both 'cost' and 'total'" in cli.error("import", saved("date,cost,total\n2026-03-01,1,2\n"))
    assert "cannot read" in cli.error("import", "missing.csv")


@pytest.mark.parametrize(
    ("heading", "currency"),
    [
        *((heading, "USD") for heading in ("Spend Bob", "Cost (US $)", "Cost (all)", "Cost after credits")),
        *((heading, "EUR") for heading in ("Cost (eur)", "Cost [EUR]", "Kosten in €")),
        *((heading, "CHF") for heading in ("Amount CHF", "cost_chf")),
        ("Cost (credits)", "credits"),
    ],
)
def test_a_heading_gives_its_currency_and_invents_none(heading, currency):
    sheet = read_sheet(saved(f"date,{heading}\n2026-03-04,10\n"), Layout({"amount": heading}))
    assert sheet.rows[0].currency == currency


def test_an_unclear_symbol_an_accounting_zero_and_a_tenant_called_total(cli):
    assert "write a code" in cli.error("import", saved("date,Cost (¥)\n2026-03-04,10\n"))
    path = saved("\ufeffdate,tenant,amount\n2026-03-04,a,$ -\n2026-03-04,a,5\n2026-03-04,Total,7\n")
    assert cli.json("import", path, "--encoding", "utf-8")["totals"] == {"USD": "12"}


def test_a_heading_that_may_name_a_currency_is_asked_about(cli):
    options = "import", saved("date,AMOUNT (NET)\n2026-03-04,10\n"), "--column", "amount=AMOUNT (NET)"
    assert "--currency" in cli.error(*options)
    assert cli.json(*options, "--currency", "usd")["totals"] == {"USD": "10"}


@pytest.mark.parametrize("tenants", [("Total", "Total", "Total"), ("ann", "Sum", "bob")])
def test_equal_amounts_do_not_make_a_row_a_total(tenants):
    rows = "".join(f"2026-03-04,{tenant},20\n" for tenant in tenants)
    assert len(read_sheet(saved(f"date,tenant,amount\n{rows}"), Layout()).rows) == 3


def test_an_export_imports_into_another_ledger_with_its_names_and_hours(guard, cli, make_guard):
    Clock(guard, now := datetime(2026, 3, 3, 12, 30, tzinfo=UTC).timestamp())
    users = "@bob", "+4915112345", "'quoted"
    for user in users:
        buy(guard, user, 9, tenant="acme", user=user)
    Clock(moved := make_guard("new.db"), now)
    moved.balance()
    Command("new.db")("import", saved(cli("export")))
    assert [moved.balance(tenant="acme", user=user).spent for user in users] == [9] * 3
    assert {record.reserved_at for record in records(moved)} == {now}


def test_a_file_past_a_limit_is_refused(cli, monkeypatch):
    monkeypatch.setattr(spreadsheet, "MOST_ROWS", 2)
    assert "more than 2 rows" in cli.error("import", saved(CLEAN))
    monkeypatch.setattr(spreadsheet, "MOST_BYTES", 20)
    assert "the file is above" in cli.error("import", saved(CLEAN))


def test_compare_tells_differences_from_what_is_unconfirmed(both_databases, guard, cli):
    Clock(guard, datetime(2026, 3, 3, 12, tzinfo=UTC).timestamp())
    lose(guard, "lost", 5, provider="openai")
    spends = [
        (1, 1, "gpt-4o", "openai"),
        (1, 2, "o3", "openai"),
        (2, 4, "o3", "openai"),
        (2, 8, "c", "other"),
    ]
    guard.admin.record(
        OutsideSpend(str(cost), cost, date(2026, 3, day), model=model, provider=provider)
        for day, cost, model, provider in spends
    )
    bill = saved(
        "date,model,cost\n2026-03-01,gpt-4o-2024-08-06,1.505\n2026-03-01,GPT-4o,-0.5\n2026-03-01,o3,2.5\n"
        "2026-03-02,new,1\n2026-03-03,,3\n"
    )
    found = cli.json("compare", bill, "--provider", "OpenAI", code=1)
    assert [(p["day"][-1], p["model"], p["difference"], p["verdict"]) for p in found["pairs"]] == [
        ("1", "gpt-4o", "0.005", "matches"),
        ("1", "o3", "0.5", "differs"),
        ("2", "new", "1", "differs"),
        ("2", "o3", "-4", "differs"),
        ("3", None, "3", "unconfirmed"),
    ]
    assert "Lines that differ: 0 of 2" in cli("compare", saved("day,total\n2026-03-01,3\n2026-03-02,12\n"))
    assert "differs" in cli("compare", saved("day,total\n2026-03-03,5.02\n"), code=1)


def test_compare_can_turn_days_where_the_provider_does(both_databases, make_guard, ledger):
    Path("budgetguard.toml").write_text('timezone = "America/New_York"\n')
    late = datetime(2026, 3, 2, 1, tzinfo=UTC)
    make_guard(timezone="America/New_York").admin.record([OutsideSpend("a", 1, late)])
    cli, bill = Command(ledger), saved("date,amount\n2026-03-02,1\n")
    cli("compare", bill, code=1)
    cli("compare", bill, "--utc")
