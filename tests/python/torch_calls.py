"""Every call of `torch.distributed`, for comparing two backends."""

import copy

import torch
import torch.distributed as dist


def tensor_calls(group, kind, async_op, device):
    """What each call leaves on this rank."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    generator = torch.Generator().manual_seed(rank)
    seen = {}

    def some(*shape):
        return torch.randint(0, 4, shape, generator=generator).to(device, kind)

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
    x, parts = [some(2) for _ in range(size)], [some(2) for _ in range(size)]
    if dist.get_backend(group) == "gloo":  # That of PyTorch 2.11 takes no lists here.
        dist.all_to_all_single(joined := torch.cat(x), torch.cat(parts), group=group)
        seen[f"all_to_all {len(seen)}"] = list(joined.split(2))
    else:
        call("all_to_all", x, x, parts)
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


def after_ddp(group, device, **options):
    torch.manual_seed(dist.get_rank())  # DDP makes the models alike.
    model = torch.nn.Sequential(torch.nn.Linear(6, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 400))
    if options.get("find_unused_parameters"):
        model.unused = torch.nn.Parameter(torch.ones(2))
    wrapped = torch.nn.parallel.DistributedDataParallel(
        model.to(device), process_group=group, bucket_cap_mb=0.01, **options
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        with wrapped.no_sync():
            wrapped(torch.randn(8, 6).to(device)).square().mean().backward()
        wrapped(torch.randn(8, 6).to(device)).square().mean().backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


def compare_with_gloo(ours, gloo, device="cpu"):
    """Gloo's tensors are on the CPU."""
    for kind in (torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex64, torch.bool):
        for async_op in (False, True):
            found, expected = (
                tensor_calls(ours, kind, async_op, device),
                tensor_calls(gloo, kind, async_op, "cpu"),
            )
            torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
    assert object_calls(ours) == object_calls(gloo)
    for options in ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
        torch.testing.assert_close(after_ddp(ours, device, **options), after_ddp(gloo, device, **options))
