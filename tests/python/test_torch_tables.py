"""PyTorch models over tables: trained, killed, continued, exported and served."""

import copy
import os
import re
import signal
import sys
import time

import pytest
from commands import ROOT, TROUPE, finish, line_with, run
from ranks import environment, on_ranks, words_for

import troupe

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors")
Run, Trainer = pytest.importorskip("troupe.torch").Run, troupe.torch.Trainer
Embedding, EmbeddingBag, Served = troupe.torch.Embedding, troupe.torch.EmbeddingBag, troupe.torch.Served
nn = torch.nn

EXAMPLES = ROOT / "examples/python"
IDS = 30


class Model(nn.Module):
    """Every way to call a table. With `stock` it has PyTorch's sparse modules."""

    def __init__(self, stock=False, **options):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.ones(()))
        self.head = nn.Linear(4, 1)
        kinds = {"words": None, "sums": "sum", "means": "mean"}
        for name, mode in kinds.items():
            own = {"padding_idx": 3} | ({"mode": mode} if mode else {})
            if stock:
                module = (nn.EmbeddingBag if mode else nn.Embedding)(IDS, 4, sparse=True, **own)
            else:
                module = (EmbeddingBag if mode else Embedding)(4, bound=0.5, **own, **options)
            self.add_module(name, module)

    def forward(self, ids):
        flat = ids[:, 2:].reshape(-1)
        offsets = torch.arange(len(ids)) // 2 * 6  # Every other bag is empty.
        rows = self.words(ids[:, :2]).sum(1) * self.words(ids[:, 0]) + self.means(ids)
        rows += self.sums(flat, offsets, flat / 10 * self.gain)
        return self.head(rows).squeeze(1)


def data(seed=0):
    return torch.randint(IDS, (48, 5), generator=torch.Generator().manual_seed(seed))


def loss_of(model, ids):
    return (model(ids) - ids[:, 0] % 2).square().mean()


def train(node, model, kind="run", ids=None, **options):
    """Gives the run, which is still open."""
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    options = {"batch": 16, "epochs": 3, "slices": 3, "shuffle": False} | options
    ids = data() if ids is None else ids
    if kind == "run":
        made = Run(node, model, ids, state=[optimizer], **options)
        for step in made:
            for batch in step:
                step.backward(loss_of(model, batch))
            optimizer.step()
    else:
        made = Trainer(node, model, optimizer, ids, lambda batch: loss_of(model, batch), **options)
        list(made)
    return made


@pytest.mark.parametrize("kind", ["run", "trainer"])
def test_tables_match_pytorchs_sparse_modules(node, kind):
    ours, stock, every = (
        Model(optimizer=troupe.Optimizer("adagrad", 0.1)),
        Model(stock=True),
        torch.arange(IDS),
    )
    with Run(node, ours, data(), batch=1, epochs=0) as untrained, torch.no_grad():
        list(untrained)
        stock.words.weight.copy_(ours.words(every))
        stock.sums.weight.copy_(ours.sums(every[:, None]))
        stock.means.weight.copy_(ours.means(every[:, None]))
    before = copy.deepcopy(stock)
    optimizer = torch.optim.Adagrad(stock.parameters(), 0.1)
    for batch in data().repeat(3, 1).split(16):
        optimizer.zero_grad()
        for part in (batch[:6], batch[6:11], batch[11:]):  # The bags depend on the slices.
            (loss_of(stock, part) * len(part) / 16).backward()
        optimizer.step()
    with train(node, ours, kind):
        assert (stock(data()) - before(data())).abs().mean() > 0.1
        torch.testing.assert_close(ours(data()), stock(data()), atol=1e-4, rtol=0)
        assert ours.words.ids().tolist() == sorted(set(data()[:, :2].flatten().tolist()) - {3})
    with train(node, before, kind):
        torch.testing.assert_close(before(data()), stock(data()), atol=1e-4, rtol=0)


