"""A convolutional network on Fashion-MNIST: troupe run -n 2 -- python fashion_cnn.py

Kill a process, and it prints the same hash.
"""

import argparse
import gzip
import hashlib
import os

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

import troupe.torch


class Fashion(Dataset[tuple[Tensor, int]]):
    """The training images are mirrored at random."""

    def __init__(self, part: str) -> None:
        def read(name: str, header: int) -> Tensor:
            with gzip.open(f"/usr/share/datasets/fashion-mnist/{part}-{name}-ubyte.gz") as file:
                return torch.tensor(np.frombuffer(file.read(), np.uint8, offset=header))

        self.images = read("images-idx3", 16).view(-1, 1, 28, 28)
        self.labels = read("labels-idx1", 8)
        self.mirrors = part == "train"

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index] / 255
        return image.flip(2) if self.mirrors and torch.rand(()) < 0.5 else image, int(self.labels[index])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--samples", type=int, default=60_000)
parser.add_argument("--epochs", type=int, default=2)
flags = parser.parse_args()

torch.set_num_threads(1)  # The bits of a convolution depend on it.
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 16, 3, stride=2),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, stride=2),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.25),
    nn.Linear(32 * 6 * 6, 10),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)
dataset = Subset(Fashion("train"), range(flags.samples))


def loss(batch: list[Tensor]) -> Tensor:
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def count_right(batch: list[Tensor]) -> list[Tensor]:
    images, labels = batch
    return [(model(images).argmax(1) == labels).sum()]


with troupe.join() as node:
    print(f"pid {os.getpid()}", flush=True)
    trainer = troupe.torch.Trainer(
        node,
        model,
        optimizer,
        dataset,
        loss,
        batch=128,
        epochs=flags.epochs,
        slices=4,
        scheduler=scheduler,
        num_workers=1,
    )
    for progress in trainer:
        if progress.steps % 20 == 0 and not progress.is_replay and trainer.trainer == 0:
            print(f"step {progress.steps}: loss {progress.loss:.4f}", flush=True)
    (right,) = trainer.evaluate(Fashion("t10k"), count_right, batch=500)

digest = hashlib.sha256(b"".join(values.numpy().tobytes() for values in model.state_dict().values()))
print(f"accuracy {right / 10_000:.2%}, sha256 {digest.hexdigest()}")
