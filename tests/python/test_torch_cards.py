"""PyTorch with its tensors on a card, if TEST_TROUPE_DEVICE is cuda. Else on the CPU, or on fake cards."""

import functools
import hashlib
import os
import re
import signal
import time
import warnings
from types import SimpleNamespace

import pytest
from commands import status
from ranks import launch, on_ranks

import troupe

torch = pytest.importorskip("torch")
Run, Trainer = pytest.importorskip("troupe.torch").Run, troupe.torch.Trainer
AveragedModel = pytest.importorskip("torch.optim.swa_utils").AveragedModel
nn, dist = torch.nn, torch.distributed

DEVICE = os.environ.get("TEST_TROUPE_DEVICE", "cpu")


def matches_gloo(node, store):
    from torch_calls import compare_with_gloo

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("troupe", f"file://{store}", rank=node.rank, world_size=node.size)
    compare_with_gloo(None, dist.new_group(backend="gloo"), DEVICE)
    dist.destroy_process_group()


def test_the_backend_matches_gloo(tmp_path):
    on_ranks(2, matches_gloo, tmp_path / "store")


def last_card():
    """The card, which is not the current one if there are several, and a maker of zeros on it."""
    if DEVICE == "cuda":
        card = torch.device("cuda", torch.cuda.device_count() - 1)
        return card, lambda *shape: torch.zeros(shape, device=card)
    import fake_cards

    fake_cards.install()
    return fake_cards.CARD, fake_cards.zeros


def backend_of(node):
    """Its own methods, since `torch.distributed` hides a fake card's tensors from their class."""
    return troupe.torch._backend.Backend(node, troupe.Group(node))


def keeps_the_order_of_streams(node):
    card, zeros = last_card()
    backend = backend_of(node)
    callers, readers = torch.cuda.Stream(card), torch.cuda.Stream(card)
    by_rank = [[1.0] * 3, [2.0] * 3]
    calls = [  # Each takes 2 x 3 values, and writes as many.
        (lambda x, out, how: backend.allgather([list(out.unbind())], [x[0]], how), by_rank),
        (lambda x, out, how: backend.alltoall(list(out.unbind()), list(x.unbind()), how), by_rank),
        (lambda x, out, how: backend.all_to_all_single(out, x, [], [], how), by_rank),
        (lambda x, out, how: backend.all_gather_single(out, x[0], how), by_rank),
        (
            lambda x, out, how: backend.reduce_scatter(list(out[:1].unbind()), [list(x.unbind())], how),
            [[3.0] * 3, [-1.0] * 3],
        ),
        (
            lambda x, out, how: backend.gather([list(out.unbind())] * (node.rank == 0), [x[0]], how),
            by_rank if node.rank == 0 else [[-1.0] * 3] * 2,
        ),
    ]
    for number, (call, expected) in enumerate(calls):
        for async_op in (False, True):
            for strided in (False, True):
                how = SimpleNamespace(asyncOp=async_op, rootRank=0, reduceOp=dist.ReduceOp(dist.ReduceOp.SUM))
                with torch.cuda.stream(callers):
                    x, out = zeros(2, 3), zeros(3, 2).t() if strided else zeros(2, 3)
                    torch.cuda._sleep(20_000_000)
                    x.fill_(node.rank + 1)
                    out.fill_(-1)
                    with torch.cuda.device(0):
                        call(x, out, how).wait()
                with torch.cuda.stream(readers):
                    assert out.tolist() == expected, (number, async_op, strided)
                torch.cuda.synchronize(card)
                assert out.tolist() == expected, (number, async_op, strided)


def test_the_backend_writes_after_the_callers_kernels_and_before_wait_returns():
    on_ranks(2, keeps_the_order_of_streams)


def calls_back_under_the_card(node):
    card, zeros = last_card()
    backend = backend_of(node)
    how = SimpleNamespace(asyncOp=True, reduceOp=dist.ReduceOp(dist.ReduceOp.SUM))
    for tensor, current in ((zeros(3), 0), (torch.zeros(3), card)):
        if node.rank == 1:  # So that rank 0's call ends on the backend's thread.
            node.barrier()
        with torch.cuda.device(current):
            seen = backend.allreduce([tensor], how).get_future().then(lambda _: torch.cuda.current_device())
        if node.rank == 0:
            node.barrier()
        assert seen.wait() == card.index or node.rank == 1


