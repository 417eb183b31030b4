"""`troupe.torch.Run` and `Trainer` with PyTorch's habits, against plain PyTorch, in a job of one."""

import copy

import numpy as np
import pytest

import troupe

torch = pytest.importorskip("torch")
Run, Trainer = pytest.importorskip("troupe.torch").Run, troupe.torch.Trainer
nn, optim = torch.nn, torch.optim
AveragedModel = pytest.importorskip("torch.optim.swa_utils").AveragedModel

BATCH, EPOCHS = 8, 3


def inputs():
    return torch.randn(21, 4, generator=torch.Generator().manual_seed(1))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def squared_error(model, x):
    return (model(x) - x.sum(1, True)).square().mean()


def plainly(_node, model, optimizer, data, loss, after):
    for _ in range(EPOCHS):
        for batch in torch.utils.data.DataLoader(data, BATCH):
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
            after(model)


def with_run(node, model, optimizer, data, loss, after):
    for step in Run(
        node, model, data, batch=BATCH, epochs=EPOCHS, slices=3, shuffle=False, state=[optimizer]
    ):
        for batch in step:
            step.backward(loss(model, batch))
        optimizer.step()
        after(model)


def with_trainer(node, model, optimizer, data, loss, after):
    options = {"batch": BATCH, "epochs": EPOCHS, "slices": 3, "shuffle": False}
    for _ in Trainer(node, model, optimizer, data, lambda batch: loss(model, batch), **options):
        after(model)


both_loops = pytest.mark.parametrize("loop", [with_run, with_trainer])


def compare(node, loop, make_model, loss=squared_error, after=lambda model: None, data=None):
    ends = []
    for way in (plainly, loop):
        model = make_model()
        optimizer = optim.SGD([one for one in model.parameters() if one.requires_grad], 0.05, momentum=0.5)
        way(node, model, optimizer, inputs() if data is None else data, loss, after)
        ends.append(model.state_dict())
    torch.testing.assert_close(ends[1], ends[0], rtol=1e-5, atol=1e-6)


def clamp_through_data(model):
    model[0].weight.data.clamp_(-0.3, 0.3)


def rebind(model):
    model[2].weight.data = model[2].weight.data * 0.9


def shrink_through_numpy(model):
    model[0].bias.detach().numpy()[1] *= 0.5


@both_loops
@pytest.mark.parametrize("write", [clamp_through_data, rebind, shrink_through_numpy])
def test_the_loop_may_write_to_parameters(node, loop, write):
    compare(node, loop, network, after=write)


@both_loops
def test_an_embedding_shrinks_the_rows_of_the_whole_batch(node, loop):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(30, 4, max_norm=0.5), nn.Linear(4, 1))

    compare(node, loop, model, lambda own, x: (own(x) - 3).square().mean(), data=torch.arange(21) * 5 % 17)


class Taught(nn.Module):
    """Its forward pass moves a frozen teacher, counts in its extra state, and grows a late buffer."""

    def __init__(self):
        super().__init__()
        self.student = network()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.2)
        self.calls += 1
        self.register_buffer("ones", torch.ones(self.calls))
        return self.student(x) + self.teacher(x) / self.ones.sum()


@both_loops
def test_what_a_forward_pass_changes_counts_once_in_a_step(node, loop):
    compare(node, loop, Taught)


