"""Fine-tunes distilgpt2 on a text, and compares the losses with those of one plain PyTorch process.

    pip install transformers
    troupe run -n 2 -- python finetune_gpt2.py /usr/share/common-licenses/GPL-3

The model comes from Hugging Face. Dropout is off, or the two runs would draw different masks.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import troupe.torch

NAME = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 8, 5, 64


def prepare() -> tuple[Any, torch.optim.Optimizer]:
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    assert model.lm_head.weight is model.transformer.wte.weight
    return model, torch.optim.AdamW(model.parameters(), lr=5e-5)


def loss(model: Any, tokens: Tensor) -> Tensor:
    mean: Tensor = model(tokens, labels=tokens).loss
    return mean


def plain_losses(data: Tensor) -> list[float]:
    model, optimizer = prepare()
    losses = []
    for tokens in data.split(BATCH):
        optimizer.zero_grad()
        mean = loss(model, tokens)
        torch.autograd.backward(mean)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(mean.item())
    return losses


torch.set_num_threads(1)
text = AutoTokenizer.from_pretrained(NAME)(Path(sys.argv[1]).read_text(), return_tensors="pt").input_ids
data = text[0, : STEPS * BATCH * LENGTH].view(-1, LENGTH)
model, optimizer = prepare()
with troupe.join() as node:
    trainer = troupe.torch.Trainer(
        node,
        model,
        optimizer,
        data,
        functools.partial(loss, model),
        batch=BATCH,
        slices=2,
        shuffle=False,
        clip_norm=1,
    )
    losses = [progress.loss for progress in trainer if not progress.is_replay]

if node.rank == 0:
    for ours, plain in zip(losses, plain_losses(data), strict=True):
        print(f"Troupe {ours:.6f}, PyTorch {plain:.6f}, difference {ours - plain:+.1e}")
