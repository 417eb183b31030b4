"""Actors in real processes."""

import abc
import asyncio
import collections
import enum
import gc
import os
import signal
import threading
import time
import typing
from dataclasses import dataclass

import numpy as np
import pytest

import troupe


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        with troupe.start(3) as node:
            yield node


class Refusal(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what}: {why}")
        self.why = why


class Worker(troupe.Actor):
    def __init__(self, first=0, *, step=1):
        self.count = first
        self.step = step
        self.seen = []

    def add(self):
        self.count += self.step
        return self.count

    def note(self, value):
        self.seen.append(value)

    def do(self, work, *arguments):
        return work(self, *arguments)


def on(actor, work, *arguments):
    return actor.do(work, *arguments).get(60)


@pytest.mark.parametrize("rank", [0, 1])
def test_calls_run_in_order_on_one_thread_of_that_rank(job, rank):
    worker = job.spawn(Worker, 10, step=2, rank=rank)
    assert [call.get() for call in [worker.add() for _ in range(3000)]] == list(range(12, 6012, 2))
    places = {on(worker, lambda own: (own.node.rank, os.getpid(), threading.get_ident())) for _ in range(20)}
    ((seen_rank, pid, thread),) = places
    assert (seen_rank, pid == os.getpid()) == (rank, rank == 0)
    assert (pid, thread) != (os.getpid(), threading.get_ident())


def test_a_group_gives_values_in_order_and_its_members_form_a_collective(job):
    def total(own):
        values = np.array([own.place.position + 1.0])
        own.siblings().allreduce(values)
        return own.node.rank, values[0]

    assert job.spawn_group(Worker).add().get() == [1, 1, 1]
    assert on(job.spawn_group(Worker, ranks=[2, 1, 2]), total) == [(2, 6), (1, 6), (2, 6)]


def test_a_group_fails_as_soon_as_one_member_does(job):
    def fail_or_wait(own):
        if own.place.position == 1:
            raise KeyError("second")
        own.node.find("nobody yet").add().get()

    group = job.spawn_group(Worker, ranks=[1, 2])
    with pytest.raises(KeyError, match="second"):
        on(group, fail_or_wait)
    job.give_name(job.spawn(Worker), "nobody yet")


def test_an_exception_keeps_its_type_and_traceback_and_the_actor_goes_on(job):
    def refuse(_own):
        raise Refusal("the order", "too late")

    worker = job.spawn(Worker, rank=1)
    with pytest.raises(Refusal, match=r"^the order: too late$") as raised:
        on(worker, refuse)
    assert raised.value.why == "too late"
    assert "in Worker on rank 1" in str(raised.value.__cause__)
    assert 'raise Refusal("the order", "too late")' in str(raised.value.__cause__)
    with pytest.raises(AttributeError, match="subtract"):
        worker.subtract().get()
    with pytest.raises(TypeError, match="cannot pickle"):
        on(worker, lambda _: threading.Lock())
    assert worker.add().get() == 1


def test_an_exception_that_cannot_travel_arrives_as_its_text(job):
    def refuse(_own):
        raise ValueError("held", threading.Lock())

    with pytest.raises(troupe.Error, match=r"ValueError: .'held'"):
        on(job.spawn(Worker, rank=1), refuse)


def test_spawn_raises_what_the_constructor_does(job):
    with pytest.raises(TypeError, match="colour"):
        job.spawn(Worker, colour=1, rank=1)
    with pytest.raises(troupe.Error, match=r"not a subclass of troupe\.Actor"):
        job.spawn(dict)
    with pytest.raises(troupe.Error, match="rank 7"):
        job.spawn(Worker, rank=7)


def test_an_exception_that_nobody_asks_for_is_logged(job, capfd):
    worker = job.spawn(Worker, rank=1)
    worker.do(lambda _: 1 / 0)
    worker.add().get()
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_a_call_goes_on_after_a_timeout(job):
    call = job.find("late").add()
    with pytest.raises(troupe.Error, match=r"late.* to add has not come within 0\.01 s") as raised:
        call.get(0.01)
    assert (raised.value.code, call.done()) == ("timed_out", False)
    job.give_name(job.spawn(Worker, 4, rank=2), "late")
    assert (call.get(), call.get(), call.done()) == (5, 5, True)


def test_handles_travel_and_futures_do_not(job):
    first, second = job.spawn(Worker, rank=1), job.spawn(Worker, 100, rank=2)
    assert on(first, lambda _, others: others["a"].add().get(), {"a": second}) == 101
    assert on(first, lambda own: own.handle) == first != second
    assert on(first, lambda _, group: group.add().get(), job.spawn_group(Worker, ranks=[0, 2])) == [1, 1]
    with pytest.raises(troupe.Error, match="a future cannot travel"):
        first.note(second.add())


def test_an_actor_that_would_block_on_itself_is_told(job):
    with pytest.raises(troupe.Error, match="only it can complete"):
        on(job.spawn(Worker, rank=1), lambda own: own.handle.add().get())


