"""Task trees: who pays, limits, and cancellation."""

import asyncio
import contextlib
import contextvars
import functools
import multiprocessing
import multiprocessing.pool
import os
import queue
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor

import openai
import pytest

import budgetguard
from budgetguard import (
    BudgetExceeded,
    Cancelled,
    ConfigError,
    Guard,
    LimitExceeded,
    OperationConflict,
    Unattributed,
)
from budgetguard.testing import Reply
from tests.support import (
    Clock,
    D,
    chat,
    eventually,
    in_processes,
    in_threads,
    outcome,
    processes,
    records,
    states,
    used,
)

on_both = pytest.mark.usefixtures("both_databases")


def test_a_task_follows_its_code_into_pools_executors_asyncio_and_threads(guard, gpt, provider):
    client, async_client = gpt(guard), gpt(guard, openai.AsyncOpenAI)

    async def from_a_loop():
        await asyncio.get_running_loop().run_in_executor(None, chat, client)
        await asyncio.create_task(chat(async_client))
        await asyncio.to_thread(chat, client)

    with ThreadPoolExecutor(1) as pool:
        with guard.task(tenant="acme") as job:
            pool.submit(chat, client).result()
            asyncio.run(from_a_loop())
            (thread := threading.Thread(target=chat, args=(client,))).start()
            thread.join()
        assert job.balance().spent == provider.bill
        pool.submit(chat, client).result()  # the same worker, which must not keep the old task
        with guard.task(tenant="other"):
            pool.submit(chat, client).result()
    assert [record.tenant for record in records(guard)] == ["acme"] * 5 + [None, "other"]


def test_a_long_lived_thread_neither_escapes_nor_bills_the_wrong_tenant(guard, gpt):
    client, work, results = gpt(guard), queue.Queue(), queue.Queue()

    def run(job):
        work.put(job)
        return results.get(timeout=30)

    def for_tenant(tenant):
        with guard.task(tenant=tenant):
            return chat(client)

    with guard.task(tenant="acme") as first:
        threading.Thread(target=lambda: [results.put(outcome(job)) for job in iter(work.get, None)]).start()
        run(lambda: for_tenant("acme"))
        run(lambda: for_tenant("other"))
    assert isinstance(run(lambda: chat(client)), Unattributed)
    run(lambda: for_tenant("acme"))
    work.put(None)
    assert [(r.tenant, first.id in r.lineage) for r in records(guard)] == [
        ("acme", True),
        ("other", False),
        ("acme", False),
    ]


@on_both
def test_children_that_ask_for_more_stay_within_the_root(guard, gpt, provider):
    provider.reply, client = Reply(output_tokens=10_000), gpt(guard)

    def child(_):
        with guard.task(cap="$5"):
            while True:
                chat(client, max_tokens=10_000)

    with guard.task(cap="$1") as root:
        assert all(isinstance(result, BudgetExceeded) for result in in_threads(3, child))
    tree = guard.trace(root.id)
    assert D("0.9") < provider.bill == tree.balance.spent == sum(c.balance.spent for c in tree.children) <= 1
    assert [tree.state, *(child.state for child in tree.children)] == ["done", "failed", "failed", "failed"]


def test_identity_can_be_added_but_never_changed(guard, gpt, provider):
    bound = guard.wrap(gpt(guard), tenant="acme")
    chat(bound.with_options(timeout=5), user="someone-else")
    with guard.task(tenant="acme"), guard.task(user="u1", cost_center="ads"):
        chat(bound)
        with pytest.raises(OperationConflict, match="user"), guard.task(user="u2"):
            pass
    with guard.task(tenant="other"), pytest.raises(Unattributed, match="bound to tenant 'acme'"):
        chat(bound)
    with pytest.raises(ConfigError, match="already bound"):
        guard.wrap(bound, tenant="other")
    assert [(r.tenant, r.user, r.cost_center) for r in records(guard)] == [
        ("acme", None, None),
        ("acme", "u1", "ads"),
    ]


def test_a_task_binds_the_clients_of_any_guard(guard, gpt):
    with budgetguard.task(cap=0), pytest.raises(BudgetExceeded):
        chat(gpt(guard))


def join_and_reserve(ledger, task_id, key):
    guard = Guard({}, ledger=ledger)
    with guard.task(id=task_id), guard.task(name=key):
        return guard.reserve(key, 4).state