def test_sparse_adam_gets_sparse_gradients(node):
    models = [nn.Embedding.from_pretrained(torch.ones(IDS, 2), freeze=False, sparse=True) for _ in range(2)]
    optimizers = [torch.optim.SparseAdam(model.parameters(), 0.1) for model in models]
    for step in Run(node, models[0], data(), batch=4, slices=2, shuffle=False, state=optimizers[:1]):
        for ids in step:
            step.backward(models[0](ids).square().mean())
        optimizers[1].zero_grad()
        models[1](data()[4 * step.index :][:4]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(models[0].weight, models[1].weight)


def test_rows_come_in_one_request_for_each_slice_and_ahead_of_it(node, monkeypatch):
    model = nn.ModuleList([Embedding(2), Embedding(2), EmbeddingBag(2)])
    made = Run(node, model, data(), batch=20, slices=3)
    fetch, waited = made._tables._lookups._fetch, []
    monkeypatch.setattr(
        made._tables._lookups, "_fetch", lambda asked: waited.append(len(asked)) or fetch(asked)
    )
    for step in made:
        for ids in step:
            step.backward((model[0](ids[:, 0]) + model[1](ids[:, 4]) + model[2](ids)).sum())
    assert waited == [1] * 6 + [3, 3]  # It learns in the first slice, when it has guessed at the second.
    troupe.torch.prefetch({model[0]: data() * 7, model[2]: data() + 1})
    model[0](data() * 7), model[2](data() + 1)
    assert waited[8:] == [2]


def test_a_step_loads_and_removes_rows_and_a_frozen_table_stays(node):
    model = nn.ModuleList([Embedding(2, bound=0), Embedding(2, bound=0).requires_grad_(False)])
    with Run(node, model, torch.tensor([-1, 2, 2**62]), batch=3) as made:
        for step in made:
            for ids in step:
                step.load_rows(model[1], torch.tensor([-7]), torch.tensor([[1.0, 2.0]]))
                step.backward((model[0](ids) + model[1](ids)).sum())
                step.remove_rows(model[0], ids[ids == 2])
            with pytest.raises(troupe.Error, match="in the loop over a step's batches"):
                step.remove_rows(model[0], ids)
        assert [table.ids().tolist() for table in model] == [[-1, 2**62], [-7]]
        assert model[1](torch.tensor([[-7, 2]])).tolist() == [[[1, 2], [0, 0]]]


def test_an_overflow_under_a_scaler_leaves_the_rows_alone(node):
    model = nn.Sequential(
        Embedding(1, optimizer=troupe.Optimizer("sgd", 1), bound=0), nn.Linear(1, 1, bias=False)
    )
    nn.init.constant_(model[1].weight, 2)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler("cpu", 2.0**15)
    with Run(node, model, torch.tensor([5]), batch=1, epochs=2, state=[optimizer, scaler]) as made:
        for step in made:
            for ids in step:
                with torch.autocast("cpu", torch.float16):
                    step.backward(scaler.scale((model[1](model[0](ids) + 2)).float().sum()))
            scaler.step(optimizer)
            scaler.update()
            assert model[0](torch.tensor(5)).item() == -2 * step.index


def test_a_scaler_backs_off_when_only_the_rows_overflow(node):
    model = nn.Sequential(Embedding(1, bound=0), nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[1].weight, 30)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler("cpu", 2.0**14)
    for step in Run(node, model, torch.tensor([5]), batch=1, epochs=4, state=[optimizer, scaler]):
        for ids in step:
            with torch.autocast("cpu", torch.float16):
                step.backward(scaler.scale(model(ids).float().sum()))
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), model[0].ids().tolist()) == (2.0**11, [5])


def test_guesses_that_never_fit_again_are_dropped(node):
    model, lengths = Embedding(1), range(3, 60)
    made = Run(node, model, lengths, batch=1, collate_fn=lambda length: torch.arange(length[0]))
    for step in made:
        for ids in step:
            step.backward(model(ids[1:]).sum())
    assert len(made._tables._lookups._views) == 1