def test_stop_comes_after_earlier_calls_and_closes_what_the_actor_has_made(job):
    worker = job.spawn(Worker, rank=1)
    on(worker, lambda own: own.note(troupe.Publisher(own.node, "held")))
    last = worker.add()
    job.stop(worker).get()
    assert (last.get(), job.await_end(worker).get()) == (1, None)
    with pytest.raises(troupe.Error, match="has ended"):
        worker.add().get()
    again = troupe.Publisher(job, "held")
    again.publish(3)
    assert troupe.Subscriber(job, "held").next().get() == 3


def test_a_supervisor_starts_a_failed_actor_afresh_until_its_restarts_run_out(job):
    worker = job.supervise(Worker, 7, name="kept", ranks=[1], max_restarts=1)
    assert worker.add().get() == 8
    instance = on(worker, lambda own: own.quit(OSError("first")) or own.handle)
    with pytest.raises(troupe.Error, match="OSError: first"):
        job.await_end(instance).get()
    assert job.find("kept").add().get() == 8
    worker.do(lambda own: own.quit(OSError("second")))
    with pytest.raises(troupe.Error, match=r"gave up on 'kept'.*first"):
        job.await_end(worker).get()
    with pytest.raises(troupe.Error, match=r"gave up on 'broken'.*colour"):
        job.supervise(Worker, colour=1, name="broken", ranks=[2])


def test_a_dead_process_fails_its_calls_and_its_supervised_actors_move():
    with troupe.start(3) as node:
        plain, kept = node.spawn(Worker, rank=1), node.supervise(Worker, name="kept", ranks=[1, 2])
        pid = on(plain, lambda _: os.getpid())
        call = plain.do(lambda _: time.sleep(600))
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(troupe.Error, match="rank 1") as raised:
            call.get(60)
        assert raised.value.code == "lost_peer"
        assert on(kept, lambda own: own.node.rank) == 2
    with pytest.raises(troupe.Error, match="left the job"):
        kept.add().get()


class Mailbox(troupe.Actor):
    def __init__(self):
        self.letters = asyncio.Queue()
        self.started = []

    async def put(self, letter):
        self.started.append(letter)
        await self.letters.put(letter)

    async def take(self, patience=None):
        self.started.append("take")
        return await asyncio.wait_for(self.letters.get(), patience)

    async def gather(self, workers):
        return await asyncio.gather(*(one.add() for one in workers), asyncio.to_thread(pow, 2, 5))

    async def echo(self, letter):
        await self.handle.put(letter)
        return await self.handle.take()

    def history(self):
        return self.started

    def leave_behind(self):
        async def fail():
            await asyncio.sleep(0.001)
            raise KeyError("unseen")

        asyncio.create_task(fail())  # noqa: RUF006

    async def keep_failed_task(self):
        self.task = asyncio.create_task(self.take(0))
        await asyncio.wait([self.task])

    async def fail_after_a_letter(self):
        raise KeyError(await self.letters.get())


def test_async_methods_start_in_order_and_let_others_in(job):
    box = job.spawn(Mailbox, rank=1)
    waiting = box.take()
    box.put("a")
    assert (waiting.get(), box.history().get()) == ("a", ["take", "a"])
    with pytest.raises(TimeoutError):
        box.take(0.01).get()
    assert box.gather(list(job.spawn_group(Worker))).get() == [1, 1, 1, 32]
    assert box.echo("b").get() == "b"
    unanswered = box.take()
    job.stop(box)
    with pytest.raises(troupe.Error, match="has ended"):
        unanswered.get()


def test_a_task_that_fails_unseen_fails_its_actor(job):
    box = job.spawn(Mailbox, rank=1)
    box.leave_behind()
    with pytest.raises(troupe.Error, match="KeyError: 'unseen'"):
        job.await_end(box).get(60)


def test_failures_that_nobody_waits_for_any_more_are_logged(job, capfd, caplog):
    box = job.spawn(Mailbox)

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(box.fail_after_a_letter(), 0.01)

    asyncio.run(give_up())
    gc.collect()
    box.put("too late").get()
    box.keep_failed_task().get()
    job.stop(box).get()
    assert "KeyError: 'too late'" in capfd.readouterr().err
    assert "TimeoutError" in caplog.text


def test_a_programs_own_event_loop_can_await(job):
    box = job.spawn(Mailbox, rank=2)

    async def main():
        waiting = asyncio.ensure_future(box.take())
        await asyncio.sleep(0.01)
        await box.put(5)
        return await waiting

    assert asyncio.run(main()) == 5


