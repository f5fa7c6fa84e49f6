import os

import anthropic
import openai
import pytest
from hypothesis import HealthCheck, settings

from budgetguard import Guard, default
from budgetguard.testing import FakeProvider
from tests.postgres import Postgres, find_program
from tests.support import HAS_VOCABULARIES, SHARED, require

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

for name in list(os.environ):
    if name.startswith(("BUDGETGUARD_", "OPENAI_", "ANTHROPIC_", "AZURE_", "AWS_")):
        del os.environ[name]
os.environ["TIKTOKEN_CACHE_DIR"] = str(SHARED / "tiktoken")
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost"


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No test can find the user's configuration or ledger."""
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_DATA_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setattr(default, "_guard", None)
    yield
    if default._guard:
        default._guard.close()


@pytest.fixture(scope="session")
def postgres():
    require(find_program("initdb"), "PostgreSQL")
    with Postgres() as server:
        yield server


@pytest.fixture
def ledger(request, tmp_path):
    """SQLite, unless the test also asks for `both_databases`."""
    if "both_databases" in request.fixturenames and request.getfixturevalue("both_databases") == "postgresql":
        return request.getfixturevalue("postgres").new_database()
    return str(tmp_path / "ledger.db")


@pytest.fixture(params=["sqlite", "postgresql"])
def both_databases(request):
    return request.param


@pytest.fixture
def provider():
    with FakeProvider() as fake:
        yield fake


@pytest.fixture
def make_guard(ledger):
    guards = []

    def make(ledger=ledger, **config):
        prices = {"fake-model": {"input": "$1", "output": "$10"}, **config.pop("prices", {})}
        guards.append(Guard({"tiktoken": HAS_VOCABULARIES, "prices": prices, **config}, ledger=ledger))
        return guards[-1]

    yield make
    for guard in guards:
        guard.close()


@pytest.fixture
def guard(make_guard):
    return make_guard()


@pytest.fixture
def gpt(provider):
    """Makes a guarded OpenAI client on the fake provider."""
    return lambda guard, kind=openai.OpenAI, **options: guard.wrap(
        kind(**{"max_retries": 0, **provider.openai, **options})
    )


@pytest.fixture
def claude(provider):
    def make(guard, kind=anthropic.Anthropic, **options):
        return guard.wrap(kind(**{"max_retries": 0, **provider.anthropic, **options}))

    return make
