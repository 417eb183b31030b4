"""The backend of `torch.distributed`, against Gloo."""

import copy
import sys

import pytest
from commands import TROUPE, run
from namespaces import hosts
from ranks import environment

import troupe

torch = pytest.importorskip("torch")
dist = torch.distributed


def tensor_calls(group, kind, async_op):
    """What each call leaves on this rank."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    generator = torch.Generator().manual_seed(rank)
    seen = {}

    def some(*shape):
        return torch.randint(0, 4, shape, generator=generator).to(kind)

    def call(name, outputs, *arguments, **options):
        work = getattr(dist, name)(*arguments, group=group, async_op=async_op, **options)
        assert work.wait() if async_op else work is None
        seen[f"{name} {len(seen)}"] = outputs

    ops = (
        ["SUM"]
        + ["MIN", "MAX", "PRODUCT"] * (not kind.is_complex)
        + ["BAND", "BOR", "BXOR"] * (kind == torch.int64)
    )
    for op in ops:
        call("all_reduce", x := some(5, 3), x, getattr(dist.ReduceOp, op))
    call("all_reduce", x := some(0), x)
    call("all_reduce", x := some(), x)
    call("broadcast", x := some(70_000), x, group_src=1)
    call("all_gather", x := [some(2, 3) for _ in range(size)], x, some(2, 3))
    call("all_gather_into_tensor", x := some(size * 2, 3), x, some(2, 3))
    if kind.is_complex or kind == torch.bool:
        return seen
    x = some(4)
    call("reduce", x if rank == 1 else None, x, group_dst=1)
    call("gather", x := [some(3) for _ in range(size)] if rank == 1 else None, some(3), x, group_dst=1)
    call("scatter", x := some(3), x, [some(3) for _ in range(size)] if rank == 1 else None, group_src=1)
    call("reduce_scatter", x := some(3), x, [some(3) for _ in range(size)])
    call("reduce_scatter_tensor", x := some(3), x, some(3 * size))
    call("all_to_all_single", x := some(size * 2, 3), x, some(size * 2, 3))
    call(
        "all_to_all_single",
        x := some(size * rank, 2),
        x,
        some(sum(range(size)), 2),
        [rank] * size,
        [*range(size)],
    )
    call("all_to_all", x := [some(2) for _ in range(size)], x, [some(2) for _ in range(size)])
    call("barrier", None)
    seen["ring"] = some(9)
    ring = [
        dist.P2POp(dist.isend, some(9), group=group, group_peer=(rank + 1) % size),
        dist.P2POp(dist.irecv, seen["ring"], group=group, group_peer=(rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    return seen


def object_calls(group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    own = {"rank": "x" * rank}
    everyone, gathered, told, dealt, sent = [None] * size, [None] * size, [own, rank], [None], [own]
    dist.all_gather_object(everyone, own, group)
    dist.gather_object(own, gathered if rank == 0 else None, group=group, group_dst=0)
    dist.broadcast_object_list(told, group=group, group_src=1)
    dist.scatter_object_list(dealt, [[r] * r for r in range(size)], group=group, group_src=0)
    if rank == 1:
        dist.send_object_list(sent, group=group, group_dst=0)
    elif rank == 0:
        dist.recv_object_list(sent, group=group, group_src=1)
    return everyone, gathered, told, dealt, sent


def after_ddp(group, **options):
    torch.manual_seed(dist.get_rank())  # DDP makes the models alike.
    model = torch.nn.Sequential(torch.nn.Linear(6, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 400))
    if options.get("find_unused_parameters"):
        model.unused = torch.nn.Parameter(torch.ones(2))
    wrapped = torch.nn.parallel.DistributedDataParallel(
        model, process_group=group, bucket_cap_mb=0.01, **options
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        with wrapped.no_sync():
            wrapped(torch.randn(8, 6)).square().mean().backward()
        wrapped(torch.randn(8, 6)).square().mean().backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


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


def check_what_it_lacks():
    values = torch.ones(2)
    other = (dist.get_rank() + 1) % 3
    for call, named in (
        (lambda: dist.recv(values), "any source"),
        (lambda: dist.send(values, other, tag=3), "tags"),
        (lambda: dist.all_reduce(values.to_sparse()), "sparse"),
        (lambda: dist.all_reduce(values, dist._make_nccl_premul_sum(2.0)), "PREMUL_SUM"),
        (dist.monitored_barrier, "monitored_barrier"),
        (lambda: dist.all_reduce(torch.ones(dist.get_rank())), "the ranks disagree"),
    ):
        with pytest.raises(troupe.Error, match=named):
            call()
    with pytest.raises(troupe.Error, match="the ranks disagree"):
        dist.all_reduce(torch.ones(dist.get_rank()), async_op=True).get_future().wait()


def main():
    import troupe.torch  # noqa: F401

    dist.init_process_group("troupe")
    pairs = [
        (None, dist.new_group(backend="gloo")),
        (dist.new_group([2, 0]), dist.new_group([2, 0], backend="gloo")),
    ]
    assert dist.get_backend(pairs[0][0]) == "troupe"
    for ours, gloo in pairs[: 1 if dist.get_rank() == 1 else 2]:
        for kind in (torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex64, torch.bool):
            for async_op in (False, True):
                found, expected = tensor_calls(ours, kind, async_op), tensor_calls(gloo, kind, async_op)
                torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert object_calls(ours) == object_calls(gloo)
        for options in ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
            torch.testing.assert_close(after_ddp(ours, **options), after_ddp(gloo, **options))
    strided = torch.ones(4, 6, requires_grad=True)
    assert dist.all_reduce(strided.t()[::2], async_op=True).get_future().wait()[0].sum() == 36
    assert strided.sum() == 48
    misaligned = torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1).fill_(1)
    dist.all_reduce(misaligned)
    assert misaligned.tolist() == [3, 3]
    check_calls_that_end_on_another_thread()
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


if __name__ == "__main__":
    main()
