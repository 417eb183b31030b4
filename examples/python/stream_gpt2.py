"""Fine-tunes distilgpt2 on a streamed text, with Adafactor and a moving average of the weights.

    pip install transformers datasets
    troupe run -n 2 --max-restarts 1 -- python stream_gpt2.py /usr/share/common-licenses/GPL-3

Kill either process. Another takes its place, and both print the hash of an unbroken run.
"""

import argparse
import hashlib
import os

import datasets
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import AutoModelForCausalLM, AutoTokenizer

import troupe.torch

LENGTH = 32

parser = argparse.ArgumentParser()
parser.add_argument("text")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name at Hugging Face, or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--min-trainers", type=int, default=0)
flags = parser.parse_args()

torch.set_num_threads(1)
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(flags.model)
model = AutoModelForCausalLM.from_pretrained(flags.model).train()
optimizer = torch.optim.Adafactor(model.parameters(), lr=1e-3)
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))


def cut_into_blocks(lines: dict[str, list[str]]) -> dict[str, list[list[int]]]:
    tokens = tokenizer("\n".join(lines["text"])).input_ids
    return {"tokens": [tokens[end - LENGTH : end] for end in range(LENGTH, len(tokens), LENGTH)]}


lines = datasets.IterableDataset.from_text(flags.text)
stream = lines.map(cut_into_blocks, batched=True, batch_size=50, remove_columns="text").with_format("torch")

with troupe.join() as node:
    print("pid", os.getpid(), flush=True)
    run = troupe.torch.Run(
        node,
        model,
        stream,
        batch=4,
        steps=flags.steps,
        slices=2,
        state=[optimizer, average],
        min_trainers=flags.min_trainers,
    )
    for step in run:
        for batch in step:
            step.backward(model(batch["tokens"], labels=batch["tokens"]).loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        average.update_parameters(model)
        if step.index % 5 == 0 and run.trainer == 0:
            print(f"step {step.index}: loss {step.loss:.4f} on {run.trainers} trainers", flush=True)

digest = hashlib.sha256()
for parameter in average.parameters():
    digest.update(parameter.detach().numpy().data)
print("sha256", digest.hexdigest())
