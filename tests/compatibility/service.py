"""Written against release 0.1, so do not change it: service.py FOLDER

`service_checkpoint` beside it is what two processes of it saved after 3 pushes, and `service.json` what they
printed. Its arithmetic has the same bits on every CPU.
"""

import json
import sys

import numpy as np

import troupe

FIRST = {
    "w": np.arange(1100, dtype="f4").reshape(100, 11) / 64,
    "half": np.array([0.5, -2, 3], "f2"),
    "wide": np.array([1 / 3], "f8"),
    "count": np.array([1, 2], "i8"),
}
OPTIMIZERS = {"w": troupe.Optimizer("adam", 0.25), "half": troupe.Optimizer("momentum", 0.001)}
KEYS = [2, 5, 2**63 + 1]

with troupe.join() as node:
    troupe.serve_parameters(node, wait=False)
    if node.rank == 0:
        with troupe.ParameterClient(node, trainer=0, trainers=1) as client:
            client.begin_init()
            for name, values in FIRST.items():
                client.init(name, values, OPTIMIZERS.get(name))
            client.init_table(troupe.Table("rows", 3, seed=5, optimizer=troupe.Optimizer("adagrad", 0.5)))
            client.finish_init(clip_norm=100, checkpoints=troupe.Checkpoints(sys.argv[1]))
            origin = client.origin()
            for push in range(origin.step + 1, 7):
                gradients = {name: now.values for name, now in zip(FIRST, client.pull(FIRST), strict=True)}
                client.push({**gradients, "rows": troupe.Rows(KEYS, client.pull_rows("rows", KEYS).values)})
                if push == 3:
                    client.save(b"three")
            pulled = [*client.pull(FIRST), client.pull_rows("rows", [*KEYS, 99])]
            last = [
                [now.version, now.values.reshape(-1)[:: 1 + now.values.size // 20].tolist()] for now in pulled
            ]
            print(json.dumps({"origin": [origin.step, origin.state.decode()], "last": last}))
    node.barrier()
