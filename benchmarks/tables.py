"""Tables beside FBGEMM's."""

import os
from collections.abc import Callable

from harness import BIN, HERE, KEEPS_MEMORY, TROUPE, compare, on_loopback_only, records_of, spread, take_turns
from parameters import figures_of, job

ROUNDS = 5


def milliseconds(*words: object, threads: int = 1, shards: int = 0) -> Callable[[], list[float]]:
    """FBGEMM needs another PyTorch than the other benchmarks, and all contenders here run with that."""
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(HERE.parent / "examples" / "python")])
    python = (*KEEPS_MEMORY, f"OMP_NUM_THREADS={threads}", f"PYTHONPATH={paths}", os.environ["FBGEMM_PYTHON"])
    launcher = (TROUPE, "run", "-n", 1 + shards, "--") if shards else ()
    command = on_loopback_only(*launcher, *python, HERE / "peers" / "torch_tables.py", *words)
    return lambda: [records_of(*command)[-1]["ms"]]


def beside_fbgemm(work: str, rows: int, kinds: dict[str, str]) -> dict[str, Callable[[], list[float]]]:
    return {
        **{f"Troupe, {name}": milliseconds(work, kind, rows) for name, kind in kinds.items()},
        "FBGEMM, 1 thread": milliseconds(work, "fbgemm", rows),
        "FBGEMM, 2 threads": milliseconds(work, "fbgemm", rows, threads=2),
    }


def tables() -> None:
    """rows through the Python client and through modules, and a click model, beside FBGEMM"""
    kinds = {"the client": "client", "`EmbeddingBag` under `Run`": "module"}
    apart = {
        f"Troupe, {name}, {layout}": milliseconds("rows", kind, 10**6, shards, shards=shards)
        for name, kind in kinds.items()
        for layout, shards in (("the shard in another process", 1), ("two copies in two others", 2))
    }
    compare("4,096 rows of a million, ms", take_turns(beside_fbgemm("rows", 10**6, kinds) | apart, ROUNDS))
    compare("4,096 rows of ten million, ms", take_turns(beside_fbgemm("rows", 10**7, kinds), 3))
    clicks = beside_fbgemm("clicks", 10**6, {"`Embedding` under `Run`": "module"})
    clicks["Troupe, two copies in two other processes"] = milliseconds("clicks", "module", 10**6, 2, shards=2)
    compare("A step of the click model, ms", take_turns(clicks, 3))

    print("\n| Rows, from C++ | Million rows a second | The shard's memory / rows and state |\n|---|---|---|")
    for rows in (10**6, 10**7):
        figures = [figures_of(job("bench_service", "error", "sparse", rows)) for _ in range(3)]
        rate = spread([one["million rows a second"] for one in figures])
        print(f"| {rows:,} | {rate} | {max(one['memory'] for one in figures):.2f} |", flush=True)

    print("\n| Million new ids, with 'max_rows' of a million | MB | Million rows a second |\n|---|---|---|")
    for row in records_of(BIN / "bench_turnover"):
        print(f"| {row['millions']} | {row['megabytes']:.1f} | {row['rate']:.1f} |")