@on_both
def test_other_processes_join_by_id_with_the_whole_tree(guard, ledger):
    with guard.task(cap=10, tenant="acme") as root, guard.task() as child:
        results = in_processes(join_and_reserve, [(ledger, child.id, f"k{n}") for n in range(3)])
    assert results.count("reserved") == 2
    assert used(root.balance()) == used(guard.balance(tenant="acme")) == (0, 8, 0)  # leaving frees no hold
    eventually(lambda: len(guard.trace(root.id).children[0].children) >= 2)


@on_both
def test_a_retried_job_continues_its_budget(make_guard):
    guard = make_guard(tasks={"cap": 99})
    with guard.task(id="job", cap=5, tenant="acme", max_steps=9):
        guard.reserve("a", 4).settle(4)
    for same in ({}, {"cap": "$5", "tenant": "acme", "name": "only a label"}):
        with guard.task(id="job", **same), pytest.raises(BudgetExceeded):
            guard.reserve("b", 2)
    for other in ({"cap": 6}, {"tenant": "other"}, {"user": "u"}, {"max_steps": 10}):
        with pytest.raises(OperationConflict, match=next(iter(other))), guard.task(id="job", **other):
            pass
    with guard.task(cap=0), pytest.raises(OperationConflict, match="parent"), guard.task(id="job"):
        pass


@on_both
def test_steps_and_repeats_count_the_subtree_in_every_process(make_guard, gpt):
    guard, other = make_guard(), make_guard()
    with guard.task(id="job", max_steps=3, max_repeats=1):
        chat(gpt(guard))
    with other.task(id="job"), other.task():
        chat(gpt(other))
        with pytest.raises(LimitExceeded, match="max_repeats"):
            chat(gpt(other))
        chat(gpt(other), temperature=0)
        with pytest.raises(LimitExceeded, match="max_steps = 3") as refusal:
            other.reserve("k", 1)
    assert refusal.value.limit == "max_steps"


def test_the_sdks_own_retry_is_a_step_but_not_a_repeat(guard, gpt, provider):
    provider.script(Reply(status=500, headers={"retry-after-ms": "1"}))
    with guard.task(max_repeats=0):
        chat(gpt(guard, max_retries=1))
    assert states(guard) == ["released", "settled"]


@on_both
def test_elapsed_time_runs_from_the_first_opening(guard):
    with guard.task(max_seconds=60), guard.task():
        reserved = guard.reserve("early", 1)
        Clock(guard).now += 61
        for late in (lambda: guard.reserve("late", 1), reserved.submit):
            with pytest.raises(LimitExceeded, match="max_seconds"):
                late()


def test_depth_and_sizes(guard, gpt, provider):
    with (
        guard.task(max_depth=1, max_input_bytes=200, max_output_tokens=300),
        guard.task(max_output_tokens=900),
    ):
        with pytest.raises(LimitExceeded, match="max_depth"), guard.task():
            pass
        with pytest.raises(LimitExceeded, match="max_input_bytes"):
            chat(gpt(guard), messages=[{"role": "user", "content": "x" * 200}])
        chat(gpt(guard), max_tokens=5000)
    assert [request.body["max_tokens"] for request in provider.requests] == [300]
    with pytest.raises(ConfigError, match="did you mean max_steps"):
        guard.task(max_step=1)


def hold_a_slot(ledger, has_slot):
    guard = Guard({"child_lease_seconds": 2}, ledger=ledger)
    with guard.task(id="job"), guard.task():
        has_slot.set()
        threading.Event().wait(120)


@on_both
def test_a_live_child_keeps_its_slot_and_a_dead_one_loses_it(guard, ledger):
    def open_child():
        with guard.task():
            return "opened"

    with guard.task(id="job", max_children=1):
        assert open_child() == open_child()
        guard.ledger.catch_up()
        (
            worker := processes.Process(target=hold_a_slot, args=(ledger, has_slot := processes.Event()))
        ).start()
        assert has_slot.wait(60)
        threading.Event().wait(2.5)  # past its first lease
        assert isinstance(outcome(open_child), LimitExceeded)
        os.kill(worker.pid, 9)
        eventually(lambda: outcome(open_child) == "opened")


def cancel(ledger, task_id):
    Guard({}, ledger=ledger).admin.cancel(task_id, reason="user left")