def test_a_subscriber_gets_the_newest_value_and_loses_none_to_a_timeout(job):
    news, reader = troupe.Publisher(job, "news"), job.spawn(Worker, rank=1)
    for number in range(3):
        news.publish({"w": np.full(4, number)})
    on(reader, lambda own: own.note(troupe.Subscriber(own.node, "news")))
    assert on(reader, lambda own: own.seen[0].next().get())["w"].tolist() == [2] * 4
    with pytest.raises(troupe.Error, match="a new value of 'news' has not come"):
        on(reader, lambda own: own.seen[0].next().get(0.01))
    news.publish("last")
    assert on(reader, lambda own: own.seen[0].next().get()) == "last"


def test_a_class_that_comes_back_keeps_its_own_methods(job):
    calls = []

    @dataclass
    class Point:
        x: int

        def note(self):
            calls.append(self.x)

    back = on(job.spawn(Worker, rank=1), lambda _, point: type(point)(point.x + 1), Point(1))
    back.note()
    assert (type(back), calls) == (Point, [2])


def test_a_class_is_renewed_only_when_its_own_process_has_changed_it(job):
    class Tally(troupe.Actor):
        unit = 1
        total = 0

        def add(self):
            type(self).total += self.unit
            return self.total

    first = job.spawn(Tally, rank=1)
    assert [first.add().get(), job.spawn(Tally, rank=1).add().get(), first.add().get()] == [1, 2, 3]
    Tally.unit = 10
    assert job.spawn(Tally, rank=1).add().get() == 10


def test_a_value_stays_published_when_its_publisher_is_dropped(job):
    troupe.Publisher(job, "dropped").publish(4)
    assert troupe.Subscriber(job, "dropped").next().get(60) == 4
    with pytest.raises(troupe.Error, match="'dropped' has another publisher"):
        troupe.Publisher(job, "dropped")


def local_instances():
    """Classes made in several ways. None can be imported, so all travel by value."""
    kept = typing.TypeVar("kept")

    @dataclass
    class Plain:
        rate: float

    @dataclass(slots=True)
    class Slotted:
        rate: float

    @dataclass(slots=True, frozen=True, weakref_slot=True)
    class Frozen(typing.Generic[kept]):
        rate: kept

    class NoMoreSlots(Slotted):
        __slots__ = ()

    @dataclass
    class OneSlot(abc.ABC):
        __slots__ = "rate"
        rate: float

        @abc.abstractmethod
        def describe(self): ...

    class Concrete(OneSlot):
        def describe(self):
            return str(self.rate)

    class Named(typing.NamedTuple):
        rate: float

    class Extended(collections.namedtuple("Extended", "rate")):
        __slots__ = ()

    class Choice(enum.Enum):
        ONE = 1

    class Flags(enum.IntFlag):
        ONE = 1

    kinds = Plain, Slotted, Frozen, NoMoreSlots, Concrete, Named, Extended, Choice, Flags
    return [kind(1) for kind in kinds]


@pytest.mark.parametrize("value", local_instances(), ids=lambda value: type(value).__name__)
def test_a_local_class_goes_there_and_back(job, value):
    kind = type(value)
    same, made = on(job.spawn(Worker, rank=1), lambda _, given: (given, kind(1)), value)
    assert same == made == value
    assert type(same) is type(made) is kind


def test_common_mistakes_are_named(job):
    class Adapter(troupe.Actor):
        def __init__(self, rank=8):
            self.rank = rank

        def itself(self):
            return self

    adapter = job.spawn(Adapter, 4, rank=1)
    for mistake, text in (
        (lambda: job.spawn(Adapter, rank=1), "give that one by position"),
        (lambda: job.spawn(Adapter()), "not an instance"),
        (lambda: job.spawn(Worker, ranks=[1]), "spawn takes 'rank'"),
        (lambda: job.spawn_group(Worker, ranks=2), "a list of ranks"),
        (lambda: adapter.itself().get(), "send its `handle`"),
        (lambda: setattr(adapter, "rank", 2), "cannot set 'rank'"),
        (lambda: bool(job.spawn(Worker).add()), "neither true nor false"),
    ):
        with pytest.raises((troupe.Error, AttributeError, TypeError), match=text):
            mistake()


def test_a_parameter_service_and_a_training_run_work_inside_actors():
    def descend(own):
        client = troupe.ParameterClient(own.node)
        if client.begin_init():
            client.init("w", np.zeros(2, "f4"), troupe.Optimizer("sgd", 1))
            client.finish_init()
        client.push({"w": np.ones(2, "f4")})
        return client.pull(["w"])[0].values.tolist()

    def train(own):
        with troupe.Training(
            own.node,
            {"w": np.zeros(1, "f4")},
            samples=8,
            batch=4,
            slices=2,
            optimizer=troupe.Optimizer("sgd", 1),
        ) as run:
            for step in run:
                for part in step.slices:
                    part.gradient("w")[:] = len(part.samples)
                    part.report(0)
            return run.weight("w").tolist()

    with troupe.start(2) as node:
        workers = node.spawn_group(Worker)
        on(workers, lambda own: troupe.serve_parameters(own.node, wait=False))
        assert on(workers, descend) == [[-1, -1]] * 2
        assert on(workers, train) == [[-2]] * 2
