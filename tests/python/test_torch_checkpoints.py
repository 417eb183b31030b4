"""What the checkpoints of PyTorch runs hold: resuming, exports and warm starts."""

import collections
import copy
import json
import pickle
import random
import shutil

import numpy as np
import pytest
from commands import TROUPE, run

import troupe

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
Run, Trainer = pytest.importorskip("troupe.torch").Run, troupe.torch.Trainer
packing = pytest.importorskip("troupe.torch._packing")
nn, optim = torch.nn, torch.optim
AveragedModel = pytest.importorskip("torch.optim.swa_utils").AveragedModel

DATA = torch.randn(16, 4, generator=torch.Generator().manual_seed(1))
sharded_or_not = pytest.mark.parametrize("shards", [True, False])


class Network(nn.Module):
    def __init__(self, outputs=4):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.tied = nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.head = nn.Linear(4, outputs)
        self.frozen = nn.Parameter(torch.ones(4, dtype=torch.bfloat16), requires_grad=False)
        self.register_buffer("mask", torch.tensor([True, False, True, True]))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)

    def forward(self, x):
        return self.head(self.tied(self.norm(self.first(x))) * self.mask * self.frozen) + self.scratch


def train(node, folder, steps, *, shards=True, model=None, rate=0.01, body=None, state=(), **options):
    model = model or Network()
    optimizer = optim.AdamW([one for one in model.parameters() if one.requires_grad], rate)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 2))
    options |= {"batch": 8, "steps": steps, "slices": 2, "shuffle": False, "shard_optimizer": shards}
    options |= {"scheduler": scheduler, "state": state, "checkpoints": troupe.Checkpoints(folder)}
    trainer = Trainer(node, model, optimizer, DATA, lambda x: (model(x) - 1).square().mean(), **options)
    for _ in trainer:
        body and body(model)
    return model, optimizer, trainer


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def export(folder):
    done = run(TROUPE, "checkpoint", "export", folder, folder / "out")
    assert done.returncode == 0, done.stderr
    return safetensors.load_file(folder / "out")


@sharded_or_not
def test_all_of_a_model_and_what_is_beside_it_resumes(node, tmp_path, shards):
    def go(folder, steps):
        random.seed(0), np.random.seed(0)
        model = Network()
        average, history, own = AveragedModel(model), {"drawn": []}, torch.Generator().manual_seed(3)

        def body(model):
            model.frozen.data.mul_(0.5)
            model.scratch += (
                random.random() + np.random.rand() + torch.rand(()) + torch.rand((), generator=own)
            )
            average.update_parameters(model)
            history["drawn"].append(model.scratch.item())

        train(
            node,
            tmp_path / folder,
            steps,
            shards=shards,
            model=model,
            body=body,
            state=[average, history, own],
        )
        return model.state_dict(), average.state_dict(), history

    go("broken", 3)
    assert_same(go("broken", 5), go("whole", 5))
    with pytest.raises(troupe.Error, match="only one of the checkpoint and this run has a Generator"):
        train(node, tmp_path / "whole", 6, shards=shards)


@sharded_or_not
@pytest.mark.parametrize("compiled_first", [False, True])
def test_an_export_loads_strictly_whether_or_not_the_model_was_compiled(
    node, tmp_path, shards, compiled_first
):
    for steps, is_compiled in ((2, compiled_first), (4, not compiled_first)):
        plain = Network()
        train(
            node,
            tmp_path,
            steps,
            shards=shards,
            model=torch.compile(plain, backend="eager") if is_compiled else plain,
        )
        loaded = Network()
        loaded.load_state_dict(export(tmp_path), strict=True)
        assert_same(export(tmp_path), dict(plain.state_dict()))
    assert_same(loaded.state_dict(), train(node, "", 4, shards=shards)[0].state_dict())


