"""`troupe.torch.Trainer` against plain PyTorch, in a job of one."""

import copy

import pytest

import troupe

torch = pytest.importorskip("torch")
Trainer = pytest.importorskip("troupe.torch").Trainer
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
nn, optim, schedules = torch.nn, torch.optim, torch.optim.lr_scheduler

SAMPLES, BATCH, EPOCHS = 27, 11, 3  # In 4 slices of 3, 3, 3 and 2, and at last of 2, 1, 1 and 1.


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 6)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.hidden = nn.Linear(6, 6)
        self.rare = nn.Linear(6, 6)
        self.unused = nn.Parameter(torch.ones(3))
        self.head = nn.Linear(6, 9)
        self.head.weight = self.embed.weight

    def forward(self, tokens, is_rare):
        x = self.hidden(self.frozen(self.embed(tokens))).tanh()
        return self.head(x + self.rare(x) * is_rare[:, None, None] if is_rare.any() else x)


def dataset():
    generator = torch.Generator().manual_seed(1)
    tokens, labels = torch.randint(0, 9, (2, SAMPLES, 4), generator=generator)
    labels[torch.rand(SAMPLES, 4, generator=generator) < 0.3] = -100
    labels[3:6] = -100  # A whole slice with nothing to learn.
    return torch.utils.data.TensorDataset(tokens, torch.arange(SAMPLES) == 12, labels)


def loss_of(model, autocast=False):
    def loss(batch):
        tokens, is_rare, labels = batch
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits = model(tokens, is_rare)
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), (
            labels >= 0
        ).sum()

    return loss


def in_groups(kind, **options):
    def make(model):
        biases = [p for name, p in model.named_parameters() if name.endswith("bias")]
        rest = [p for name, p in model.named_parameters() if not name.endswith("bias")]
        return kind([{"params": biases, "lr": 0.03, "weight_decay": 0}, {"params": rest}], **options)

    return make


def compare(
    node, make_optimizer, make_scheduler=None, every="step", clip=None, autocast=False, slices=4, within=2e-5
):
    torch.manual_seed(0)
    plain, data = Network(), dataset()
    model = copy.deepcopy(plain)
    optimizer = make_optimizer(plain)
    scheduler = make_scheduler and make_scheduler(optimizer)
    expected = []
    for _ in range(EPOCHS):
        for first in range(0, SAMPLES, BATCH):
            optimizer.zero_grad()
            loss, _ = loss_of(plain, autocast)(data[first : first + BATCH])
            loss.backward()
            norm = nn.utils.clip_grad_norm_(plain.parameters(), clip).item() if clip else 0
            expected += [loss.item(), norm]
            optimizer.step()
            if scheduler and (every == "step" or first + BATCH >= SAMPLES):
                scheduler.step()

    optimizer = make_optimizer(model)
    trainer = Trainer(
        node,
        model,
        optimizer,
        data,
        loss_of(model, autocast),
        batch=BATCH,
        epochs=EPOCHS,
        slices=slices,
        shuffle=False,
        scheduler=make_scheduler and make_scheduler(optimizer),
        schedule_every=every,
        clip_norm=clip,
    )
    found = [figure for progress in trainer for figure in (progress.loss, progress.norm or 0)]
    assert found == pytest.approx(expected, rel=within)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=within, atol=within)
    assert model.head.weight is model.embed.weight and (model.unused == 1).all()


