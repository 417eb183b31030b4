"""Least squares with NumPy alone: troupe run -n 3 -- python regression.py"""

import numpy as np

import troupe

random = np.random.default_rng(0)
x = random.standard_normal((1000, 8), np.float32)
y = x @ np.arange(8, dtype=np.float32)

with troupe.join() as node:
    adam = troupe.Optimizer("adam", 0.1)
    run = troupe.Training(
        node, {"w": np.zeros(8, "f4")}, samples=len(x), batch=64, epochs=20, slices=4, optimizer=adam
    )
    w = run.weight("w")
    for step in run:
        for part in step.slices:
            error = x[part.samples] @ w - y[part.samples]
            part.gradient("w")[:] = 2 * error @ x[part.samples]
            part.report(error @ error)
    if run.trainer == 0:
        print(w.tolist())
