"""Fine-tunes distilgpt2 in bfloat16, with no process holding the whole model.

    pip install transformers
    troupe run -n 3 -- python sharded_gpt2.py /usr/share/common-licenses/GPL-3

Kill any process, and the others print the hash of an unbroken run. With --float32 it trains whole weights in
32 bits, for losses to compare with. Dropout is off, or the two would draw different masks.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import troupe.torch

STEPS, BATCH, LENGTH = 20, 3, 32

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name at Hugging Face, or a folder")
parser.add_argument("--float32", action="store_true")
flags = parser.parse_args()

torch.set_num_threads(1)
dtype = torch.float32 if flags.float32 else torch.bfloat16
text = AutoTokenizer.from_pretrained(flags.model)(flags.text.read_text(), return_tensors="pt").input_ids
data = text[0, : STEPS * BATCH * LENGTH].view(-1, LENGTH)
model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=dtype).eval()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)


def loss(tokens: Tensor) -> Tensor:
    mean: Tensor = model(tokens, labels=tokens).loss
    return mean


with troupe.join() as node:
    print("pid", os.getpid(), flush=True)
    trainer = troupe.torch.Trainer(
        node,
        model,
        optimizer,
        data,
        loss,
        batch=BATCH,
        slices=3,
        shard_weights=not flags.float32,
        gradient_type=dtype,
    )
    for progress in trainer:
        if trainer.trainer == 0:
            print(f"step {progress.steps}: loss {progress.loss:.4f}", flush=True)
    digest = hashlib.sha256()
    for parameter in model.parameters():  # Each is pulled in turn.
        digest.update(parameter.detach().float().numpy().data)
    print("sha256", digest.hexdigest())