def test_a_frozen_table_does_not_age_and_a_new_limit_keeps_the_newest_rows(node, tmp_path):
    def train_on(model, ids, **options):
        with Run(node, model, ids, batch=100, shuffle=False, **options) as made:
            for step in made:
                for batch in step:
                    step.backward(sum(table(batch) for table in model).sum())
            return [set(table.ids().tolist()) for table in model]

    first = nn.ModuleList([Embedding(1, evict_after=3), Embedding(1)])
    before = train_on(first, torch.arange(5000).flip(0), checkpoints=troupe.Checkpoints(tmp_path))
    second = nn.ModuleList([Embedding(1, evict_after=3).requires_grad_(False), Embedding(1, max_rows=640)])
    after = train_on(second, torch.zeros(900, dtype=torch.int64), start_from=tmp_path)
    assert after[0] == before[0] == set(range(300))
    assert after[1] >= set(range(100))


def test_a_served_model_turns_its_service_with_it(node, tmp_path):
    model, served_model, saved = Model(), Model(), troupe.Checkpoints(tmp_path)
    train(node, model, epochs=1, checkpoints=saved).close()
    troupe.serve_parameters(node, wait=False)
    client = troupe.ParameterClient(node)
    assert client.begin_init()
    client.finish_init(checkpoints=saved)
    served = Served(node, served_model, tmp_path, tables=client)
    with train(node, model, epochs=2, checkpoints=saved):
        assert served.refresh() == 6
        assert torch.equal(served_model(data()), model(data()))


def test_a_served_model_follows_a_link_to_another_day_with_as_many_steps(node, tmp_path):
    scores, current, served_model = [], tmp_path / "current", Model()
    for day in (0, 1):
        with train(
            node, model := Model(), ids=data(day), checkpoints=troupe.Checkpoints(tmp_path / str(day))
        ):
            scores.append(model(data()))
    current.symlink_to("0")
    served = Served(node, served_model, current)
    current.unlink()
    current.symlink_to("1")
    assert (served.refresh(), torch.equal(served_model(data()), scores[1])) == (9, True)


def test_a_service_that_is_too_early_leaves_the_folder_alone(node, tmp_path):
    troupe.serve_parameters(node, wait=False)
    client = troupe.ParameterClient(node)
    assert client.begin_init()
    with pytest.raises(troupe.Error, match="holds no checkpoint"):
        client.finish_init(checkpoints=troupe.Checkpoints(tmp_path))
    assert not list(tmp_path.iterdir())


def test_a_run_starts_from_a_file_of_rows_or_says_what_is_wrong_with_it(node, tmp_path):
    def start_from(rows, keys):
        pytest.importorskip("safetensors.torch").save_file(
            {"table": rows, "table.keys": keys}, tmp_path / "rows"
        )
        return Run(node, model, data(), batch=1, epochs=0, start_from=tmp_path / "rows")

    model, rows, keys = Embedding(2), torch.rand(3, 2), torch.tensor([9, -4, 2])
    with start_from(rows, keys) as made:
        list(made)
        assert torch.equal(model(keys), rows)
    for wrong in [(rows.half(), keys), (rows, keys.int()), (rows, keys[:2])]:
        with pytest.raises(troupe.Error, match="must be a float32 matrix"):
            start_from(*wrong)
    with pytest.raises(troupe.Error, match="has width 3 there"):
        start_from(torch.rand(3, 3), keys)


def counts_up(node):
    """Each row counts the steps. The test ends it."""
    print("at", node.address, os.getpid())
    with troupe.Training(node, {}, batch=2, steps=10**6, slices=2, tables=[COUNTS], min_trainers=2) as made:
        for step in made:
            for part in step.slices:
                part.add_rows("t", range(99), -torch.ones(99, 1))
                part.report(0)
            time.sleep(0.002)


COUNTS = troupe.Table("t", 1, bound=0, optimizer=troupe.Optimizer("sgd", 1))


