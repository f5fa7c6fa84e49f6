"""Each guard, set up as its own documentation says: by its OpenAI integration, or by hand if it has none.

An adapter takes a cap in dollars and a client, and keeps its files in the working directory. It imports its
library itself, because some change the whole process.
"""

import os
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing
from decimal import Decimal
from importlib.metadata import distribution
from typing import NamedTuple


class Guarded(NamedTuple):
    create: Callable
    refusal: type | tuple
    counted: Callable
    """The dollars that the guard believes are gone."""


def confine():
    """Keep this process offline and in the working directory.

    litellm would download prices, and tiktoken the vocabularies that litellm happens to ship.
    """
    shipped = distribution("litellm").locate_file("litellm/litellm_core_utils/tokenizers")
    cache = shutil.copytree(shipped, f"vocabularies-{os.getpid()}")
    os.environ.update(
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        TIKTOKEN_CACHE_DIR=cache,
        CUSTOM_TIKTOKEN_CACHE_DIR=cache,
        TMPDIR=".",
    )


def budgetguard(cap, client):
    from budgetguard import BudgetExceeded, Guard

    guard = Guard({"service": {"daily": f"${cap}"}}, ledger="ledger.db")

    def counted():
        balance = guard.balance()
        return balance.cap - balance.available

    return Guarded(guard.wrap(client).chat.completions.create, BudgetExceeded, counted)


def litellm(cap, client):
    from litellm import BudgetExceededError, BudgetManager, completion

    manager, user = BudgetManager(project_name="benchmark"), "user"
    manager.create_budget(total_budget=float(cap), user=user)

    def create(**request):
        if (spent := manager.get_current_cost(user)) > manager.get_total_budget(user):
            raise BudgetExceededError(spent, float(cap))
        manager.update_cost(user, completion(client=client, **request))

    return Guarded(create, BudgetExceededError, lambda: manager.get_current_cost(user))


def agentbudget(cap, client):
    from agentbudget import AgentBudget, BudgetExhausted, wrap_client

    # Its loop detector would stop any ten calls to one model, whatever they cost.
    session = AgentBudget(max_spend=f"${cap}", max_repeated_calls=10**6).session()
    # Its other way in, init(), gives each thread a budget of its own.
    wrapped = wrap_client(client, session)
    return Guarded(wrapped.chat.completions.create, BudgetExhausted, lambda: session.spent)


def agent_budget_guard(cap, client):
    from agent_budget_guard import BudgetedSession, BudgetExceededError

    session = BudgetedSession(budget_usd=float(cap))
    wrapped = session.wrap_openai(client)
    return Guarded(wrapped.chat.completions.create, BudgetExceededError, session.get_total_spent)


def agentguard47(cap, client):
    from agentguard import (
        BudgetExceeded,
        BudgetGuard,
        JsonFileStateStore,
        JsonlFileSink,
        Tracer,
        patch_openai,
    )
    from agentguard._reservation_contract import MissingBound

    # It reserves only when it has a store.
    guard = BudgetGuard(max_cost_usd=float(cap), store=JsonFileStateStore("state.json"), key="benchmark")
    patch_openai(Tracer(sink=JsonlFileSink("traces.jsonl")), budget_guard=guard)

    def counted():
        totals = guard.reservation_totals()
        return sum(totals[state]["cost"] for state in ("settled", "reserved", "unresolved"))

    return Guarded(client.chat.completions.create, (BudgetExceeded, MissingBound), counted)


def floe_guard(cap, client):
    from floe_guard import BudgetExceeded, BudgetGuard, SqliteStore
    from floe_guard.integrations.openai import guarded_completion

    guard = BudgetGuard(float(cap), window="utc-day", store=SqliteStore("floe.db"), on_block=lambda *_: None)
    return Guarded(
        lambda **request: guarded_completion(guard, client, **request),
        BudgetExceeded,
        lambda: float(cap) - guard.remaining_usd,
    )


def snipz(cap, client):
    from snipz import BudgetExceededError, Pricing, Scope
    from snipz.estimators import OpenAIEstimator
    from snipz.sync import Budget

    path, scope, pricing, estimator = "snipz.db", Scope("user", "u"), Pricing.default(), OpenAIEstimator()
    budget = Budget(path)
    budget.migrate()
    budget.set_limit(scope, Decimal(cap) * 100)

    def create(**request):
        model = request["model"]

        def cents(read, written):
            return pricing.cost(provider="openai", model=model, input_tokens=read, output_tokens=written)

        # It leaves the estimate to the caller, who must guess when the request has no output cap.
        longest = request.get("max_tokens", 4096)
        tokens = estimator.estimate_messages(request["messages"], model=model, max_output_tokens=longest)
        with budget.reserve(scope, cents(*tokens)) as hold:
            usage = client.chat.completions.create(**request).usage
            hold.observe(cents(usage.prompt_tokens, usage.completion_tokens))

    def counted():  # it has no call that reads a balance
        with closing(sqlite3.connect(path)) as ledger:
            return ledger.execute("SELECT total(actual_cents) / 100 FROM snipz_ledger").fetchone()[0]

    return Guarded(create, BudgetExceededError, counted)


ADAPTERS = {
    "budgetguard-llm": budgetguard,
    "litellm": litellm,
    "agentbudget": agentbudget,
    "agent-budget-guard": agent_budget_guard,
    "agentguard47": agentguard47,
    "floe-guard": floe_guard,
    "snipz": snipz,
}
# These count in memory. litellm also writes a file, but reads it only when it starts.
ONE_PROCESS_ONLY = {litellm, agentbudget, agent_budget_guard}
