"""Paid things other than model calls, on both databases."""

import asyncio
import dataclasses
import functools
import inspect
import os
from datetime import date
from pathlib import Path

import pytest

from budgetguard import (
    ApprovalRequired,
    BudgetExceeded,
    ConfigError,
    Guard,
    NotCharged,
    OperationConflict,
    OutsideSpend,
    Receipt,
    Unbounded,
)
from budgetguard.testing import Reply
from tests.support import Clock, D, chat, in_threads, outcome, processes, records, states, used

pytestmark = pytest.mark.usefixtures("both_databases")
DAY = 86400


def receipt(operation_id, amount, **changes):
    return Receipt(
        **{"operation": operation_id, "origin": "shop", "merchant": "shop", "amount": amount, **changes}
    )


def kinds(results):
    return sorted(type(result).__name__ for result in results)


def test_two_concurrent_60s_against_100_give_one_reservation(make_guard):
    guards = [make_guard(service={"total": 100}) for _ in range(2)]
    assert kinds(in_threads(2, lambda n: guards[n].reserve(f"k{n}", 60))) == ["BudgetExceeded", "Operation"]
    assert guards[0].balance().held == 60


def test_the_same_operation_takes_nothing_more_and_is_submitted_once(make_guard):
    guards = [make_guard(service={"total": 60}) for _ in range(2)]
    held = [guard.reserve("order", 60, provider="shop") for guard in guards]
    assert held[0].id == held[1].id
    results = in_threads(2, lambda n: held[n].submit())
    assert kinds(results) == ["Operation", "OperationConflict"]
    loser = held[isinstance(results[1], OperationConflict)]
    assert loser.release().state == "submitted"  # it cannot free what the winner may have spent
    assert guards[0].balance().held == 60


@pytest.mark.parametrize(("amount", "provider"), [(999, "shop"), (5, "other"), ("5 EUR", "shop")])
def test_the_same_key_with_other_terms_is_a_conflict_before_any_other_check(guard, amount, provider):
    with guard.task(cap=5, tenant="acme") as job:
        guard.reserve("order", 5, provider="shop")
        job.cancel()
        with pytest.raises(OperationConflict):
            guard.reserve("order", amount, provider=provider)
    with guard.task(tenant="other"):  # a key names an operation within a tenant
        assert guard.reserve("order", amount, provider=provider).state == "reserved"


def test_a_purchase_split_across_children_uses_the_parents_budget_and_period(make_guard):
    guard = make_guard(tenants={"*": {"daily": 100}})

    def part(number):
        with guard.task(cap=100):
            return guard.reserve(f"part{number}", 40)

    for cap, admitted in ((70, 1), (500, 2)):
        with guard.task(tenant=f"t{cap}", cap=cap):
            assert kinds(in_threads(3, part)).count("Operation") == admitted


def test_a_timeout_keeps_its_hold_until_a_matching_receipt_also_in_a_later_period(make_guard):
    guard = make_guard(service={"daily": 50, "total": 100})
    clock = Clock(guard)
    order = guard.reserve("order", 50, provider="shop").submit().mark_unknown()
    clock.now += 30 * DAY  # far past the aging of model calls
    assert used(guard.balance(period="total")) == (0, 0, 50)
    for wrong in (
        {"origin": "forger"},
        {"merchant": "other"},
        {"operation": "op_other"},
        {"amount": "45 EUR"},
    ):
        with pytest.raises(OperationConflict):
            order.settle(receipt(order.id, **{"amount": 45, **wrong}))
    assert guard.admin.operation(order.id).settle(receipt(order.id, 45)).state == "settled"
    assert (used(guard.balance(period="total")), used(guard.balance(period="daily"))) == (
        (45, 0, 0),
        (0, 0, 0),
    )


def test_a_settlement_racing_a_release_counts_once(make_guard):
    guards = make_guard(), make_guard()
    for number in range(10):
        first, second = (guard.reserve(f"k{number}", 10) for guard in guards)
        first.submit()
        steps = [lambda first=first: first.settle(7), second.release][:: 1 if number % 2 else -1]
        in_threads(2, lambda n, steps=steps: steps[n]())
    assert used(guards[0].balance()) == (70, 0, 0)
    assert guards[0].audit().ok