def test_a_reader_of_another_job_follows_a_run_to_a_replacement(start):
    words = words_for(counts_up)
    job = start(
        TROUPE,
        "run",
        "-n",
        2,
        "--listen",
        "127.0.0.1:0",
        "--max-restarts",
        1,
        "--",
        *words,
        env=environment(),
    )
    places = [line_with(job.stdout, r"at (\S+) (\d+)") for _ in range(2)]
    with troupe.join(timeout=60) as node:
        reader = troupe.ParameterClient(node, addresses=[place[1] for place in places], pull_only=True)
        before = reader.pull_rows("t", range(99)).version
        os.kill(int(places[1][2]), signal.SIGKILL)
        line_with(job.stdout, "at ")
        while (rows := reader.pull_rows("t", range(99))).version < before + 500:
            pass
        assert rows.values.min() == rows.version


def test_misuse_is_named(node):
    bag, ids = EmbeddingBag(2), torch.arange(4)
    with pytest.raises(troupe.Error, match="has no rows"):
        bag(ids[None])
    with pytest.raises(troupe.Error, match="only the width"):
        EmbeddingBag(1000, 2)
    with pytest.raises(troupe.Error, match="'sum' or 'mean'"):
        EmbeddingBag(2, mode="max")
    for step in Run(node, bag, ids, batch=4):
        for _ in step:
            for call, message in [
                (lambda: bag(ids), "a list of offsets"),
                (lambda: bag(ids[None].float()), "must be integers"),
                (lambda: bag(ids, torch.tensor([0, 5])), "rise to at most"),
                (lambda: bag(ids, torch.tensor([1])), "start at 0"),
                (lambda: bag(ids, ids, torch.ones(4)), "need the mode 'sum'"),
                (lambda: bag(ids[None]).sum().backward(), "step.backward"),
                (lambda: copy.deepcopy(bag)(ids[None]), "has no rows"),
            ]:
                with pytest.raises(troupe.Error, match=message):
                    call()
    with pytest.raises(troupe.Error, match="the rows of 'table' belong to an earlier run"):
        Run(node, bag, ids, batch=4)


def trains_through_losses(node, kind, folder="", victims=""):
    """The victims die in the same step, within their slices."""
    model = Model(admit_after=2, evict_after=3, max_rows=64)

    def die(_module, _ids):
        if str(node.rank) in victims and model.training and next(calls) == 4:
            os.kill(os.getpid(), signal.SIGKILL)

    calls = iter(range(1000))
    model.register_forward_pre_hook(die)
    options = {"checkpoints": troupe.Checkpoints(folder), "checkpoint_every": 2} if folder else {}
    train(node, model, kind, **options)
    print("result", model.eval()(data()).tolist(), model.sums.ids().tolist())


@pytest.mark.parametrize("kind", ["run", "trainer"])
def test_tables_keep_their_bits_through_a_loss_and_through_the_loss_of_both_copies(tmp_path, kind):
    expected = re.findall("result.*", on_ranks(1, trains_through_losses, kind))
    assert re.findall("result.*", on_ranks(3, trains_through_losses, kind, "", "0")) == expected * 2
    assert re.findall("result.*", on_ranks(3, trains_through_losses, kind, tmp_path, "12")) == expected


@pytest.mark.parametrize("kind", ["run", "trainer"])
def test_the_next_day_starts_from_the_last_with_an_added_table(node, tmp_path, kind):
    first, second = Model(), Model()
    with train(node, first, kind, checkpoints=troupe.Checkpoints(tmp_path)):
        scores = first(data())
    second.added = Embedding(3)
    with train(node, second, kind, epochs=0, start_from=tmp_path) as made:
        assert made.unmatched == ["'added' is not there"]
        assert torch.equal(second(data()), scores)

    unbroken, continued = Model(evict_after=2), Model(evict_after=2)
    with train(node, unbroken, "run", torch.cat([data(), data(1)]), epochs=1):
        scores = unbroken(data())
    train(
        node, Model(evict_after=2), "run", epochs=1, checkpoints=troupe.Checkpoints(tmp_path / "day")
    ).close()
    with train(
        node, continued, "run", data(1), epochs=1, start_from=tmp_path / "day", with_optimizer_state=True
    ):
        assert torch.equal(continued(data()), scores)


