"""Libraries that are built on `torch.distributed`, on our backend. Each must give one process's result."""

import copy
import sys
from pathlib import Path

import pytest
from commands import TROUPE, run
from namespaces import hosts
from ranks import environment

torch = pytest.importorskip("torch")
dist, nn = torch.distributed, torch.nn

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(1))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def stepped(model, x):
    (model(x) - x).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (2,))


def assert_whole_is(model, expected):
    whole = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in model.parameters()]
    torch.testing.assert_close(whole, list(expected.parameters()))


def fsdp2_and_its_checkpoint(folder):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    model = stepped(fully_shard(network(), mesh=mesh()), X.chunk(2)[dist.get_rank()])
    assert_whole_is(model, stepped(network(), X))
    checkpoint.save(model.state_dict(), checkpoint_id=folder / "sharded")
    loaded = network()
    checkpoint.load(loaded.state_dict(), checkpoint_id=folder / "sharded")
    assert_whole_is(model, loaded)


def tensor_parallel(_folder):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = parallelize_module(network(), mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert_whole_is(stepped(model, X), stepped(network(), X))


def pipeline(_folder):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    part = slice(2) if dist.get_rank() == 0 else slice(2, 3)
    own = network()[part]
    schedule = Schedule1F1B(
        PipelineStage(own, dist.get_rank(), 2, torch.device("cpu")), 4, nn.functional.mse_loss
    )
    schedule.step(X) if dist.get_rank() == 0 else schedule.step(target=X)
    torch.optim.SGD(own.parameters(), 0.1).step()
    assert_whole_is(own, stepped(network(), X)[part])


def hugging_faces_trainer(folder):
    import transformers

    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = network()

        def forward(self, x):
            return {"loss": (self.inner(x) - x).square().mean()}

    model = WithLoss()
    options = {"max_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 0.1, "optim": "sgd"}
    options |= {"max_grad_norm": 0, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder / "hf"), **options)
    transformers.Trainer(model, arguments, train_dataset=[{"x": x} for x in X]).train()
    assert arguments.world_size == 2
    assert_whole_is(model, stepped(network(), X))


def lightning_with_sync_dist(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = network()

        def training_step(self, x):
            return (self.inner(x) - x).square().mean()

        def validation_step(self, x):
            self.log("error", self.training_step(x), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, loader = Module(), torch.utils.data.DataLoader(X, 4)
    strategy = lightning.pytorch.strategies.DDPStrategy(process_group_backend="troupe")
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=1, strategy=strategy, default_root_dir=folder, **quiet
    )
    trainer.fit(module, loader, copy.copy(loader))
    expected = stepped(network(), X)
    assert_whole_is(module, expected)
    assert trainer.callback_metrics["error"].item() == pytest.approx((expected(X) - X).square().mean().item())


CHECKS = (
    fsdp2_and_its_checkpoint,
    tensor_parallel,
    pipeline,
    hugging_faces_trainer,
    lightning_with_sync_dist,
)


def test_each_library_gives_one_processs_result(tmp_path):
    pytest.importorskip("lightning")
    with hosts(1) as (host,):
        words = (TROUPE, "run", "-n", 2, "--", sys.executable, __file__, tmp_path)
        done = run(*host.enter, *words, env=environment(HF_HUB_OFFLINE=1))
    assert (done.returncode, done.stdout.count("is right")) == (0, 2 * len(CHECKS)), done.stderr


if __name__ == "__main__":
    dist.init_process_group("troupe")
    for check in CHECKS:
        check(Path(sys.argv[1]))
        assert dist.get_backend() == "troupe"
        print(check.__name__, "is right", flush=True)
