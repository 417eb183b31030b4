"""PyTorch models in real jobs: the same bits, whatever happens."""

import hashlib
import os
import random
import re
import signal
import sys

import numpy as np
import pytest
from commands import ROOT, TROUPE, finish, line_with, program, run
from ranks import environment, launch, on_ranks, words_for

import troupe

torch = pytest.importorskip("torch")
Trainer = pytest.importorskip("troupe.torch").Trainer
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
nn = torch.nn


def test_a_convolutional_network_with_dropout_loses_a_worker(start):
    words = (sys.executable, ROOT / "examples/python/fashion_cnn.py", "--samples", 10_000)
    unbroken = run(*words, env=environment())
    accuracy, digest = re.search(r"accuracy (\S+)%, sha256 (\w+)", unbroken.stdout + unbroken.stderr).groups()
    assert float(accuracy) > 80
    job = start(TROUPE, "run", "-n", 2, "--", *words, env=environment())
    victim = int(line_with(job.stdout, r"\[0\] pid (\d+)")[1])
    line_with(job.stdout, "step 40:")
    os.kill(victim, signal.SIGKILL)
    line_with(job.stdout, rf"\[1\] accuracy .* sha256 {digest}")
    finish(job)


class Noisy:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.rand(4) + index / 40 + random.random() + np.random.rand()


def trains(node, victim="", folder="", workers="2"):
    torch.manual_seed(0)
    # The spectral norm's output depends on its buffers, which it changes in every call.
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8), n_power_iterations=1)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), normed, nn.Linear(8, 1))
    rare = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), rare])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=31)

    def loss(x):
        return (model(x) * (rare if random.random() < 0.2 else 1)).square().mean()

    trainer = Trainer(
        node,
        model,
        optimizer,
        Noisy(),
        loss,
        batch=14,
        epochs=10,
        slices=3,
        scheduler=scheduler,
        clip_norm=1,
        num_workers=int(workers),
        checkpoints=troupe.Checkpoints(folder),
    )
    for progress in trainer:
        if progress.steps == 17 and victim in (str(node.rank), "all"):
            os.kill(os.getpid(), signal.SIGKILL)
    values = b"".join(part.detach().numpy().tobytes() for part in (*model.state_dict().values(), rare))
    print("result", hashlib.sha256(values).hexdigest(), scheduler.get_last_lr())


def results(output):
    return set(re.findall("result.*", output))


def test_the_scheduler_dropout_buffers_and_workers_replay(tmp_path):
    (expected,) = results(on_ranks(1, trains, "", "", 0))
    assert results(on_ranks(4, trains, 0)) == {expected}
    assert launch(2, trains, "all", tmp_path).returncode == 1
    assert list(tmp_path.glob("step-*"))
    assert results(on_ranks(3, trains, "", tmp_path)) == {expected}


def flips_switches(node, victim=""):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10))
    options = {"batch": 8, "epochs": 2, "slices": 2, "scheduler": scheduler}
    for progress in Trainer(node, model, optimizer, Noisy(), lambda x: model(x).square().mean(), **options):
        if progress.steps == 4:
            model[0].requires_grad_(False)
            model[1].eval()
        if progress.steps == 7 and victim == str(node.rank):
            os.kill(os.getpid(), signal.SIGKILL)
    print("result", [values.tolist() for values in model.state_dict().values()])


def test_frozen_layers_eval_modes_and_numpy_rates_go_back_with_the_run():
    (expected,) = results(on_ranks(1, flips_switches))
    assert results(on_ranks(2, flips_switches, 1)) == {expected}


def takes_turns(node, victim="", copies="2", number="SIGKILL"):
    """Two models, each with the other in its loss, and a moving average that no trainer knows of."""
    torch.manual_seed(0)
    first, second = models = [
        nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)) for _ in "ab"
    ]
    trainers = []
    for own, other in (models, models[::-1]):
        optimizer = torch.optim.Adam(own.parameters(), 0.01)

        def loss(x, own=own, other=other):
            return (own(x) - x * other[0].weight.detach().mean()).square().mean() * (1 + trainers[0].step)

        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        options = {"batch": 12, "epochs": 6, "slices": 3, "scheduler": scheduler, "copies": int(copies)}
        trainers.append(Trainer(node, own, optimizer, Noisy(), loss, drop_last=True, **options))
    average = 0
    for progress, _ in zip(*trainers, strict=True):
        average = average / 2 + second[0].weight.sum().item()
        if progress.steps == 7 and victim == str(node.rank):
            os.kill(os.getpid(), signal.Signals[number])
    print("result", average, [values.tolist() for values in first.state_dict().values()])


@pytest.mark.parametrize(("copies", "number"), [(2, "SIGKILL"), (1, "SIGTERM")])
def test_two_trainers_in_turn_and_a_moving_average_need_no_hook(copies, number):
    (expected,) = results(on_ranks(1, takes_turns))
    assert results(on_ranks(3, takes_turns, 0, copies, number)) == {expected}


def differs(node):
    torch.manual_seed(node.rank)
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    with pytest.raises(troupe.Error, match="frozen parameters and buffers"):
        Trainer(node, model, torch.optim.SGD(model.parameters()), torch.ones(4, 2), model, batch=2)


def reuses_a_layer(node, reentrant):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(width, 1200) for width in (4, 1200, 1200))

    def loss(x):
        hidden = model[1](model[0](x))
        again = checkpoint(model[1], hidden, use_reentrant=True) if reentrant == "True" else model[1](hidden)
        return model[2](again).square().mean()

    optimizer = torch.optim.Adam(model.parameters())
    for _ in Trainer(node, model, optimizer, Noisy(), loss, batch=10, slices=5):
        pass
    print(
        "result",
        hashlib.sha256(b"".join(one.detach().numpy().tobytes() for one in model.parameters())).hexdigest(),
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_that_leave_during_the_backward_pass_change_no_bit(reentrant):
    words = words_for(reuses_a_layer, reentrant)
    over_tcp = run(TROUPE, "run", "-n", 2, "--lane", "tcp", "--", *words, env=environment())
    assert results(over_tcp.stdout) == results(on_ranks(2, reuses_a_layer, reentrant)), over_tcp.stderr


def test_trainers_whose_frozen_weights_differ_are_refused():
    on_ranks(2, differs)


def test_the_libtorch_example_learns_the_same_on_any_number_of_processes():
    words = (program("libtorch_cnn"), 4000)
    alone = run(*words)
    assert float(re.search(r"accuracy (\S+)", alone.stdout + alone.stderr)[1]) > 0.7
    assert run(TROUPE, "run", "-n", 2, "--", *words).stdout == f"[0] {alone.stdout}"