def test_credits_wait_for_a_higher_cap(guard):
    with guard.task(cap="100 credits") as job:
        guard.reserve("earlier", "60 credits").settle("60 credits")
        c1 = guard.reserve("c1", "30 credits").submit()
        with pytest.raises(BudgetExceeded):
            guard.reserve("c2", "30 credits", wait=0.1)
        c1.settle("18 credits")
        assert (job.balance().spent, job.balance().available, job.balance().currency) == (78, 22, "credits")
        with pytest.raises(BudgetExceeded):
            guard.reserve("c2", "30 credits")
        guard.set_cap("110 credits", task=job.id)
        assert guard.reserve("c2", "30 credits").state == "reserved"


def test_every_capped_scope_needs_a_cap_in_the_currency(make_guard):
    guard = make_guard(service={"daily": ["$10", "5 EUR"]})
    guard.reserve("a", "5 EUR")
    with pytest.raises(Unbounded, match="not in credits"):
        guard.reserve("b", "1 credits")
    assert (guard.balance().available, guard.balance(currency="eur").available) == (10, 0)


def shop_tool(guard, folder, die):
    def lookup(key):
        return receipt(key, 3) if (folder / key).exists() else None

    @guard.paid("$5", provider="shop", key=lambda item: f"order-{item}", lookup=lookup)
    def buy(item, *, idempotency_key):
        with (folder / idempotency_key).open("a") as effects:
            effects.write(item)
        if die:
            os.kill(os.getpid(), 9)
        return receipt(idempotency_key, 3)

    return buy


def buy_and_die(ledger, folder):
    shop_tool(Guard({}, ledger=ledger), Path(folder), die=True)("book")


@pytest.mark.parametrize("resolver", ["retry", "reconcile"])
def test_a_worker_killed_after_the_effect_does_not_repeat_it(guard, ledger, tmp_path, resolver):
    (worker := processes.Process(target=buy_and_die, args=(ledger, str(tmp_path)))).start()
    worker.join()
    assert states(guard) == ["submitted"]
    buy = shop_tool(guard, tmp_path, die=False)
    if resolver == "reconcile":
        assert guard.admin.reconcile().resolved == 1
    assert buy("book").amount == 3
    assert [path.read_text() for path in tmp_path.glob("op_*")] == ["book"]
    assert used(guard.balance()) == (3, 0, 0)


def test_a_failed_tool_is_not_run_again_until_it_is_proved_unpaid(guard):
    runs, proof = [], []

    async def lookup(key):
        if proof:
            raise NotCharged

    @guard.paid(lambda n: n, key=lambda n: "order", lookup=lookup, cost=lambda result: result)
    async def buy(n, idempotency_key=None):
        runs.append(idempotency_key)
        if len(runs) == 1:
            raise TimeoutError
        return 1

    assert list(inspect.signature(buy).parameters) == ["n"]
    assert kinds([outcome(buy, 2), outcome(buy, 2)]) == ["OperationConflict", "TimeoutError"]
    assert used(guard.balance()) == (0, 0, 2)
    proof.append(True)
    assert asyncio.run(buy(2)) == 1
    assert runs == [records(guard)[0].key] * 2
    assert used(guard.balance()) == (1, 0, 0)


def test_a_tool_without_a_key_is_charged_for_each_call_unless_it_proves_no_charge(guard):
    @guard.paid("$0.01")
    def search(query):
        if not query:
            raise NotCharged("empty query")
        return [query]

    assert search("x") == search("x") == ["x"]
    assert kinds([outcome(search, ""), outcome(search)]) == ["NotCharged", "TypeError"]
    assert used(guard.balance()) == (D("0.02"), 0, 0)


def test_a_tool_with_no_maximum_needs_a_ceiling(make_guard):
    def crawl():
        return "pages"

    with pytest.raises(Unbounded, match=r"\[ceilings\] crawl"):
        make_guard().paid()(crawl)()
    guard = make_guard(ceilings={"crawl": 4})
    assert guard.paid()(crawl)() == "pages"
    assert [(r.basis, r.assumed, r.amount) for r in records(guard)] == [("ceiling", True, 4 * 10**9)]


def approval_for(guard, *terms, **options):
    with pytest.raises(ApprovalRequired) as refusal:
        guard.reserve(*terms, **options)
    return refusal.value.approval


