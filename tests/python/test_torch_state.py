"""What the trainer borrows from a PyTorch program, and how it finds it again: generators and parameters."""

import os
import random
import signal
import time

import numpy as np
import pytest
from commands import line_with
from ranks import environment, words_for

import troupe

torch = pytest.importorskip("torch")
Trainer = pytest.importorskip("troupe.torch").Trainer
nn = torch.nn


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item()


def seed_all():
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)


class Noting:
    """A dataset that notes what each sample draws."""

    def __init__(self):
        self.drawn = []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.drawn.append(draw())
        return torch.ones(4)


def test_the_users_generators_are_left_alone_and_no_two_batches_draw_alike(node):
    model, data = nn.Linear(4, 1), Noting()
    seed_all()
    expected = [draw() for _ in range(5)]
    seed_all()

    def loss(batch):
        data.drawn.append(draw())
        return model(batch).mean()

    trainer = Trainer(node, model, torch.optim.SGD(model.parameters(), 0.1), data, loss, batch=2, slices=2)
    own = [draw() for _ in trainer]
    trainer.evaluate(data, lambda batch: [loss(batch)], batch=2)
    assert [*own, draw()] == expected
    assert len({number for three in data.drawn for number in three}) == 3 * len(data.drawn) == 3 * 28


def fit(node, folder, epochs, order, named):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(16, 4)
    extra = {"u": nn.Parameter(torch.tensor(-2.0)), "v": nn.Parameter(torch.tensor(3.0))}
    entries = [*model.named_parameters(), *((name, extra[name]) for name in order)]
    optimizer = torch.optim.Adam(entries if named else [parameter for _, parameter in entries], 0.01)

    def loss(batch):
        return (model(batch) * extra["u"] - extra["v"]).square().mean()

    list(
        Trainer(
            node, model, optimizer, x, loss, batch=8, epochs=epochs, checkpoints=troupe.Checkpoints(folder)
        )
    )
    return [extra["u"].item(), extra["v"].item()]


def test_parameters_outside_the_model_resume_by_name_or_in_their_order(node, tmp_path):
    unbroken = fit(node, tmp_path / "whole", 2, "uv", named=True)
    fit(node, tmp_path / "named", 1, "uv", named=True)
    assert fit(node, tmp_path / "named", 2, "vu", named=True) == unbroken
    fit(node, tmp_path / "nameless", 1, "uv", named=False)
    with pytest.raises(troupe.Error, match="another order"):
        fit(node, tmp_path / "nameless", 2, "vu", named=False)
    assert fit(node, tmp_path / "nameless", 2, "uv", named=True) == unbroken


def trains_with_workers(node, folder):
    model = nn.Linear(4, 1)

    def loss(batch):
        time.sleep(0.02)
        return model(batch).square().mean()

    options = {"num_workers": 2, "checkpoints": troupe.Checkpoints(folder)}
    for progress in Trainer(
        node, model, torch.optim.SGD(model.parameters(), 0.01), torch.ones(10**5, 4), loss, batch=8, **options
    ):
        if progress.steps == 15:
            print("under way")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_for_the_loaders_workers_too_does_not_prevent_the_save(start, tmp_path, number):
    job = start(*words_for(trains_with_workers, tmp_path), env=environment(), start_new_session=True)
    line_with(job.stdout, "under way")
    os.killpg(job.pid, number)
    assert job.wait(60) == -number
    assert [int(path.name[5:]) >= 15 for path in tmp_path.glob("step-*")] == [True]