@pytest.mark.parametrize("kind", ["run", "trainer"])
def test_a_folder_a_step_an_export_and_a_service_give_the_trainers_scores(node, tmp_path, kind):
    ids, saved, file = data() - 10, tmp_path / "saved", tmp_path / "model.safetensors"
    asked, model, served_model, scores = torch.cat([ids, ids * 1000]), Model(), Model(), []
    for epochs in (1, 2):
        with train(node, model, kind, ids, epochs=epochs, checkpoints=troupe.Checkpoints(saved)):
            scores.append(model(asked))
            known = model.means.ids()
        if epochs == 1:
            served = Served(node, served_model, saved)
        assert torch.equal(served_model(asked), scores[0])
        assert served.refresh() == 3 * epochs
        assert torch.equal(served_model(asked), scores[-1])

    assert run(TROUPE, "checkpoint", "export", saved, file).returncode == 0
    with safetensors.safe_open(file, "pt") as exported:
        assert exported.get_tensor("means.keys").tolist() == known.tolist()
        assert known[0] == -10
    troupe.serve_parameters(node, wait=False)
    client = troupe.ParameterClient(node)
    assert client.begin_init()
    client.finish_init(checkpoints=troupe.Checkpoints(file))
    for source, tables, expected in [
        (saved / "step-000000000003", None, 0),
        (file, None, 1),
        (saved, client, 1),
    ]:
        Served(node, other := Model(), source, tables=tables)
        assert torch.equal(other(asked), scores[expected])
    other.added = Embedding(3)
    with pytest.raises(troupe.Error, match="no table 'added' of width 3"):
        Served(node, other, saved)


def test_the_guides_first_program_prints_what_the_guide_shows():
    done = run(TROUPE, "run", "-n", 2, "--", sys.executable, EXAMPLES / "embedding.py", env=environment())
    assert f"embedding.py\n{done.stdout}```" in (ROOT / "docs/tables.md").read_text(), done.stderr


def test_the_click_model_survives_a_kill_goes_on_for_a_second_day_and_is_served(start, tmp_path):
    assert len((EXAMPLES / "clicks.py").read_text().splitlines()) < 60
    words, options = (sys.executable, EXAMPLES / "clicks.py"), {"env": environment(), "cwd": tmp_path}
    first = run(*words, "monday.csv", "monday", **options).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", first)]
    assert losses[-1] < losses[0] - 0.05
    second = run(*words, "tuesday.csv", "tuesday", "monday", **options).stdout
    assert float(re.search(r"loss (\S+)", second)[1]) < losses[0] - 0.05
    (scores,) = re.findall("scores.*", second)

    announcing = ("sh", "-c", 'echo pid $$; exec "$@"', "sh")
    job = start(
        TROUPE, "run", "-n", 2, "--", *announcing, *words, "tuesday.csv", "again", "monday", **options
    )
    victim = int(line_with(job.stdout, r"\[0\] pid (\d+)")[1])
    line_with(job.stdout, "step 20:")
    os.kill(victim, signal.SIGKILL)
    assert line_with(job.stdout, r"\[1\] (scores.*)")[1] == scores
    finish(job)
    exports = [
        run(TROUPE, "checkpoint", "export", one, f"{one}.safetensors", **options)
        for one in ("tuesday", "again")
    ]
    assert [one.returncode for one in exports] == [0, 0]
    assert (tmp_path / "tuesday.safetensors").read_bytes() == (tmp_path / "again.safetensors").read_bytes()
    assert (
        scores in run(sys.executable, EXAMPLES / "serve_clicks.py", "tuesday.csv", "again", **options).stdout
    )
