"""Sharded weights, the meta device, and weights and gradients of 16 bits."""

import copy
import hashlib
import os
import re
import signal
import warnings

import pytest
from commands import TROUPE, run
from ranks import launch, on_ranks

import troupe

torch = pytest.importorskip("torch")
Trainer = pytest.importorskip("troupe.torch").Trainer
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
nn, pulled = torch.nn, troupe.torch._pulled

TOKENS = torch.randint(50, (36, 9), generator=torch.Generator().manual_seed(1))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


class Network(nn.Module):
    """It uses parameters outside their modules, through views, twice, and not at all."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(4))
        self.norm = nn.BatchNorm1d(8)
        self.frozen = nn.Linear(32, 32).requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.ones(32))
        self.reentrant = reentrant

    def reset_parameters(self):
        nn.init.ones_(self.scale)

    def forward(self, tokens):
        x = self.frozen(self.norm(self.embed(tokens)))
        for block in self.blocks:
            is_plain = self.reentrant is None or not self.training
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return Scaled.apply(x, self.scale) @ self.embed.weight.T


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(pulled, "BLOCK_BYTES", 8192)


def network(dtype=torch.float32, device="cpu", **options):
    torch.manual_seed(0)
    with torch.device(device):
        return Network(**options).to(dtype)


def trainer_for(node, model, autocast=None, **options):
    def loss(tokens):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            logits = model(tokens[:, :-1])
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())

    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 0.01)
    return Trainer(node, model, optimizer, TOKENS, loss, **{"batch": 12, "epochs": 2, "slices": 3} | options)


def digest(model):
    values = (one.reshape(-1).view(torch.uint8).numpy().tobytes() for one in model.state_dict().values())
    return hashlib.sha256(b"".join(values)).hexdigest()


def trained(node, model, **options):
    with trainer_for(node, model, **options) as trainer:
        losses = [progress.loss for progress in trainer]
        total = trainer.evaluate(TOKENS, lambda tokens: [model(tokens[:, :-1]).float().sum()], batch=9)
        trainer.gather_weights()
    assert {type(one) for one in model.parameters()} == {nn.Parameter}
    return losses, total, digest(model)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {"clip_norm": 0.5}),
        ({}, {"autocast": torch.bfloat16}),
        ({"reentrant": False}, {}),
        ({"reentrant": True}, {}),
        ({"dtype": torch.bfloat16}, {"gradient_type": torch.bfloat16}),
        ({"dtype": torch.float16}, {}),  # Its first loss scale overflows.
        ({"device": "meta"}, {}),
    ],
)
def test_sharding_changes_no_bit(node, model, options):
    losses, total, bits = trained(node, network(**model), **options)
    assert losses[-1] < losses[0]
    # In eval mode, PyTorch has fused kernels for a transformer's plain parameters.
    expected = (losses, pytest.approx(total, rel=1e-3), bits)
    assert trained(node, network(**model), shard_weights=True, **options) == expected


def test_few_blocks_are_held_at_once_and_the_graph_holds_none(node):
    model = network()
    storages, most = [], []

    def count(module, *_):
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(module.weight.untyped_storage()))
        most.append(len({one.cdata for one in storages if not one.expired()}))

    for block in model.blocks:
        block.linear1.register_forward_hook(count)
        block.linear2.register_forward_hook(count)
    list(trainer_for(node, model, shard_weights=True))
    assert 1 <= max(most) <= 4  # Of 8, each in a block of its own.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masters_add_up_steps_that_16_bits_would_lose(node, dtype):
    model = nn.Linear(1, 1, bias=False).to(dtype)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 2.0**-13)
    list(
        Trainer(node, model, optimizer, torch.ones(128, 1, dtype=dtype), lambda x: -model(x).mean(), batch=1)
    )
    assert (model.weight.dtype, model.weight.item()) == (dtype, 1 + 2.0**-6)


def trains(node, kind, victim="", folder=""):
    pulled.BLOCK_BYTES = 8192
    model = network(torch.bfloat16, "meta")
    options = {"gradient_type": torch.bfloat16, "epochs": 4, "checkpoints": troupe.Checkpoints(folder)}
    calls = []

    def fall(*_):
        calls.append(trainer.step)
        if calls[-1] == 7 and victim in (str(node.rank), "all"):
            os.kill(os.getpid(), signal.SIGKILL)

    model.blocks[1].register_full_backward_hook(fall)  # Some of its gradients have left by then.
    trainer = trainer_for(node, model, shard_weights=kind == "sharded", **options)
    list(trainer)
    print("result", digest(model))


def results(output):
    return set(re.findall("result.*", output))


def test_the_bits_outlast_a_loss_and_a_resume_with_or_without_sharding(tmp_path):
    expected = results(on_ranks(1, trains, "whole"))
    assert results(on_ranks(3, trains, "sharded", 0)) == expected
    assert results(on_ranks(2, trains, "whole", 1)) == expected
    assert launch(2, trains, "whole", "all", tmp_path).returncode == 1
    assert list(tmp_path.glob("step-*"))
    assert results(on_ranks(4, trains, "sharded", "", tmp_path)) == expected


def sums_in_bfloat16(node):
    model = network()
    optimizer = torch.optim.RAdam([one for one in model.parameters() if one.requires_grad], 0.01)
    options = {"batch": 12, "slices": 5, "state": [optimizer], "gradient_type": torch.bfloat16}
    for step in troupe.torch.Run(node, model, TOKENS, **options):
        for tokens in step:
            step.backward(model(tokens[:, :-1]).square().mean())
        assert model.scale.grad.equal(model.scale.grad.bfloat16().float())
        assert model.scale.grad.all()
        optimizer.step()
    print("result", digest(model))


def test_a_loop_of_ones_own_gets_the_same_bfloat16_sums_on_any_number_of_trainers():
    assert results(on_ranks(3, sums_in_bfloat16)) == results(on_ranks(1, sums_in_bfloat16))


def test_a_meta_model_is_saved_exported_and_started_from(node, tmp_path):
    load_file = pytest.importorskip("safetensors.torch").load_file
    saved, file = tmp_path / "saved", tmp_path / "model.safetensors"
    model = network(torch.bfloat16, "meta")
    *_, expected = trained(node, model, shard_weights=True, checkpoints=troupe.Checkpoints(saved))
    assert run(TROUPE, "checkpoint", "export", saved, file).returncode == 0
    (loaded := network(torch.bfloat16)).load_state_dict(load_file(file), strict=True)
    assert digest(loaded) == expected
    for source in (saved, file):
        model = network(torch.bfloat16, "meta")
        with trainer_for(node, model, shard_weights=True, start_from=source):
            assert digest(model) == expected


def test_the_optimizers_state_comes_with_a_warm_start(node, tmp_path):
    def steps(count, **options):
        torch.manual_seed(0)
        model = nn.Linear(3, 1)
        data, optimizer = torch.ones(count, 3), torch.optim.Adam(model.parameters(), 0.1)
        with Trainer(
            node,
            model,
            optimizer,
            data,
            lambda x: model(x).square().mean(),
            batch=1,
            shard_weights=True,
            **options,
        ) as trainer:
            list(trainer)
            return digest(model)

    steps(2, checkpoints=troupe.Checkpoints(tmp_path))
    assert (
        steps(3, start_from=tmp_path, with_optimizer_state=True) == steps(5) != steps(3, start_from=tmp_path)
    )


def test_the_initialiser_runs_children_first_and_each_tensor_has_its_own_seed(node):
    def initialise(module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight)
            module.bias.data.fill_(2)
        else:
            module[1].bias.mul_(3)

    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters())
    with Trainer(node, model, optimizer, TOKENS, print, batch=1, shard_weights=True, initialise=initialise):
        assert (model[0].bias.unique().item(), model[1].bias.unique().item()) == (2, 6)
        assert model[0].weight.std().item() == pytest.approx(1, abs=0.05)
        assert not model[0].weight.equal(model[1].weight)
        assert copy.deepcopy(model)[1].weight.equal(model[1].weight)


@pytest.mark.parametrize("shard_weights", [False, True])
@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_a_meta_tensor_that_gets_no_values_is_named(node, shard_weights, kind):
    model = network(device="meta")
    if kind == "buffer":
        model.register_buffer("odd", torch.ones(3, dtype=torch.bool, device="meta"))
    else:
        model.odd = nn.Parameter(torch.ones(3, device="meta"))
    with pytest.raises(troupe.Error, match="'odd' is on the meta device, and nothing gives it values"):
        trainer_for(node, model, shard_weights=shard_weights)


@pytest.mark.parametrize(
    "write",
    [
        lambda one: one.data.mul_(2),
        lambda one: torch.no_grad()(one.mul_)(2),
        lambda one: setattr(one, "data", torch.zeros_like(one)),
    ],
)
def test_a_write_to_a_sharded_weight_is_named(node, write):
    model = network()
    with pytest.raises(troupe.Error, match="has written to 'scale'"):
        for _ in trainer_for(node, model, shard_weights=True):
            write(model.scale)


def test_a_saved_tensor_that_is_changed_is_still_an_error(node):
    model = nn.Linear(9, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        list(
            Trainer(
                node,
                model,
                optimizer,
                TOKENS.float(),
                lambda x: model(x).exp().add_(1).mean(),
                batch=4,
                shard_weights=True,
            )
        )


def test_weights_that_are_gathered_before_a_break_stay(node):
    digests = []
    for shard_weights in (False, True):
        for progress in (trainer := trainer_for(node, model := network(), shard_weights=shard_weights)):
            if progress.steps == 2:
                trainer.gather_weights()
                break
        digests.append(digest(model))
    assert digests[0] == digests[1]
    with pytest.raises(troupe.Error, match="gathered, so the loop cannot go on"):
        for _ in (trainer := trainer_for(node, model, shard_weights=True)):
            trainer.gather_weights()


def test_the_body_never_reads_the_zeros_of_an_interrupted_pull(node, monkeypatch):
    with pytest.raises(troupe.Error, match="'scale' cannot be read now"):
        for _ in trainer_for(node, model := network(), shard_weights=True):
            monkeypatch.setattr(troupe.Training, "interrupted", True)
            model.state_dict()


def test_a_read_that_does_not_pull_is_an_error(node):
    with trainer_for(node, model := network(), shard_weights=True):
        other = nn.Parameter(torch.ones(32))
        for read in (torch.tensor, lambda one: setattr(other, "data", one) or other + 1):
            with (
                pytest.raises(RuntimeError, match="'scale' is sharded"),
                warnings.catch_warnings(action="ignore"),
            ):
                read(model.scale)


@pytest.mark.parametrize("shard_weights", [False, True])
def test_a_meta_model_may_have_an_lstm_tied_weights_and_norms_that_only_a_file_can_fill(
    node, tmp_path, shard_weights
):
    def build():
        normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        model = nn.ModuleList([nn.Embedding(200, 50), nn.Linear(50, 200), nn.LSTM(4, 4), normed])
        model[1].weight = model[0].weight
        return model

    norms = {name: one for name, one in build().state_dict().items() if name.startswith("3")}
    pytest.importorskip("safetensors.torch").save_file(norms, file := tmp_path / "norms.safetensors")
    with torch.device("meta"):
        model = build()
    optimizer = torch.optim.SGD(model.parameters())
    options = {"batch": 1, "shard_weights": shard_weights, "start_from": file}
    with pytest.warns(match="is not there"):
        trainer = Trainer(
            node, model, optimizer, torch.ones(2, 4), lambda x: model[3](model[2](x)[0]).sum(), **options
        )
    assert model[1].weight.std().item() == pytest.approx(1, abs=0.05)
    assert model[3].bias.equal(norms["3.bias"])
    assert len(list(trainer)) == 2


def test_a_meta_tensor_that_is_only_an_attribute_is_named(node):
    model = network(device="meta")
    model.norm.mix = torch.eye(3, device="meta")
    with pytest.raises(troupe.Error, match=r"'norm\.mix' is on the meta device, and is no parameter"):
        trainer_for(node, model)


def test_a_meta_model_starts_from_the_files_of_hugging_face(node, tmp_path):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, **shape)
    (saved := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    with trainer_for(node, model, shard_weights=True, start_from=tmp_path, initialise=model._init_weights):
        assert model(TOKENS).logits.equal(saved(TOKENS).logits)


def test_misuse_is_named(node):
    model = network()
    with pytest.raises(troupe.Error, match="they lack this RAdam"):
        Trainer(
            node, model, torch.optim.RAdam(model.parameters()), TOKENS, print, batch=1, shard_weights=True
        )
    with pytest.raises(troupe.Error, match="for a model on the meta device"):
        trainer_for(node, model, initialise=print)
    with pytest.raises(troupe.Error, match="'gradient_type' must be"):
        trainer_for(node, model, gradient_type=torch.float16)
    with trainer_for(node, model, shard_weights=True) as trainer:
        list(trainer)
        with pytest.raises(troupe.Error, match="sharded by another trainer"):
            trainer_for(node, model)
    assert model.scale.shape == (32,)
    with pytest.raises(troupe.Error, match="have ended with the run"):
        model.state_dict()
