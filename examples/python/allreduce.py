"""The first program: troupe run -n 3 -- python allreduce.py"""

import numpy as np

import troupe

with troupe.join() as node:
    world = troupe.Group(node)
    x = np.ones(1000, np.float32)
    world.allreduce(x, op="sum")
    print(f"rank {node.rank} of {node.size} has {x[0]}")
