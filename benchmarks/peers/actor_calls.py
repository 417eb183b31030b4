"""Times Python actors, as lines of JSON: actor_calls.py troupe|monarch|ray|graph call|array|stream|group"""

import contextlib
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from timing import median_microseconds, print_figure

GROUP = 8
IN_FLIGHT = 100
ARRAY_BYTES = 16 << 20


@dataclass
class Contender:
    """Its actors have answered once, each in a process of its own."""

    call_one: Callable[[Any], Any]
    call_all: Callable[[Any], Any]
    get: Callable[[Any], Any]
    get_all: Callable[[Any], list[Any]]
    start_seconds: float | None


@contextlib.contextmanager
def with_troupe(count: int) -> Iterator[Contender]:
    import troupe

    class Echo(troupe.Actor):
        def echo(self, value: Any) -> Any:
            return value

    began = time.perf_counter()
    with troupe.start(count + 1) as node:
        group = node.spawn_group(Echo, ranks=range(1, count + 1))
        group.echo(None).get()
        yield Contender(
            group[0].echo, group.echo, troupe.Future.get, troupe.Future.get, time.perf_counter() - began
        )


@contextlib.contextmanager
def with_monarch(count: int) -> Iterator[Contender]:
    from monarch.actor import Actor, endpoint, this_host

    class Echo(Actor):  # type: ignore[misc]
        @endpoint  # type: ignore[untyped-decorator]
        def echo(self, value: Any) -> Any:
            return value

    began = time.perf_counter()
    processes = this_host().spawn_procs({"processes": count})
    group = processes.spawn("echo", Echo)
    group.echo.call(None).get()
    seconds = time.perf_counter() - began
    one = group.slice(processes=0).echo.call_one
    yield Contender(
        one, group.echo.call, lambda call: call.get(), lambda call: list(call.get().values()), seconds
    )
    processes.stop().get()


class RayEcho:
    def echo(self, value: Any) -> Any:
        return value


@contextlib.contextmanager
def ray_actors(count: int) -> Iterator[tuple[list[Any], float]]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        ray.init(include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1", _temp_dir=folder)
        actors = [ray.remote(RayEcho).options(enable_task_events=False).remote() for _ in range(count)]
        ray.get([actor.echo.remote(None) for actor in actors])
        yield actors, time.perf_counter() - began
        ray.shutdown()


@contextlib.contextmanager
def with_ray(count: int) -> Iterator[Contender]:
    import ray

    with ray_actors(count) as (actors, seconds):
        yield Contender(
            actors[0].echo.remote,
            lambda value: [one.echo.remote(value) for one in actors],
            ray.get,
            ray.get,
            seconds,
        )


@contextlib.contextmanager
def with_graph(count: int) -> Iterator[Contender]:
    os.environ.update(RAY_CGRAPH_get_timeout="100")  # Eight actors that spin on few cores take long to start.
    import ray
    from ray.dag import InputNode, MultiOutputNode

    with ray_actors(count) as (actors, _):
        with InputNode() as given:
            answers = [actor.echo.bind(given) for actor in actors]
        graph = (answers[0] if count == 1 else MultiOutputNode(answers)).experimental_compile(
            _buffer_size_bytes=ARRAY_BYTES + (1 << 20) if sys.argv[2] == "array" else 4096,
            _max_inflight_executions=IN_FLIGHT + 1 if sys.argv[2] == "stream" else 2,
        )
        yield Contender(graph.execute, graph.execute, ray.get, ray.get, None)
        graph.teardown()


def checked(call: Callable[[], Any], expected: object) -> Callable[[], None]:
    def work() -> None:
        if call() != expected:
            raise RuntimeError("the answer is wrong")

    return work


def time_small(one: Contender) -> None:
    work = checked(lambda: one.get(one.call_one(1)), 1)
    median_microseconds(500, lambda: None, work)
    print_figure("call", median_microseconds(5000, lambda: None, work))


def time_array(one: Contender) -> None:
    values = np.arange(ARRAY_BYTES // 4, dtype=np.float32)
    work = checked(lambda: float(one.get(one.call_one(values))[-1]), values[-1])
    print_figure("array", median_microseconds(50, lambda: None, work) / 1000)


def time_stream(one: Contender) -> None:
    calls = deque(one.call_one(1) for _ in range(IN_FLIGHT))

    def replace_oldest() -> int:
        answer: int = one.get(calls.popleft())
        calls.append(one.call_one(1))
        return answer

    for _ in range(5 * IN_FLIGHT):
        replace_oldest()
    count, began = 0, time.perf_counter()
    while time.perf_counter() - began < 2:
        count += replace_oldest()
    print_figure("stream", (time.perf_counter() - began) / count * 1e6)
    for call in calls:
        one.get(call)


def time_group(group: Contender) -> None:
    work = checked(lambda: group.get_all(group.call_all(1)), [1] * GROUP)
    print_figure("group", median_microseconds(500, lambda: None, work))
    if group.start_seconds is not None:
        print_figure("start", group.start_seconds)


if __name__ == "__main__":
    make = {"troupe": with_troupe, "monarch": with_monarch, "ray": with_ray, "graph": with_graph}[sys.argv[1]]
    measure = {"call": time_small, "array": time_array, "stream": time_stream, "group": time_group}[
        sys.argv[2]
    ]
    with make(GROUP if measure is time_group else 1) as contender:
        measure(contender)
