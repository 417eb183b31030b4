"""The backend of `torch.distributed`, against Gloo."""

import functools
import importlib
import sys
import threading
import time

import pytest
from commands import TROUPE, run
from namespaces import hosts
from ranks import environment

import troupe

torch = pytest.importorskip("torch")
dist = torch.distributed
compare_with_gloo = pytest.importorskip("torch_calls").compare_with_gloo


def check_calls_that_end_on_another_thread():
    rank = dist.get_rank()
    with torch.inference_mode():
        parts = [torch.zeros(1) for _ in range(3)]
        dist.all_gather(parts, torch.ones(1) * rank, async_op=True)
    dist.barrier()
    assert torch.cat(parts).tolist() == [0, 1, 2]

    def reduce_again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    # In turn, so that the first rank's callback is sure to run on the backend's thread.
    token = torch.zeros(1)
    if rank > 0:
        dist.recv(token, rank - 1)
    twice = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(reduce_again)
    if rank < 2:
        dist.send(token, rank + 1)
    assert twice.wait() == 9


def check_uneven_inputs_and_coalescing():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), find_unused_parameters=True)
    with model.join():
        for _ in range(dist.get_rank() + 1):
            model.zero_grad()
            model(torch.ones(1, 2)).sum().backward()
    assert dist.get_rank() > 0 or model.module.bias.grad == 1
    gathered = torch.zeros(3)
    with dist.distributed_c10d._coalescing_manager(async_ops=True) as calls:
        dist.all_gather_into_tensor(gathered, torch.ones(1) * dist.get_rank())
    calls.wait()
    assert gathered.tolist() == [0, 1, 2]


def check_the_groups_own_methods():
    world, own = dist.group.WORLD, torch.ones(1) * dist.get_rank()
    largest, second, parts = own.clone(), own.clone(), [torch.zeros(1) for _ in range(3)]
    world.allreduce(largest, dist.ReduceOp.MAX).wait()
    world.broadcast(second, 1).wait()
    world.allgather([parts], [own]).wait()
    world.barrier().wait()
    assert torch.cat([largest, second, *parts]).tolist() == [2, 1, 0, 1, 2]


def check_averages_of_integers():
    counts = torch.tensor([4, -4, 7]) * dist.get_rank() - 1
    dist.all_reduce(counts, dist.ReduceOp.AVG)
    assert counts.tolist() == [3, -5, 6]


def check_what_it_lacks():
    values = torch.ones(2)
    for call, named in (
        (lambda: dist.all_reduce(values.to_sparse(), dist.ReduceOp.MAX), "sparse"),
        (lambda: dist.all_reduce(values, dist._make_nccl_premul_sum(2.0)), "PREMUL_SUM"),
        (lambda: dist.reduce(values * 1j, 0, dist.ReduceOp.PRODUCT), "PRODUCT of torch.complex64"),
        (lambda: dist.all_reduce(torch.ones(dist.get_rank())), "the ranks disagree"),
    ):
        with pytest.raises(troupe.Error, match=named):
            call()
    with pytest.raises(troupe.Error, match="the ranks disagree"):
        dist.all_reduce(torch.ones(dist.get_rank()), async_op=True).get_future().wait()


def main():
    if torch.__version__ < (2, 14):  # Later ones find the package's entry point.
        import troupe.torch  # noqa: F401

    dist.init_process_group("troupe")
    pairs = [
        (None, dist.new_group(backend="gloo")),
        (dist.new_group([2, 0]), dist.new_group([2, 0], backend="gloo")),
    ]
    assert dist.get_backend(pairs[0][0]) == "troupe"
    for ours, gloo in pairs[: 1 if dist.get_rank() == 1 else 2]:
        compare_with_gloo(ours, gloo)
    strided = torch.ones(4, 6, requires_grad=True)
    assert dist.all_reduce(strided.t()[::2], async_op=True).get_future().wait()[0].sum() == 36
    assert strided.sum() == 48
    own = torch.arange(3).repeat_interleave(100_000) + 10 * dist.get_rank()
    dist.all_to_all_single(own, own)
    assert torch.equal(own, (10 * torch.arange(3)).repeat_interleave(100_000) + dist.get_rank())
    misaligned = torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1).fill_(1)
    dist.all_reduce(misaligned)
    assert misaligned.tolist() == [3, 3]
    check_calls_that_end_on_another_thread()
    check_uneven_inputs_and_coalescing()
    check_the_groups_own_methods()
    check_averages_of_integers()
    check_what_it_lacks()
    dist.destroy_process_group()
    print("all agree")


@pytest.mark.parametrize("launcher", ["troupe", "torchrun"])
def test_the_backend_matches_gloo(launcher):
    words = {
        "troupe": (TROUPE, "run", "-n", 3, "--", sys.executable),
        # The host's own name does not resolve.
        "torchrun": (
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=3",
            "--local-addr=127.0.0.1",
        ),
    }[launcher]
    with hosts(1) as (host,):
        done = run(*host.enter, *words, __file__, env=environment(GLOO_SOCKET_IFNAME="lo"))
    assert (done.returncode, done.stdout.count("all agree")) == (0, 3), done.stderr


def test_the_thread_of_a_backend_that_was_dropped_ends_with_its_node():
    with troupe.join() as node:
        backend = importlib.import_module("troupe.torch._backend").Backend(node, troupe.Group(node))
        backend._waiter.run_soon(functools.partial(time.sleep, 0.2))
        del backend
    assert "troupe-futures" not in [thread.name for thread in threading.enumerate()]


def test_a_tensor_whose_memory_has_the_other_sign_is_refused(node):
    with pytest.raises(troupe.Error, match="holds the negated values"):
        troupe.Group(node).allreduce(torch.ones(2, dtype=torch.complex64).conj().imag)


if __name__ == "__main__":
    main()