@on_both
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_cancel_from_another_process_closes_a_silent_stream(guard, gpt, provider, ledger, is_async):
    provider.reply = Reply(fault="stall")

    async def read_until_cancelled(root):
        stream = chat(gpt(guard, openai.AsyncOpenAI if is_async else openai.OpenAI), stream=True)
        stream = await stream if is_async else stream
        processes.Process(target=cancel, args=(ledger, root.id)).start()
        return [chunk async for chunk in stream] if is_async else list(stream)

    with guard.task() as root, guard.task() as child:
        assert not child.cancelled
        assert isinstance(outcome(read_until_cancelled, root), Cancelled)
        assert budgetguard.current_task().cancelled
        for stopped in (lambda: chat(gpt(guard)), child.raise_if_cancelled):
            with pytest.raises(Cancelled, match="user left"):
                stopped()
    assert states(guard) == ["unknown"]
    assert guard.trace(child.id).state == "cancelled"


@on_both
@pytest.mark.parametrize(
    "switch",
    [{"tenant": "acme"}, {"model": "fake-model"}, {"provider": "openai"}, {"tool": "web_search"}, {}],
)
def test_a_kill_switch_stops_dispatch_everywhere_and_erases_nothing(make_guard, gpt, provider, switch):
    guard, operator = make_guard(ceilings={"web_search": 1}), make_guard()
    with guard.task(tenant="acme"):
        chat(gpt(guard), web_search_options={})
        operator.admin.stop(**switch, by="ops", reason="incident")
        with pytest.raises(Cancelled, match=r"kill switch .*incident"):
            chat(gpt(guard), web_search_options={})
        assert guard.balance().spent == provider.bill
        operator.admin.resume(**switch)
        chat(gpt(guard), web_search_options={})
    assert len(provider.requests) == 2


def test_a_reservation_cannot_be_submitted_after_a_cancel(guard):
    with guard.task() as job:
        operation = guard.reserve("k", 1)
        job.cancel()
        with pytest.raises(Cancelled):
            operation.submit()
    assert operation.release().state == "released"


