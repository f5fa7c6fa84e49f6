"""The whole ledger against a simple model, with two guards as two processes."""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from budgetguard import BudgetExceeded, Cancelled, OperationConflict
from budgetguard.ledger.schema import head, metadata
from tests.support import Clock, outcome, used

DAY, START = 86400, 86400 * 25_000
KEYS, TENANTS, WORKERS, AMOUNTS = (
    st.sampled_from("abc"),
    st.sampled_from("xy"),
    st.integers(0, 1),
    st.integers(0, 9),
)


@dataclass
class Expected:
    hold: int
    amount: int
    state: str
    day: int
    due: float
    first_cost: int | None = None


def test_the_ledger_follows_the_model(both_databases, make_guard):
    guards = [make_guard(service={"total": 25}, tenants={"*": {"daily": 10}}) for _ in range(2)]
    clocks = [Clock(guard) for guard in guards]

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            for guard in guards:
                guard.ledger.catch_up()
                guard.close()
            tables = [table for table in metadata.sorted_tables if table is not head]
            guards[0].ledger.database.exclusively(
                "reset", lambda c: [c.execute(table.delete()) for table in tables]
            )
            self.operations, self.ids, self.caps, self.stopped, self.now = (
                {},
                {},
                {"x": 10, "y": 10},
                set(),
                START,
            )
            self.pass_time(0)

        def used(self, tenant=None):
            own = [
                o
                for (t, _), o in self.operations.items()
                if not tenant or (t == tenant and o.day == self.now // DAY)
            ]
            shares = ("settled",), ("reserved", "submitted"), ("unknown",)
            return tuple(sum(o.amount for o in own if o.state in share) for share in shares)

        @rule(seconds=st.sampled_from([1, 700, 1000, DAY]))
        def pass_time(self, seconds):
            self.now = clocks[0].now = clocks[1].now = self.now + seconds
            for expected in self.operations.values():
                if expected.due <= self.now and expected.state == "reserved":
                    expected.state, expected.amount = "released", 0
                elif expected.due <= self.now and expected.state == "submitted":
                    expected.state = "unknown"

        @rule(worker=WORKERS, tenant=TENANTS, cap=st.integers(0, 20))
        def set_cap(self, worker, tenant, cap):
            guards[worker].set_cap(cap, tenant=tenant)
            self.caps[tenant] = cap

        @rule(worker=WORKERS, tenant=TENANTS)
        def flip_the_kill_switch(self, worker, tenant):
            self.stopped ^= {tenant}
            (guards[worker].admin.stop if tenant in self.stopped else guards[worker].admin.resume)(
                tenant=tenant
            )

        @rule(worker=WORKERS, tenant=TENANTS, key=KEYS, amount=AMOUNTS)
        def reserve(self, worker, tenant, key, amount):
            with guards[worker].task(tenant=tenant):
                result = outcome(guards[worker].reserve, key, amount)
            known = self.operations.get((tenant, key))
            if known and known.hold != amount:
                assert isinstance(result, OperationConflict)
            elif known and known.state != "released":
                assert result.state == known.state
            elif tenant in self.stopped:
                assert isinstance(result, Cancelled)
            elif sum(self.used()) + amount > 25 or sum(self.used(tenant)) + amount > self.caps[tenant]:
                assert isinstance(result, BudgetExceeded)
            else:
                self.operations[tenant, key] = Expected(
                    amount, amount, "reserved", self.now // DAY, self.now + 900
                )
                self.ids[tenant, key] = result.id

        @rule(
            data=st.data(),
            worker=WORKERS,
            cost=AMOUNTS,
            step=st.sampled_from(["submit", "settle", "release", "mark_unknown", "correct"]),
        )
        def take_a_step(self, data, worker, cost, step):
            if not self.operations:
                return
            name = data.draw(st.sampled_from(sorted(self.operations)))
            expected, operation = self.operations[name], guards[worker].admin.operation(self.ids[name])
            arguments = {"settle": (cost,), "correct": (cost,)}.get(step, ())
            options = {"by": "ops", "reason": "test"} if step == "correct" else {}
            result, error = outcome(lambda: getattr(operation, step)(*arguments, **options)), None
            is_open = expected.state in ("reserved", "submitted", "unknown")
            if step == "submit" and expected.state == "reserved" and name[0] not in self.stopped:
                expected.state, expected.due = "submitted", self.now + 660
            elif step == "submit":
                error = Cancelled if expected.state == "reserved" else OperationConflict
            elif step == "settle" and expected.state != "settled":
                expected.state, expected.amount, expected.first_cost = "settled", cost, cost
            elif step == "settle" and cost not in (expected.amount, expected.first_cost):
                error = OperationConflict
            elif step == "correct" and expected.state == "settled":
                expected.amount = cost
            elif step == "correct":
                error = OperationConflict
            elif step == "release" and is_open:
                expected.state, expected.amount = "released", 0
            elif step == "mark_unknown" and is_open:
                expected.state = "unknown"
            assert (
                isinstance(result, error)
                if error
                else (result.state, result.amount) == (expected.state, expected.amount)
            )

        @invariant()
        def balances_match(self):
            assert used(guards[0].balance()) == self.used()
            for tenant in "xy":
                assert used(guards[1].balance(tenant=tenant)) == self.used(tenant)

        def teardown(self):
            assert guards[0].audit().ok

    run_state_machine_as_test(Machine, settings=settings(max_examples=25, stateful_step_count=40))
