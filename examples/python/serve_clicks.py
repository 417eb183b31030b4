"""Scores a day's first rows with what clicks.py has trained: python serve_clicks.py DAY.csv FOLDER"""

import sys

import torch
from clicks import Clicks, read_day

import troupe.torch

torch.set_num_threads(1)
columns, day = read_day(sys.argv[1])
model = Clicks(columns)
with troupe.join() as node:
    served = troupe.torch.Served(node, model, sys.argv[2])
    print(f"step {served.step}")
    print("scores", model(day[:3, 1:]).sigmoid().tolist())