def test_the_backend_calls_back_under_the_tensors_card_or_else_the_callers():
    on_ranks(2, calls_back_under_the_card)


class Attention(nn.Module):
    """Its parameters have odd sizes, so that packed ones would be misaligned."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))
        self.embed = nn.Linear(9, 32)
        self.shift = nn.Parameter(torch.zeros(9, 1))
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, 3)

    def forward(self, images):
        x = self.norm(self.embed(images * self.gain) + self.shift)
        return self.head(nn.functional.scaled_dot_product_attention(x, x, x).mean((1, 2)))


def convolutions():
    features = (nn.Conv2d(1, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(5, 7, 2))
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(28, 3))


def pictures():
    labels = torch.arange(96) % 3
    images = torch.randn(3, 1, 9, 9)[labels] + torch.randn(96, 1, 9, 9) / 2
    return torch.utils.data.TensorDataset(images, labels)


def print_hash(*modules):
    parts = (part.cpu().numpy().tobytes() for module in modules for part in module.state_dict().values())
    print("result", hashlib.sha256(b"".join(parts)).hexdigest())


results = functools.partial(re.findall, "result.*")


def trains(node, kind, victim=""):
    warnings.filterwarnings("error", ".*deterministic")
    torch.manual_seed(0)
    dataset = pictures()
    model = torch.compile(Attention().to(DEVICE)) if kind == "compiled" else convolutions().to(DEVICE)

    def loss(batch):
        assert all(parameter.data_ptr() % 64 == 0 for parameter in model.parameters())
        return nn.functional.cross_entropy(model(batch[0].to(DEVICE)), batch[1].to(DEVICE))

    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for progress in Trainer(
        node, model, optimizer, dataset, loss, batch=32, epochs=10, slices=4, clip_norm=1
    ):
        if progress.steps == 12 and victim == str(node.rank):
            os.kill(os.getpid(), signal.SIGKILL)
    assert progress.loss < 0.2
    print_hash(model)


@pytest.mark.parametrize("kind", ["convolutions", "compiled"])
def test_a_model_has_the_same_bits_through_a_kill(kind):
    (expected,) = results(on_ranks(1, trains, kind))
    assert results(on_ranks(2, trains, kind, 0)) == [expected]


def loops(node, precision, folder="", victim=""):
    """The victim dies once, within its slices. With a folder, the run saves there."""
    torch.manual_seed(0)
    dataset, model = pictures(), convolutions().to(DEVICE)
    optimizer = torch.optim.RAdam(model.parameters(), 0.02)
    scaler = torch.amp.GradScaler(DEVICE, enabled=precision == "float16")
    average = AveragedModel(model)
    options = {"batch": 32, "epochs": 20, "slices": 4, "state": [optimizer, scaler, average]}
    if folder:
        options |= {"checkpoints": troupe.Checkpoints(folder), "min_trainers": 2 * (node.size > 1)}
    run = Run(node, model, dataset, **options)
    is_newcomer = run.progress.steps > 0
    for step in run:
        for images, labels in step:
            with torch.autocast(DEVICE, getattr(torch, precision), enabled=precision != "float32"):
                loss = nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
            step.backward(scaler.scale(loss))
            if step.index == 13 and victim == str(node.rank) and not is_newcomer:
                os.kill(os.getpid(), signal.SIGKILL)
        scaler.step(optimizer)
        scaler.update()
        model[-1].bias.data += torch.rand((), device=DEVICE) / 100
        average.update_parameters(model)
    (right,) = run.evaluate(
        dataset, lambda batch: [(model(batch[0].to(DEVICE)).argmax(1).cpu() == batch[1]).sum()], batch=16
    )
    assert right > 85
    print_hash(model, average)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_an_own_loop_has_the_same_bits_through_a_replacement_and_a_resume(tmp_path, precision):
    (expected,) = results(on_ranks(1, loops, precision))
    replaced = on_ranks(2, loops, precision, tmp_path / "first", 0, flags=("--max-restarts", 1))
    assert results(replaced) == [expected] * 2
    assert launch(1, loops, precision, tmp_path / "second", 0).returncode != 0
    assert results(on_ranks(3, loops, precision, tmp_path / "second")) == [expected] * 3


def embeds(node, victim=""):
    torch.manual_seed(0)
    ids = torch.randint(-20, 20, (96, 2))
    adagrad = troupe.Optimizer("rowwise_adagrad", 0.1)
    model = nn.Sequential(troupe.torch.EmbeddingBag(8, optimizer=adagrad), nn.Linear(8, 1)).to(DEVICE)

    def loss(batch):
        return (model(batch)[:, 0] - (batch.to(DEVICE) % 2).sum(1)).square().mean()

    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for progress in Trainer(node, model, optimizer, ids, loss, batch=32, epochs=20, slices=4):
        if progress.steps == 12 and victim == str(node.rank):
            os.kill(os.getpid(), signal.SIGKILL)
    assert progress.loss < 0.1
    print("result", model(ids).tolist())


def test_a_table_has_the_same_bits_through_a_kill():
    (expected,) = results(on_ranks(1, embeds))
    assert results(on_ranks(2, embeds, 0)) == [expected]


def pass_for_a_host(node):
    """NCCL refuses two ranks of one host on one card."""
    os.environ.update(NCCL_HOSTID=f"rank{node.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def nccl_lanes():
    return [node["lanes"].get("nccl") for node in status(os.environ["TROUPE_JOIN"])["nodes"]]


def await_nccl():
    deadline = time.monotonic() + 90
    while DEVICE == "cuda" and not all(lane and lane["links"] for lane in nccl_lanes()):
        assert time.monotonic() < deadline, "NCCL has not linked the cards"


def check_nccl_has_carried(least):
    for lane in nccl_lanes():
        assert (lane["links"] and lane["received_bytes"] > least) if DEVICE == "cuda" else lane is None


def reduces_through_nccl(node):
    pass_for_a_host(node)
    world = troupe.Group(node)
    world.allreduce(torch.ones(1, device=DEVICE))
    await_nccl()
    terms = torch.randn(node.size, (1 << 22) + 1, generator=torch.Generator().manual_seed(0))
    values = terms[node.rank].to(DEVICE, copy=True)
    world.allreduce(values)
    assert values.cpu().equal(terms[0] + terms[1] + terms[2])
    world.broadcast(values.add_(node.rank), 1)
    assert values.cpu().equal(terms[0] + terms[1] + terms[2] + 1)
    check_nccl_has_carried(16 << 20)
    node.barrier()


def test_collectives_through_nccl_have_the_fixed_sum():
    on_ranks(3, reduces_through_nccl)


def trains_in_16_bits(node, kind, victim=""):
    pass_for_a_host(node)
    with torch.device("meta"):
        model = nn.Sequential(nn.Flatten(), nn.Linear(81, 1024), nn.Tanh(), nn.Linear(1024, 3)).bfloat16()

    def loss(batch):
        return nn.functional.cross_entropy(
            model(batch[0].to(DEVICE, torch.bfloat16)).float(), batch[1].to(DEVICE)
        )

    torch.manual_seed(0)
    options = {"batch": 32, "epochs": 10, "slices": 4, "device": DEVICE, "gradient_type": torch.bfloat16}
    options |= {"shard_weights": kind != "whole", "shard_device": "cpu" if kind == "on the host" else None}
    trainer = Trainer(node, model, torch.optim.Adam(model.parameters(), 0.002), pictures(), loss, **options)
    if victim:
        await_nccl()
    for progress in trainer:
        if progress.steps == 12 and victim == str(node.rank):
            check_nccl_has_carried(1 << 20)
            os.kill(os.getpid(), signal.SIGKILL)
    assert progress.loss < 0.2
    trainer.gather_weights()
    print_hash(model.float())


def test_sharded_weights_have_the_same_bits_with_shards_on_the_host():
    (expected,) = results(on_ranks(1, trains_in_16_bits, "whole"))
    assert results(on_ranks(2, trains_in_16_bits, "on the host")) == [expected] * 2


def test_training_through_nccl_has_the_same_bits_through_a_kill():
    (expected,) = results(on_ranks(1, trains_in_16_bits, "whole"))
    for kind in ("whole", "sharded"):
        assert results(on_ranks(3, trains_in_16_bits, kind, 0)) == [expected] * 2