class Cached(nn.Linear):
    """It makes a buffer at its first call, and a longer one when that is too short."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 1)
        self.length = 0

    def forward(self, x):
        if not hasattr(self, "shift"):
            self.register_buffer("shift", torch.ones(()))
        if self.length < len(x):
            self.length = len(x)
            self.register_buffer("ones", torch.ones(len(x), 1), persistent=False)
        return super().forward(x) * self.ones[: len(x)] + self.shift


@both_loops
def test_a_module_may_make_and_grow_its_caches(node, loop):
    compare(node, loop, Cached)


@both_loops
@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_in_one_slice_is_pytorchs(node, loop):
    quantization = pytest.importorskip("torch.ao.quantization")

    def model():
        plain = network()
        plain.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(plain)

    compare(node, loop, model, data=inputs()[:1])


class Curriculum:
    scale = 1

    def __len__(self):
        return 8

    def __getitem__(self, _index):
        return self.scale


def test_workers_see_what_the_loop_has_done_to_the_dataset_by_the_next_epoch(node):
    model, data, seen = nn.Linear(1, 1), Curriculum(), []
    for step in Run(node, model, data, batch=4, epochs=3, num_workers=1):
        seen += [batch[0].item() for batch in step]
        data.scale += step.ends_epoch
    assert seen == [1, 1, 2, 2, 3, 3]


def test_clipping_a_scheduler_an_average_and_a_mean_over_tokens(node):
    def parts():
        model = network()
        optimizer = optim.RAdam(model.parameters(), 0.05)
        return model, optimizer, optim.lr_scheduler.StepLR(optimizer, 2, 0.7), AveragedModel(model)

    def loss(model, x):
        counted = x[x[:, 1] > -0.5]
        return squared_error(model, counted), len(counted)

    def update(model, optimizer, scheduler, average):
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)
        return norm.item()

    plain, expected = parts(), []
    for x in inputs().split(BATCH) * 2:
        plain[1].zero_grad()
        (mean := loss(plain[0], x)[0]).backward()
        expected += [mean.item(), update(*plain)]

    own, found = parts(), []
    run = Run(node, own[0], inputs(), batch=BATCH, steps=6, slices=8, shuffle=False, state=own[1:])
    assert len(run) == 6
    for step in run:
        for x in step:
            mean, count = loss(own[0], x)
            step.backward(mean, weight=count)
        found += [step.loss, update(*own)]
    assert found == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(own[3].state_dict(), plain[3].state_dict())


def test_float16_learns_with_a_scaler_of_ones_own_and_without(node):
    def remaining(train):
        model, x = nn.Linear(4, 16384), inputs()[:16]
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)

        def loss(batch):
            with torch.autocast("cpu", torch.float16):
                return (model(batch).float() - 0.001).square().mean()

        first = loss(x).item()
        train(model, optim.Adam(model.parameters(), 5e-5, eps=1e-12), x, loss)
        return loss(x).item() / first

    def with_scaler(model, optimizer, x, loss):
        scaler = torch.amp.GradScaler(
            "cpu", init_scale=2.0**44, backoff_factor=2**-8
        )  # It skips steps at first.
        for step in Run(node, model, x, batch=16, epochs=21, slices=2, state=[optimizer, scaler]):
            for batch in step:
                step.backward(scaler.scale(loss(batch)))
            assert step.loss < 2e-6
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**44

    def without(model, optimizer, x, loss):
        list(Trainer(node, model, optimizer, x, loss, batch=16, epochs=20, slices=2))

    assert remaining(with_scaler) < 0.05 and remaining(without) < 0.05


def test_float16_that_overflows_is_computed_again_and_skips_no_step(node):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)

    def loss(x):
        with torch.autocast("cpu", torch.float16):
            return model(x).float().mean()

    list(Trainer(node, model, optim.SGD(model.parameters(), 1), torch.full((6, 1), 64.0), loss, batch=2))
    assert model.weight.item() == -3 * 64


def test_bfloat16_and_channels_last_parameters_suit_a_fused_optimizer(node):
    def train(loop, dtype):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 2, 2).to(dtype, memory_format=torch.channels_last)
        optimizer = optim.AdamW(model.parameters(), 0.01, fused=True)
        loop(
            node,
            model,
            optimizer,
            torch.randn(8, 3, 3, 3).to(dtype),
            lambda own, x: own(x).square().mean(),
            id,
        )
        return model.weight

    torch.testing.assert_close(train(with_run, torch.float32), train(plainly, torch.float32))
    torch.testing.assert_close(
        train(with_run, torch.bfloat16), train(plainly, torch.bfloat16), rtol=0, atol=0.01
    )


def test_a_step_that_is_not_finite_ends_the_run_or_is_skipped(node):
    def train(**options):
        model = nn.Linear(1, 1)
        optimizer, skipped = optim.SGD(model.parameters(), 0.1), []
        data = torch.tensor([[1.0], [0.0], [1.0]])
        for step in Run(node, model, data, batch=1, shuffle=False, state=[optimizer], **options):
            for x in step:
                step.backward((model.weight.square() * x).sqrt().sum())
            optimizer.step()
            skipped.append(step.skipped)
        return skipped, model.weight.isfinite().item()

    with pytest.raises(troupe.Error, match="step 1: the gradient of 'weight' is not finite"):
        train()
    assert train(non_finite="skip") == ([False, True, False], True)


SCALER = torch.amp.GradScaler("cpu")


def each_batch(step, model, call):
    for x in step:
        call(squared_error(model, x))


@pytest.mark.parametrize(
    ("named", "body"),
    [
        ("call step.backward\\(loss\\)", lambda step, model: each_batch(step, model, torch.Tensor.backward)),
        (
            "once for each batch",
            lambda step, model: each_batch(step, model, lambda x: [step.backward(x) for _ in "ab"]),
        ),
        (
            "GradScaler is not in",
            lambda step, model: each_batch(step, model, lambda x: step.backward(SCALER.scale(x))),
        ),
        ("not gone through all its batches", lambda step, model: None),
        ("only when its batches have ended", lambda step, model: step.loss),
        ("SGD is not in the run's 'state'", lambda step, model: optim.SGD(model.parameters()).step()),
        ("'0.bias' was frozen at the start", lambda step, model: model.requires_grad_(True) and list(step)),
    ],
)
def test_misuse_is_named(node, named, body):
    model = network()
    model[0].bias.requires_grad_(False)
    with pytest.raises(troupe.Error, match=named):
        for step in Run(node, model, inputs(), batch=BATCH):
            body(step, model)


def test_state_that_could_not_be_kept_is_refused(node):
    model = network()
    for named, state in (
        ("lacks state_dict", [3]),
        ("more than plain data", [{"note": network}]),
        ("more than plain data", [{"names": np.array(["a"])}]),
        ("a list", model),
    ):
        with pytest.raises(troupe.Error, match=named):
            Run(node, model, inputs(), batch=BATCH, state=state)
    optimizer = optim.SGD(model.parameters())
    optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(troupe.Error, match="scheduler is not in"):
        with_run(node, model, optimizer, inputs(), squared_error, id)