def test_an_approval_is_bound_to_its_terms_and_used_once(make_guard):
    guard, asked = make_guard(approvals={"above": "$10", "providers": ["Wire"]}), []
    guard.on("approval", asked.append)
    guard.reserve("small", 10, provider="shop")
    approval_for(guard, "tiny", 1, provider="wire")
    first = approval_for(guard, "order", 50, provider="shop")
    assert approval_for(guard, "order", 50, provider="shop") == first
    guard.admin.approve(first, by="cfo")
    others = [
        ("order", 51, "shop"),
        ("order", 50, "other"),
        ("order", "50 EUR", "shop"),
        ("another", 50, "shop"),
    ]
    assert len({first, *(approval_for(guard, key, amount, provider=to) for key, amount, to in others)}) == 5
    assert guard.balance().held == 10
    guard.reserve("order", 40, provider="shop").release()
    assert approval_for(guard, "order", 40, provider="shop") != first
    assert len(asked) == 7


@pytest.mark.parametrize("ends_by", ["expiry", "period"])
def test_an_approval_ends_with_its_time_or_its_period(make_guard, ends_by):
    guard = make_guard(
        approvals={"above": 1, "valid_seconds": 9 * DAY},
        service={"daily" if ends_by == "period" else "total": 100},
    )
    clock = Clock(guard)
    first = approval_for(guard, "order", 50)
    guard.admin.approve(first, by="cfo", seconds=60 if ends_by == "expiry" else None)
    clock.now += DAY
    assert approval_for(guard, "order", 50) != first


def test_granting_again_never_claims_what_it_does_not_do(make_guard):
    clock = Clock(guard := make_guard(approvals={"above": 1}))
    approval = approval_for(guard, "order", 50)
    for _ in range(2):
        guard.admin.approve(approval, by="cfo", seconds=600)
    for passed, cause in ((0, "cannot change"), (601, "expired")):
        clock.now += passed
        with pytest.raises(OperationConflict, match=cause):
            guard.admin.approve(approval, by="cfo", seconds=7200)


def test_a_refused_purchase_does_not_use_up_its_approval_and_a_denial_stands(make_guard):
    guard = make_guard(approvals={"above": 1})
    guard.admin.approve(approval_for(guard, "order", 50), by="cfo")
    guard.set_cap(10)
    with pytest.raises(BudgetExceeded):
        guard.reserve("order", 50)
    guard.set_cap(100)
    guard.reserve("order", 50)
    guard.admin.deny(denied := approval_for(guard, "yacht", 20), by="cfo")
    with pytest.raises(ApprovalRequired, match="denied by cfo"):
        guard.reserve("yacht", 20)
    with pytest.raises(OperationConflict, match="denied"):
        guard.admin.approve(denied, by="intern")


def test_a_receipt_above_the_ceiling_counts_and_waits_for_review(make_guard):
    guard = make_guard(service={"total": 12, "owner": "finance"})
    order = guard.reserve("order", 10, provider="shop").submit()
    assert order.settle(receipt(order.id, 15)).overrun
    assert (order.hold, guard.balance().spent) == (10, 15)
    assert [(item.id, item.review, item.owner) for item in guard.queue()] == [(order.id, True, "finance")]
    guard.admin.settle(order.id, by="cfo", reason="shipping")
    assert (guard.queue(), guard.balance().spent) == ([], 15)


def test_fees_refunds_and_corrections_are_new_entries(guard):
    guard.reserve("trip", 100).submit().cancel(fee=20)
    order = guard.reserve("order", 10).submit().settle(10).refund(4, key="r1").refund(4, key="r1").settle(10)
    for wrong in (
        lambda: order.settle(9),
        lambda: order.refund(5, key="r1"),
        lambda: order.refund(7, key="r2"),
    ):
        with pytest.raises(OperationConflict):
            wrong()
    order.correct(5, by="ops", reason="invoice")
    journal = [(line.action, line.spent) for line in guard.trace(order.id).journal]
    assert journal == [
        ("reserved", 0),
        ("submitted", 0),
        ("settled", 10),
        ("refunded", -4),
        ("corrected", -1),
    ]
    assert guard.balance().spent == 25


def test_spend_made_elsewhere_is_all_or_none_and_counts_once(make_guard):
    guard = make_guard(tenants={"acme": {"daily": 5, "total": 100}})
    spends = [
        OutsideSpend("now", 9, tenant="acme"),
        OutsideSpend("old", 2, at=date(2020, 1, 1), tenant="acme"),
    ]
    with pytest.raises(ConfigError, match="future"):
        guard.admin.record([*spends, OutsideSpend("later", 1, at=date(2999, 1, 1))])
    assert [guard.admin.record(spends), guard.admin.record(spends)] == [2, 0]
    for change in ({"amount": 3}, {"at": date(2020, 1, 2)}, {"model": "gpt-4o"}):
        with pytest.raises(OperationConflict):
            guard.admin.record([dataclasses.replace(spends[1], **change)])
    assert [guard.balance(tenant="acme", period=period).spent for period in ("daily", "total")] == [9, 11]
    assert guard.audit().ok