def stepped(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


SGD = in_groups(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.05)


@pytest.mark.parametrize(
    "make",
    [
        SGD,
        in_groups(optim.SGD, lr=0.1, weight_decay=0.05),
        in_groups(optim.SGD, lr=0.1, momentum=0.5, nesterov=True),
        in_groups(optim.Adam, lr=0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1),
        in_groups(optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.1, decoupled_weight_decay=True),
        in_groups(optim.AdamW, lr=0.01, eps=1e-3),
        in_groups(optim.Adagrad, lr=0.1, eps=1e-3),
        in_groups(optim.Adadelta, rho=0.8),
        in_groups(optim.RMSprop, alpha=0.9, eps=1e-3),
        # The shards lack these.
        in_groups(optim.NAdam, lr=0.01, eps=1e-3),
        in_groups(optim.Adafactor, lr=0.01),
        in_groups(optim.Adam, lr=0.01, eps=1e-3, amsgrad=True),
        in_groups(optim.SGD, lr=0.1, momentum=0.9, dampening=0.1),
        in_groups(optim.RMSprop, eps=1e-3, momentum=0.5, centered=True),
        lambda model: stepped(in_groups(optim.AdamW, lr=0.01, eps=1e-3)(model)),
    ],
)
def test_groups_and_frozen_tied_and_unused_parameters(node, make):
    compare(node, make)


def test_clipping(node):
    compare(node, SGD, clip=0.5)
    compare(node, in_groups(optim.SGD, lr=0.1, maximize=True), clip=0.5)


@pytest.mark.filterwarnings("error")
def test_schedulers(node):
    compare(node, SGD, lambda optimizer: schedules.OneCycleLR(optimizer, 0.2, total_steps=10))
    compare(node, SGD, lambda optimizer: schedules.LambdaLR(optimizer, lambda step: step / 4))
    compare(node, SGD, lambda optimizer: schedules.MultiStepLR(optimizer, [1, 2]), every="epoch")


def test_autocast(node):
    compare(node, SGD, autocast=True, within=2e-2)  # Each slice rounds its own gradients to 8 bits.
    compare(node, in_groups(optim.SGD, lr=0.001), autocast=True, slices=1, within=1e-4)


def test_large_gradients_that_come_in_several_passes_or_not_at_all(node):
    torch.manual_seed(0)
    plain, data = nn.ModuleList([nn.Linear(256, 256), nn.Linear(256, 256)]), torch.randn(5, 256)
    model = copy.deepcopy(plain)

    def loss(layers, x):
        x = layers[0](x).tanh()
        return checkpoint(layers[0], x, use_reentrant=True).square().mean()

    loss(plain, data).backward()
    optim.SGD(plain.parameters(), 1, weight_decay=0.1).step()
    optimizer = optim.SGD(model.parameters(), 1, weight_decay=0.1)
    list(Trainer(node, model, optimizer, data, lambda x: loss(model, x), batch=5, slices=2))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_weights_that_are_misaligned_as_in_a_mapped_file(node):
    model = nn.Linear(2, 1)
    model.bias.data = torch.frombuffer(bytearray(5), dtype=torch.float32, offset=1).fill_(3)
    list(Trainer(node, model, optim.SGD(model.parameters(), 1), torch.ones(1, 2), model, batch=1))
    assert model.bias.item() == 2


def test_batch_norm_statistics_are_those_of_the_first_slices(node):
    torch.manual_seed(0)
    data, model = torch.randn(12, 3), nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    expected = nn.BatchNorm1d(3)
    for first in (0, 6):
        expected(data[first : first + 3])
    optimizer = optim.SGD(model.parameters())
    trainer = Trainer(
        node, model, optimizer, data, lambda x: model(x).mean(), batch=6, slices=2, shuffle=False
    )
    assert len(list(trainer)) == 2
    total, count = trainer.evaluate(data, lambda x: (model(x).sum(), len(x)), batch=5)
    torch.testing.assert_close(list(model.buffers()), list(expected.buffers()), rtol=0, atol=0)
    assert model.training
    assert (total, count) == (pytest.approx(model.eval()(data).sum().item(), abs=1e-5), 12)


def test_drop_last_spares_batch_norm_the_short_step(node, tmp_path):
    data, model = torch.randn(64, 3), nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    sizes = []

    def loss(x):
        sizes.append(len(x))
        return model(x).mean()

    def train(**options):
        optimizer = optim.SGD(model.parameters())
        kept = troupe.Checkpoints(tmp_path)
        return list(Trainer(node, model, optimizer, data, loss, slices=4, checkpoints=kept, **options))

    first = {name: values.clone() for name, values in model.state_dict().items()}
    steps = train(batch=20, epochs=2, drop_last=True)
    assert [progress.ended_epoch for progress in steps] == [False, False, True] * 2
    assert sizes == [5] * 24
    model.load_state_dict(first)
    with pytest.raises(troupe.Error, match='drop_last was "true" and is now absent'):
        train(batch=20, epochs=2)
    with pytest.raises(troupe.Error, match="'drop_last' leaves no step"):
        train(batch=65, drop_last=True)


def test_a_ported_loop_that_steps_the_scheduler_stops_early_or_samples(node):
    model, data = nn.Linear(2, 1), torch.arange(20.0).view(10, 2)
    optimizer = optim.SGD(model.parameters())
    scheduler = schedules.StepLR(optimizer, 1)

    def make():
        return Trainer(node, model, optimizer, data, lambda x: model(x).mean(), batch=2, scheduler=scheduler)

    with pytest.raises(troupe.Error, match="stepped the scheduler"):
        for _ in make():
            scheduler.step()
    trainer, drawn = make(), set()
    for progress in trainer:
        with pytest.raises(troupe.Error, match="list of numbers"):
            trainer.evaluate(data, torch.sum, batch=3)
        assert trainer.evaluate(data, lambda x: [x.sum(), len(x)], batch=3) == [190, 10]
        drawn.add(torch.rand(()).item())
        if progress.steps == 3:
            break
    assert trainer.evaluate(data, lambda x: [x.sum(), len(x)], batch=3) == [190, 10]
    assert len(drawn) == 3


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("LBFGS", lambda m: {"optimizer": optim.LBFGS(m.parameters())}),
        ("another optimizer", lambda m: {"scheduler": schedules.StepLR(optim.SGD(m.parameters()), 1)}),
        ("'weight' is torch.float64", lambda m: {"model": m.double()}),
        ("cannot be replayed", lambda m: {"dataset": iter([1])}),
        ("one element", lambda m: {"loss": m}),
        ("'weight' was changed", lambda m: {"loss": lambda x: m(x).mean() + 0 * m.weight.data.mul_(2).sum()}),
        ("or moved", lambda m: {"loss": lambda x: m.double().float()(x).mean()}),
        ("no parameter of this model", lambda m: {"model": copy.deepcopy(m)}),
        ("no gradient", lambda m: {"loss": lambda x: m(x).mean().detach()}),
        ("troupe.Checkpoints", lambda m: {"checkpoints": "folder"}),
        ("plain data", lambda m: {"optimizer": optim.SGD([{"params": m.parameters(), "note": Network}])}),
        ("not finite", lambda m: {"loss": lambda x: m(x).mean() / 0}),
    ],
)
def test_what_it_cannot_honour_is_named(node, named, change):
    model = nn.Embedding(4, 2)
    usual = {"model": model, "optimizer": optim.SGD(model.parameters()), "dataset": torch.arange(4)}
    options = usual | {"loss": lambda x: model(x).mean()} | (change(model) or {})
    with pytest.raises(troupe.Error, match=named):
        list(Trainer(node, **options, batch=2))
