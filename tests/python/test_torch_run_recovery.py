"""Loops of one's own in real jobs: the same bits, whatever happens."""

import difflib
import hashlib
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from commands import ROOT, TROUPE, finish, line_with, run
from ranks import environment, launch, on_ranks

import troupe

torch = pytest.importorskip("torch")
Run, Trainer = pytest.importorskip("troupe.torch").Run, troupe.torch.Trainer
nn = torch.nn
AveragedModel = pytest.importorskip("torch.optim.swa_utils").AveragedModel

EXAMPLES = ROOT / "examples/python"


class Noise(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(4)


def print_hash(*modules):
    values = b"".join(one.numpy().tobytes() for module in modules for one in module.state_dict().values())
    print("result", hashlib.sha256(values).hexdigest())


def results(output):
    return re.findall("result.*", output)


def die_once(marks, name):
    if marks and not (Path(marks) / name).exists():
        (Path(marks) / name).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def has_all_habits(node, marks=""):
    """Rank 0 dies in a backward pass, and rank 2 between the sums and the update. Only rank 0 is seeded."""
    if node.rank == 0:
        torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, 700), nn.BatchNorm1d(700), nn.Dropout(), nn.Linear(700, 700), nn.Linear(700, 1)
    )
    optimizer = torch.optim.RAdam(model.parameters(), 0.01)
    scheduler, average = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5), AveragedModel(model)
    run = Run(node, model, Noise(), batch=15, steps=40, slices=5, state=[optimizer, scheduler, average])
    for step in run:
        if (step.index, node.rank) == (6, 0):
            model[0].weight.register_hook(lambda _: die_once(marks, "first"))
        for x in step:
            step.backward(model(x).square().mean())
        if (step.index, node.rank) == (9, 2):
            die_once(marks, "second")
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        scheduler.step()
        model[4].bias.data += torch.rand(()) / 100
        average.update_parameters(model)
        if marks and step.index > 10 and run.trainers < node.size:
            time.sleep(1)  # The replacements have time to come.
    print_hash(model, average)


@pytest.mark.parametrize("lane", ["auto", "tcp"])
def test_a_loop_keeps_its_bits_through_two_losses_and_their_replacements(tmp_path, lane):
    expected = results(on_ranks(1, has_all_habits))
    flags = ("--max-restarts", 2, "--lane", lane)
    assert results(on_ranks(3, has_all_habits, tmp_path, flags=flags)) == expected * 3
    assert len(list(tmp_path.iterdir())) == 2


def decays_by_hand(node, marks="", copies="2"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 40), nn.Linear(40, 40), nn.Linear(40, 1))
    options = {"batch": 8, "steps": 12, "slices": 4, "copies": int(copies)}
    optimizer = torch.optim.Adam(model.parameters())
    for progress in Trainer(node, model, optimizer, Noise(), lambda x: model(x).square().mean(), **options):
        for layer in model:
            layer.weight.data.mul_(0.9)
        if (progress.steps, node.rank) == (5, 1):
            die_once(marks, "once")
    print_hash(model)


def test_writes_to_sharded_weights_keep_their_bits(tmp_path):
    expected = results(on_ranks(1, decays_by_hand))
    assert results(on_ranks(3, decays_by_hand, tmp_path)) == expected * 2
    assert results(on_ranks(2, decays_by_hand, "", 1)) == expected * 2


def drifts(node):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    for step in Run(node, model, Noise(), batch=2, steps=150):
        for x in step:
            step.backward(model(x).mean())
        model.bias.data += (step.index, node.rank) == (7, 1)


def test_trainers_that_drift_apart_are_told_which_parameter():
    assert "step 100: 'bias' differs between trainer 1 and the first" in launch(2, drifts).stderr


def test_the_guides_script_and_its_run_form_differ_in_six_lines_and_learn_alike():
    plain, own = ((EXAMPLES / name).read_text().split('"""')[2] for name in ("plain_loop.py", "own_loop.py"))
    changes = list(
        difflib.ndiff(*([line.strip() for line in text.splitlines() if line] for text in (plain, own)))
    )
    assert max(sum(line[0] == sign for line in changes) for sign in "+-") <= 6
    alone = run(sys.executable, EXAMPLES / "plain_loop.py", env=environment()).stdout
    together = run(TROUPE, "run", "-n", 2, "--", sys.executable, EXAMPLES / "own_loop.py", env=environment())
    assert sorted(together.stdout.splitlines(True)) == [f"[0] {alone}", f"[1] {alone}"], together.stderr


@pytest.fixture
def tiny_gpt2(tmp_path):
    """The flags and the variables with which an example loads it."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    shape = {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 384, "bos_token_id": 1, "eos_token_id": 1}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    return (ROOT / "LICENSE", "--model", tmp_path), environment(HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "cache")


def test_the_sharded_language_model_follows_float32_and_loses_a_worker(start, tiny_gpt2):
    flags, variables = tiny_gpt2
    words = (sys.executable, EXAMPLES / "sharded_gpt2.py", *flags)
    whole, unbroken = (run(*words, *more, env=variables) for more in (["--float32"], []))
    expected, losses = (list(map(float, re.findall(r"loss (\S+)", one.stdout))) for one in (whole, unbroken))
    assert len(losses) == 20, unbroken.stderr
    assert losses == pytest.approx(expected, abs=0.01)
    job = start(TROUPE, "run", "-n", 2, "--", *words, env=variables)
    victim = int(line_with(job.stdout, r"\[0\] pid (\d+)")[1])
    line_with(job.stdout, "step 1:")
    os.kill(victim, signal.SIGKILL)
    line_with(job.stdout, re.search(r"sha256 \w+", unbroken.stdout)[0])
    finish(job)


def test_the_manuals_sharded_model_prints_what_it_says():
    done = run(
        TROUPE, "run", "-n", 3, "--", sys.executable, EXAMPLES / "sharded_weights.py", env=environment()
    )
    assert done.stdout.count("\n") == 5, done.stderr
    assert done.stdout in (ROOT / "docs/large-models.md").read_text()


def test_the_streamed_language_model_loses_a_worker_and_gains_one(start, tiny_gpt2):
    flags, variables = tiny_gpt2
    words = (sys.executable, EXAMPLES / "stream_gpt2.py", *flags, "--steps", 30)
    unbroken = run(*words, env=variables)
    digest = re.search(r"sha256 (\w+)", unbroken.stdout + unbroken.stderr)[1]
    job = start(TROUPE, "run", "-n", 2, "--max-restarts", 1, "--", *words, "--min-trainers", 2, env=variables)
    victim = int(line_with(job.stdout, r"\[0\] pid (\d+)")[1])
    line_with(job.stdout, "step 0:")
    os.kill(victim, signal.SIGKILL)
    for _ in range(2):
        line_with(job.stdout, rf"sha256 {digest}")
    finish(job)