def test_only_what_was_never_sent_expires_to_nothing(guard):
    clock = Clock(guard)
    unsent, sent = guard.reserve("unsent", 1), guard.reserve("sent", 2).submit()
    clock.now += 16 * 60
    assert used(guard.balance()) == (0, 0, 2)
    with pytest.raises(OperationConflict, match="reserve it again"):
        unsent.submit()
    again = guard.reserve("unsent", 1).submit()
    assert unsent.release().state == again.state == "submitted"  # the old handle proves nothing
    assert sent.release().settle(3).amount == 3  # a cost counts even after a release


def test_an_old_unknown_call_is_assumed_spent_and_still_correctable(guard, gpt, provider):
    provider.reply, clock = Reply(fault="drop"), Clock(guard)
    for _ in range(2):
        outcome(lambda: chat(gpt(guard)))
    first, second = guard.queue()
    assert first.details["evidence"] == "RemoteProtocolError"
    clock.now += 7 * DAY + 1
    assert used(guard.balance()) == (2 * first.hold, 0, 0)
    assert guard.trace(first.id).assumed
    guard.admin.release(first.id, by="ops", reason="not on the invoice")
    guard.admin.settle(second.id, amount="$0.001", by="ops", reason="invoice")
    assert used(guard.balance()) == (D("0.001"), 0, 0)
    assert (guard.trace(first.id).journal[-1].by, guard.trace(second.id).assumed) == ("ops", False)


def test_a_bulk_resolution_is_all_or_none(guard):
    unknown, settled = guard.reserve("a", 1).submit().mark_unknown(), guard.reserve("b", 2).settle(2)
    for other in (settled.id, "op_missing"):
        with pytest.raises(OperationConflict):
            guard.admin.release(unknown.id, other, by="ops", reason="bulk")
    assert used(guard.balance()) == (2, 0, 1)


def test_a_released_operation_is_admitted_again_for_the_task_that_asks(guard):
    with guard.task() as first:
        guard.reserve("order", 5).release()
    with guard.task() as second:
        order = guard.reserve("order", 5).submit().settle(4)
    assert (first.balance().spent, second.balance().spent) == (0, 4)
    assert [item.id for item in guard.trace(second.id).operations] == [order.id]
    assert len(guard.trace(order.id).journal) == 5 and guard.audit().ok


def test_a_worker_cannot_release_what_another_has_submitted(guard):
    mine, theirs = guard.reserve("order", 5), guard.reserve("order", 5)
    theirs.submit()
    assert mine.release().release().state == "submitted"
    assert theirs.release().state == "released"


def test_an_inner_tools_proof_does_not_free_the_outer_tools_hold(guard):
    @guard.paid(1)
    def hotel():
        raise NotCharged

    @guard.paid(5)
    def trip(idempotency_key, city):
        hotel()

    assert isinstance(outcome(trip, "Oslo"), NotCharged)
    assert states(guard) == ["unknown", "released"]


def test_a_tool_is_never_reconciled_by_its_namesakes_look_up(guard):
    def never_charged(key):
        raise NotCharged

    outcome(guard.paid(5, name="run")(lambda: 1 / 0))
    guard.paid(5, name="run", lookup=never_charged)(lambda: None)
    assert guard.admin.reconcile().resolved == 0


def test_misuses_of_paid_name_the_fix(make_guard):
    guard = make_guard(approvals={"above": 1})
    with pytest.raises(ConfigError, match="key="):
        guard.paid(5)(lambda: None)()
    with pytest.raises(ConfigError, match="parentheses"):
        guard.paid(lambda query: None)("query")


def test_an_async_tool_behind_a_plain_decorator_is_awaited(guard):
    async def buy():
        return "bought"

    tool = guard.paid("$1")(functools.wraps(buy)(lambda: buy()))

    async def call():
        return await tool()

    assert asyncio.run(call()) == "bought"
    assert used(guard.balance()) == (1, 0, 0)