def reserve_one(ledger, key):
    return Guard({}, ledger=ledger).reserve(key, 1).state


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_process_pool_charges_the_task_that_submitted_the_work(guard, ledger, method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        with guard.task(tenant="first"):
            pool.submit(reserve_one, ledger, "a").result()
        with guard.task(tenant="second", cap=1):
            pool.submit(reserve_one, ledger, "b").result()
            assert isinstance(pool.submit(reserve_one, ledger, "c").exception(), BudgetExceeded)
        pool.submit(reserve_one, ledger, "d").result()
    assert [record.tenant for record in records(guard)] == ["first", "second", None]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", [multiprocessing.get_context("fork").Pool, multiprocessing.pool.ThreadPool])
def test_a_pool_made_in_one_task_charges_those_that_hand_it_work(guard, ledger, kind):
    reserve = functools.partial(reserve_one, ledger)
    ways = {
        "apply": lambda key: pool.apply(reserve, (key,)),
        "apply_async": lambda key: pool.apply_async(func=reserve, args=(key,)).get(),
        "map": lambda key: pool.map(reserve, [key]),
        "map_async": lambda key: pool.map_async(reserve, [key]).get(),
        "starmap": lambda key: pool.starmap(reserve, [(key,)]),
        "starmap_async": lambda key: pool.starmap_async(reserve, [(key,)]).get(),
        "imap": lambda key: list(pool.imap(reserve, [key])),
        "imap_unordered": lambda key: list(pool.imap_unordered(reserve, [key])),
        "callback": lambda key: pool.apply_async(str, (key,), {}, reserve).get(),
        "lazy input": lambda key: list(pool.imap(str, map(reserve, [key]))),
    }
    with guard.task(tenant="first"):
        pool = kind(1)
    with pool:
        for name, way in ways.items():
            with guard.task(tenant=name):
                way(name)
        pool.apply(reserve, ("outside",))
    charged = {record.name: record.tenant for record in records(guard)}
    assert charged == {name: name for name in ways} | {"outside": None}


def test_a_done_callback_belongs_to_the_task_that_added_it(guard):
    future = Future()
    with guard.task(tenant="second"):
        future.add_done_callback(lambda _: guard.reserve("k", 1))
    with guard.task(tenant="first"):
        future.set_result(None)
    assert records(guard)[0].tenant == "second"


def test_a_generator_keeps_its_task_when_each_item_runs_in_a_new_context(guard):
    def items():
        with guard.task(cap=2):
            for number in range(3):
                with guard.task():
                    yield guard.reserve(f"k{number}", 1)

    generator = items()
    results = [outcome(contextvars.copy_context().run, next, generator) for _ in range(3)]
    assert [type(result).__name__ for result in results] == ["Operation", "Operation", "BudgetExceeded"]


def test_a_generator_keeps_a_task_that_a_helper_opened_for_it(guard):
    @contextlib.contextmanager
    def billed():
        with contextlib.ExitStack() as stack:
            yield stack.enter_context(guard.task(tenant="acme"))

    def items():
        with billed():
            yield from (guard.reserve(key, 1) for key in "ab")

    generator = items()
    while contextvars.copy_context().run(next, generator, None):
        pass
    assert [record.tenant for record in records(guard)] == ["acme", "acme"]


def test_asyncio_tasks_that_a_resumed_generator_starts_are_in_its_task(guard, gpt):
    async def items(client):
        async with guard.task(tenant="acme"):
            yield
            yield await asyncio.gather(chat(client), chat(client))

    async def read():
        generator = items(gpt(guard, openai.AsyncOpenAI))
        for _ in range(3):
            await asyncio.ensure_future(anext(generator, None))

    asyncio.run(read())
    assert [record.tenant for record in records(guard)] == ["acme", "acme"]


def test_a_block_that_ends_around_an_unfinished_generator_is_over(guard):
    def items():
        with guard.task():
            yield

    unfinished = []
    for tenant in ("first", "second"):
        with guard.task(tenant=tenant):
            unfinished.append(generator := items())
            next(generator)
            guard.reserve(tenant, 1)
    guard.reserve("outside", 1)
    for generator in unfinished:
        generator.close()
    assert [record.tenant for record in records(guard)] == ["first", "second", None]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_worker_forked_inside_a_generator_does_not_keep_its_task(guard, ledger):
    def items(tenant):
        with guard.task(tenant=tenant):
            yield pool.submit(reserve_one, ledger, tenant).result()

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        for tenant in ("first", "second"):
            list(items(tenant))
    assert [record.tenant for record in records(guard)] == ["first", "second"]


def test_work_from_outside_any_task_is_in_the_one_that_the_workers_initializer_opened(guard):
    with multiprocessing.pool.ThreadPool(1, guard.task(tenant="acme").__enter__) as pool:
        pool.apply(guard.reserve, ("k", 1))
    assert records(guard)[0].tenant == "acme"


def test_a_generator_that_drives_an_event_loop_leaves_its_other_tasks_alone(guard):
    async def other(go):
        async with guard.task(tenant="other"):
            await go.wait()
            guard.reserve("k", 1)

    def items():
        with guard.task(tenant="stream"):
            go.set()
            yield loop.run_until_complete(waiting)

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        waiting = loop.create_task(other(go := asyncio.Event()))
        loop.run_until_complete(asyncio.sleep(0))
        list(items())
    assert records(guard)[0].tenant == "other"


def test_a_thread_cannot_leave_its_task_by_naming_another_cost_center(guard):
    results = []
    with guard.task(cost_center="a"):
        thread = threading.Thread(
            target=lambda: results.append(outcome(guard.task(cost_center="b").__enter__))
        )
        thread.start()
        thread.join()
    assert isinstance(results[0], OperationConflict)


def test_a_generator_that_is_left_does_not_leave_its_task_behind(guard):
    async def items():
        async with guard.task(tenant="first"):
            yield

    async def leave():
        await anext(generator := items())
        await asyncio.ensure_future(generator.aclose())  # as the loop does for an abandoned one
        return budgetguard.current_task()

    assert asyncio.run(leave()) is None


def test_a_task_that_is_not_yet_entered_has_its_terms_and_its_state(guard):
    with guard.task(id=(job := guard.task(cap=1)).id), pytest.raises(BudgetExceeded):
        guard.reserve("k", 2)
    job.cancel()
    assert guard.task(id=job.id).cancelled


def open_a_child(ledger):
    guard = Guard({}, ledger=ledger)
    with guard.task(id="job"), guard.task():
        return "opened"


def test_a_worker_process_returns_its_slot_before_it_ends(guard, ledger):
    with guard.task(id="job", max_children=1):
        assert [in_processes(open_a_child, [(ledger,)]) for _ in range(3)] == [["opened"]] * 3
