"""troupe.testing."""

import asyncio
import contextlib
import random

import numpy as np
import pytest

import troupe
from troupe.testing import LAUNCHER, Cluster, Crashed, Failure, Faults


class Peer(troupe.Actor):
    def rank(self):
        return self.node.rank

    def ask(self, other):
        return other.answer(self.handle).get()

    def answer(self, asker):
        return asker.rank().get()

    async def nap(self, seconds):
        await asyncio.sleep(seconds)
        return self.node.now()

    def echo(self, value):
        return value


def test_a_seed_decides_the_order_and_replays_it():
    def order_under(seed):
        order = []

        class Runner(troupe.Actor):
            async def run(self):
                await asyncio.sleep(random.random() * 1e-4)
                order.append(self.node.rank)

        cluster = Cluster(4, seed=seed)
        cluster.run(lambda node: node.spawn_group(Runner).run().get(), serve=True)
        return tuple(order), cluster.elapsed

    assert len({order_under(seed)[0] for seed in range(20)}) > 5
    assert order_under(3) == order_under(3)


def test_the_hash_covers_what_is_sent():
    def hash_with(value):
        cluster = Cluster(2)
        cluster.run(lambda node: node.spawn(Peer, rank=1).echo(np.full(3, value)).get(), serve=True)
        return cluster.trace_hash

    assert hash_with(1) == hash_with(1) != hash_with(2)


def test_time_is_virtual():
    def program(node):
        call = node.spawn(Peer, rank=1).nap(600)
        with pytest.raises(troupe.Error, match="has not come"):
            call.get(60)
        node.sleep(40)
        assert 100 < node.now() < 101
        assert 600 < call.get() < 601

    Cluster(2, failure_timeout=None).run(program, serve=True)


def test_a_deadlock_says_who_waits_for_whom():
    def program(node):
        first, second = node.spawn_group(Peer, ranks=[1, 2])
        first.ask(second).get()

    with pytest.raises(Failure, match="deadlock") as raised:
        Cluster(3).run(program, serve=True)
    assert "rank 0 waits for Peer on rank 1 to answer ask\n" in str(raised.value)
    assert "rank 1 waits for Peer on rank 2 to answer answer, called by Peer\n" in str(raised.value)
    assert "rank 2 waits for Peer on rank 1 to answer rank, called by Peer\n" in str(raised.value)


def test_a_programs_exception_is_the_cause_and_the_seed_is_named():
    def program(node):
        assert node.rank != 1, "not on this rank"
        node.barrier()

    with pytest.raises(Failure, match=r"(?s)rank 1 failed: AssertionError: not on.*TROUPE_SEED=5 ") as raised:
        Cluster(3, seed=5).run(program)
    assert isinstance(raised.value.__cause__, AssertionError)


def test_a_program_may_start_or_join_the_job_itself():
    seen = []

    def starts():
        with troupe.start(3) as node:
            seen.append(node.spawn_group(Peer).rank().get())

    def joins():
        values = np.ones(1)
        troupe.Group(troupe.join()).allreduce(values)
        seen.append(values[0])

    Cluster(3).run(starts, serve=True)
    Cluster(2).run(joins)
    assert seen == [[0, 1, 2], 2, 2]
    with pytest.raises(Failure, match="needs a cluster of 3"):
        Cluster(2).run(starts, serve=True)


def test_a_crash_unwinds_its_rank_and_a_restart_runs_the_program_again():
    events = []
    cluster = Cluster(2)

    def program(node):
        try:
            with contextlib.suppress(Exception):
                node.sleep(1 + 2 * (node.rank == 0))
            events.append(f"{node.rank} has ended")
        except Crashed:
            events.append(f"{node.rank} has crashed")
            raise

    cluster.at(0.5, lambda: cluster.restart(1))
    cluster.run(program)
    assert events == ["1 has crashed", "1 has ended", "0 has ended"]


@pytest.mark.parametrize("fault", ["crash", "freeze", "partition"])
def test_a_scripted_fault_moves_a_supervised_actor(explore, fault):
    for cluster in explore(10, nodes=3, failure_timeout=1):

        def program(node, cluster=cluster):
            peer = node.supervise(Peer, name="peer", ranks=[1, 2])
            call = peer.nap(5)
            getattr(cluster, fault)([1] if fault == "partition" else 1)
            with pytest.raises(troupe.Error, match="rank 1"):
                call.get()
            assert peer.rank().get() == 2

        cluster.run(program, serve=True)


@pytest.mark.parametrize("shared_memory", [False, True])
def test_under_random_faults_every_call_gets_its_own_answer_or_an_error(explore, shared_memory):
    faults = Faults(crashes=1, freezes=1, partitions=1, delays=1, after=0.008, until=0.02, longest=0.2)
    outcomes = set()

    def program(node):
        with contextlib.suppress(troupe.Error):
            peers = node.spawn_group(Peer)
            for number in range(40):
                try:
                    assert peers[number % len(peers)].echo(np.full(1 << 15, number)).get().mean() == number
                    outcomes.add("answer")
                except troupe.Error as failure:
                    outcomes.add(failure.code)

    for cluster in explore(40, nodes=4, faults=faults, failure_timeout=0.1, shared_memory=shared_memory):
        cluster.run(program, serve=True)
    assert outcomes == {"answer", "lost_peer"}


def test_a_served_program_must_run_to_its_end(explore):
    for cluster in explore(10, nodes=2, faults=Faults(crashes=1, after=0.02)):
        cluster.run(lambda node: node.sleep(1), serve=True)
    cluster = Cluster(2)
    cluster.at(0.5, lambda: cluster.crash(0))
    with pytest.raises(Failure, match="rank 0 has crashed"):
        cluster.run(lambda node: node.sleep(1), serve=True)


def test_an_actor_that_retries_for_ever_lets_time_pass():
    class Stubborn(Peer):
        async def retry(self, other):
            while True:
                with contextlib.suppress(troupe.Error):
                    return await other.rank()

    def program(node):
        stubborn, lost = node.spawn(Stubborn), node.spawn(Peer, rank=1)
        cluster.crash(1)
        with pytest.raises(troupe.Error, match="has not come"):
            stubborn.retry(lost).get(0.01)
        assert stubborn.rank().get() == 0

    cluster = Cluster(2)
    cluster.run(program, serve=True)


def test_a_training_loop_keeps_its_bits_through_crashes(explore):
    weights = set()

    def program(node):
        with troupe.Training(
            node,
            {"w": np.zeros(3, "f4")},
            samples=60,
            batch=6,
            slices=3,
            optimizer=troupe.Optimizer("adam", 0.1),
            checkpoints=troupe.Checkpoints("saved"),
        ) as run:
            for step in run:
                for part in step.slices:
                    part.gradient("w")[:] = run.weight("w") - sum(part.samples)
                    part.report(0)
                node.sleep(0.005)
            weights.add(run.weight("w").tobytes())

    Cluster().run(program)
    for cluster in explore(30, nodes=3, faults=Faults(crashes=1, after=0.02, until=0.06)):
        cluster.at(0.04, lambda cluster=cluster: cluster.crash(LAUNCHER) if cluster.seed % 2 else None)
        cluster.run(program)
    assert len(weights) == 1