@sharded_or_not
def test_a_new_first_rate_wins_on_resuming(node, tmp_path, shards):
    train(node, tmp_path, 3, shards=shards)
    before = export(tmp_path)
    _, optimizer, _ = train(node, tmp_path, 4, shards=shards, rate=1e-5)
    assert optimizer.param_groups[0]["lr"] == 1e-5
    assert 0 < (export(tmp_path)["head.bias"] - before["head.bias"]).abs().max() < 2e-5
    assert train(node, tmp_path, 5, shards=shards, rate=1e-5)[1].param_groups[0]["lr"] == 1e-5


def test_a_schedule_keeps_the_other_rates_that_it_is_now_given(node, tmp_path):
    def rates(lowest, steps):
        model = Network()
        optimizer = optim.SGD(model.parameters())
        scheduler = optim.lr_scheduler.CyclicLR(optimizer, lowest, 0.05, step_size_up=4)
        options = {
            "batch": 8,
            "steps": steps,
            "scheduler": scheduler,
            "checkpoints": troupe.Checkpoints(tmp_path),
        }
        trainer = Trainer(node, model, optimizer, DATA, lambda x: model(x).mean(), **options)
        found = [optimizer.param_groups[0]["lr"] for _ in trainer]
        assert len(trainer) == len(found)
        return found

    rates(0.01, 2)
    assert rates(0.001, 8)[2::4] == pytest.approx([0.05, 0.001])


def test_what_lies_in_a_dict_keeps_its_identity_and_its_class(node, tmp_path):
    def go(folder, steps):
        model, gain, total = Network(), nn.Parameter(torch.ones(())), torch.zeros(1, 3).t()[1]
        held = {
            "gain": gain,
            "totals": [total],
            "lists": collections.defaultdict(list),
            "best": model.head.bias.detach(),
        }
        optimizer = optim.RAdam([*model.parameters(), gain], 0.1)
        kept = troupe.Checkpoints(tmp_path / folder)
        for step in Run(node, model, DATA, batch=8, steps=steps, state=[optimizer, held], checkpoints=kept):
            for x in step:
                step.backward((model(x) * held["gain"] - 1).square().mean())
            held["best"] = model.head.bias.detach().clone()
            optimizer.step()
            total += step.loss
            held["lists"][step.index].append(gain.item())
        return gain, total, dict(held["lists"]), model.state_dict()

    go("broken", 2)
    assert_same(go("broken", 4), go("whole", 4))


def test_runs_in_turn_resume_only_from_checkpoints_that_belong_together(node, tmp_path):
    def go(steps):
        options = {"batch": 8, "steps": steps, "checkpoint_every": 2}
        runs = [
            Run(node, Network(), DATA, checkpoints=troupe.Checkpoints(tmp_path / name), **options)
            for name in "ab"
        ]
        with runs[0], runs[1]:
            return [[(step.index, len(list(step))) for step in both] for both in zip(*runs, strict=True)]

    go(3)
    assert go(4) == [[(3, 1), (3, 1)]]
    shutil.rmtree(tmp_path / "b/step-000000000004")
    with pytest.raises(troupe.Error, match=r"step 4 in 'a' belongs with step 4 .* but 'b' has step 3"):
        go(5)
    shutil.rmtree(tmp_path / "a/step-000000000004")
    assert go(4) == [[(3, 1), (3, 1)]]


def test_a_group_that_was_added_and_a_new_order_resume(node, tmp_path):
    def go(folder, steps, order=1):
        model = Network()
        optimizer = optim.NAdam(list(model.head.parameters())[::order], 0.01)
        kept = troupe.Checkpoints(tmp_path / folder)
        for step in Run(node, model, DATA, batch=8, steps=steps, state=[optimizer], checkpoints=kept):
            for x in step:
                step.backward(model(x).square().mean())
            optimizer.step()
            if step.index == 1:
                optimizer.add_param_group({"params": model.first.parameters(), "lr": 0.1})
        return model.state_dict()

    go("broken", 3)
    assert_same(go("broken", 6, order=-1), go("whole", 6))


