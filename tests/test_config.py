"""Amounts, the file, and where the ledger is."""

import decimal
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import budgetguard
from budgetguard import BudgetExceeded, ConfigError, Guard
from budgetguard.config import load_config
from budgetguard.money import Money, parse_money, to_decimal
from tests.support import chat


@pytest.mark.parametrize(
    ("written", "nanos", "currency"),
    [
        *(
            (amount, 2_500_000_000, "USD")
            for amount in ("$2.50", " 2.5 usd", "USD 2.50", "2.5", 2.5, Decimal("2.5"))
        ),
        (0.1, 100_000_000, "USD"),
        (1e-12, 1, "USD"),
        ("$5,000", 5000 * 10**9, "USD"),
        ("2.50\u00a0eur", 2_500_000_000, "EUR"),
        ("€3", 3 * 10**9, "EUR"),
        ("100 Credits", 100 * 10**9, "credits"),
    ],
)
def test_amounts_as_people_write_them(written, nanos, currency):
    assert parse_money(written) == (nanos, currency)


@given(st.integers(0, 10**18), st.sampled_from(["USD", "EUR", "credits"]))
def test_an_amount_survives_printing_under_any_decimal_context(nanos, currency):
    with decimal.localcontext(prec=3):
        assert parse_money(str(Money(nanos, currency))) == (nanos, currency)
        assert parse_money(to_decimal(nanos)).nanos == nanos


@pytest.mark.parametrize(
    "bad", [-1, "-$1", float("nan"), float("inf"), False, True, "", "2,50 EUR", "0,500", "$1 EUR", 10**10, {}]
)
def test_a_bad_amount_is_an_error_wherever_it_is_given(guard, bad):
    for use in (
        lambda: guard.task(cap=bad),
        lambda: guard.set_cap(bad),
        lambda: guard.reserve("key", bad),
        lambda: Guard({"service": {"daily": bad}}),
    ):
        with pytest.raises(ConfigError, match="amount"):
            use()


@pytest.mark.parametrize("scope", ["service", "tenants", "users", "cost_centers", "models", "tasks"])
def test_zero_blocks_and_only_none_is_unlimited(make_guard, gpt, provider, scope):
    def call(cap):
        section = {"service": {"daily": cap}, "tasks": {"cap": cap}}.get(scope, {"*": {"daily": cap}})
        guard = make_guard(**{scope: section})
        with guard.task(tenant="t", user="u", cost_center="c"):
            chat(gpt(guard))

    with pytest.raises(BudgetExceeded):
        call(0)
    call(None)
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tenants.acme]\ndayly = "$1"', r"tenants\.acme\.dayly; did you mean daily"),
        ('[tennants.acme]\ndaily = "$1"', "did you mean tenants"),
        ('[service]\nyearly = "$1"', "unknown key service.yearly"),
        ('[tenants]\ndaily = "$1"', "must be a section"),
        ("[service]\ndaily = $1", "line 2"),
        ('timezone = "Mars/Olympus"', "not a time zone"),
        ('timezone = "../etc"', "not a time zone"),
        ("wait_seconds = -1", "wait_seconds"),
        ("wait_seconds = nan", "wait_seconds"),
        ("default_output_tokens = true", "default_output_tokens"),
        ('[prices.x]\ninput = "1 EUR"', "dollars"),
        ('[service]\ndaily = "$1"\nDaily = "$2"', "twice"),
    ],
)
def test_a_bad_file_names_itself_the_key_and_the_fix(tmp_path, text, message):
    (tmp_path / "budgetguard.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"budgetguard.toml: .*{message}"):
        budgetguard.balance()


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    text = 'TimeZone = "europe/berlin"\r\n\r\n[Cost-Centers.R_and_D]\r\nPer-Call = "1,000 usd"\r\n'
    (tmp_path / "budgetguard.toml").write_bytes(text.encode("utf-8-sig"))
    config = load_config()
    assert config.timezone.key == "Europe/Berlin"
    assert config.cost_centers["R_and_D"].caps == {("per_call", "USD"): 1000 * 10**9}


def test_a_named_section_overrides_the_star_key_by_key():
    tenants = {
        "*": {"daily": "$10", "hourly": "$1"},
        "acme": {"daily": "$50"},
        "free": {"daily": "unlimited"},
    }
    config = load_config({"tenants": tenants})
    assert config.tenants["acme"].caps == {("daily", "USD"): 50 * 10**9, ("hourly", "USD"): 10**9}
    assert config.tenants["free"].caps == {("hourly", "USD"): 10**9}


def test_where_the_ledger_is(tmp_path, monkeypatch):
    (deep := tmp_path / "app" / "deep").mkdir(parents=True)
    monkeypatch.chdir(deep)
    assert load_config().ledger.startswith(f"sqlite:///{tmp_path}/home/")
    (file := tmp_path / "app" / "budgetguard.toml").write_text("")
    assert load_config().ledger == f"sqlite:///{tmp_path}/app/budgetguard.db"
    file.write_text('ledger = "data/x.db"')
    assert load_config().ledger == f"sqlite:///{tmp_path}/app/data/x.db"
    monkeypatch.setenv("BUDGETGUARD_LEDGER", "postgresql://db/budgets")
    assert load_config().ledger == "postgresql://db/budgets"
    monkeypatch.setenv("BUDGETGUARD_CONFIG", "missing.toml")
    with pytest.raises(ConfigError, match=r"missing\.toml"):
        load_config()


@pytest.mark.parametrize(
    "url",
    [
        "mysql://u:hunter2@h/db",
        "postgresql://u:hunter2@h:port/db",
        "postgresql://u:x@hunter2@h/db",
        "postgresql:/u:hunter2@h/db",
        "host=h password=hunter2",
        "sqlite://",
        ":memory:",
    ],
)
def test_a_wrong_ledger_url_is_an_error_that_hides_the_password(url):
    with pytest.raises(ConfigError, match="ledger") as error:
        Guard(ledger=url)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[models."gpt-*"]\ndaily = 1', "would match nothing"),
        ('[tenants."acme "]\ndaily = 1', "would match nothing"),
        ("[models.gpt-4.1]\ndaily = 1", "needs quotes"),
        ("[prices.A]\ninput = 1\n[prices.a]\ninput = 2", "two spellings"),
        ('[alerts]\nwebhook = "https://host:port/x"', "port as a number"),
        ('ledger = "~no-such-user/x.db"', "no such home"),
    ],
)
def test_a_setting_that_could_not_work_is_refused(tmp_path, monkeypatch, text, cause):
    monkeypatch.delenv("BUDGETGUARD_LEDGER", raising=False)
    (path := tmp_path / "odd.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        load_config(path)