@pytest.mark.parametrize(("shards_before", "within"), [(True, 1e-5), (False, 0)])
def test_a_warm_start_with_optimizer_state_goes_on_as_the_old_run_would_have(
    node, tmp_path, shards_before, within
):
    def go(model, steps, **options):
        optimizer = optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        options |= {"batch": 16, "steps": steps, "shuffle": False, "shard_optimizer": shards_before}
        list(Trainer(node, model, optimizer, DATA, lambda x: model(x).square().mean(), **options))
        return model.state_dict()

    go(Network(), 3, checkpoints=troupe.Checkpoints(tmp_path))
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    continued = go(Network(), 2, start_from=tmp_path, with_optimizer_state=True)
    torch.testing.assert_close(continued, go(Network(), 5), rtol=within, atol=within)
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_a_warm_start_reports_what_does_not_match_and_a_resume_ignores_it(node, tmp_path):
    stored = {
        name: values.clone().half() + 1
        for name, values in Network().named_parameters()
        if name != "norm.bias"
    }
    safetensors.save_file(
        {**stored, "extra": torch.ones(1), **dict(Network().named_buffers())}, tmp_path / "file"
    )
    model = Network(outputs=2)
    with pytest.warns(UserWarning, match="starting from"):
        trainer = train(node, tmp_path / "own", 1, model=model, start_from=tmp_path / "file")[2]
    assert trainer.unmatched == [
        "'norm.bias' is not there",
        "'head.weight' is [4, 4] there, which does not fit",
        "'head.bias' is [4] there, which does not fit",
        "'extra' is only there",
        "'scratch' is only there",
    ]
    assert_same(model.tied.weight, stored["first.weight"].float())  # The first step has a rate of 0.
    (tmp_path / "file").unlink()
    assert (
        train(node, tmp_path / "own", 2, model=Network(2), start_from=tmp_path / "file")[0].frozen == 2
    ).all()
    with pytest.raises(troupe.Error, match="file does not exist"):
        train(node, "", 1, start_from=tmp_path / "file")
    torch.save(model.state_dict(), tmp_path / "pickled")
    with pytest.raises(troupe.Error, match=r"as torch\.save writes"):
        train(node, "", 1, start_from=tmp_path / "pickled")
    with pytest.raises(troupe.Error, match="the shards have run the optimizer"):
        train(node, tmp_path / "own", 3, shards=False)
    with pytest.raises(troupe.Error, match="own folder"):
        train(node, tmp_path / "own", 3, start_from=tmp_path / "own")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_reading_a_state_runs_no_code_from_it(tmp_path):
    for data in (b"".join(packing.pack([Trap(tmp_path / "ran")])), pickle.dumps(Trap(tmp_path / "ran"))):
        with pytest.raises((troupe.Error, json.JSONDecodeError, UnicodeDecodeError)):
            packing.unpack(data, torch.device("cpu"))
    assert not (tmp_path / "ran").exists()


def random_tree(draw, depth):
    kind = draw.randrange(6 if depth else 3)
    if kind == 0:
        return draw.choice([None, True, -(2**70), float("inf"), "te\0xté", b"\xff", torch.float16])
    if kind in (1, 2):
        shape = [draw.randrange(4) for _ in range(draw.randrange(4))]
        dtype = draw.choice([torch.bool, torch.uint8, torch.bfloat16, torch.float64, torch.complex64])
        values = torch.randn(shape, generator=torch.Generator().manual_seed(draw.randrange(99))).to(dtype)
        return values if kind == 1 else values.permute(draw.sample(range(len(shape)), len(shape)))
    parts = [random_tree(draw, depth - 1) for _ in range(draw.randrange(4))]
    return {3: parts, 4: tuple(parts), 5: dict(zip([7, "key", (1, "a")], parts, strict=False))}[kind]


@pytest.mark.parametrize("seed", range(3))
def test_any_tree_of_plain_data_and_tensors_comes_back(seed):
    draw = random.Random(seed)
    for _ in range(100):
        tree = random_tree(draw, 3)
        expected, data = repr(copy.deepcopy(tree)), b"".join(packing.pack(tree))
        assert repr(packing.unpack(data, torch.device("cpu"))) == expected
        assert "rest" in safetensors.load(data)
