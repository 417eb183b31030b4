"""Python's actors, beside Monarch's and Ray's."""

import statistics
from collections import defaultdict

from harness import KEEPS_MEMORY, on_loopback_only, peer, records_of, spread

ROUNDS = 3
CONTENDERS = {"troupe": "Troupe", "monarch": "Monarch", "ray": "Ray", "graph": "Ray's compiled graph"}
ROWS = {
    "call": "An empty call and its answer, µs",
    "array": "16 MiB there and back, ms",
    "stream": "A call with 100 in flight, µs",
    "group": "One call to a group of 8, µs",
    "start": "Starting 8 processes with an actor each, s",
}


def actors() -> None:
    """Python actors in other processes of the host, beside Monarch and Ray"""
    figures: dict[str, dict[str, list[float]]] = {row: defaultdict(list) for row in ROWS}
    for _ in range(ROUNDS):
        for part in ("call", "array", "stream", "group"):
            for name in CONTENDERS:
                for record in records_of(
                    *on_loopback_only(*KEEPS_MEMORY, *peer("actor_calls.py"), name, part)
                ):
                    figures[record["name"]][name].append(record["value"])
    print(
        f"\n| Python actors | {' | '.join(CONTENDERS.values())} | Monarch / Troupe | Fastest peer / Troupe |"
    )
    print("|---" * (len(CONTENDERS) + 3) + "|")
    for row, title in ROWS.items():
        medians = {name: statistics.median(values) for name, values in figures[row].items()}
        own = medians.pop("troupe")
        cells = [spread(figures[row][name]) if name in figures[row] else "" for name in CONTENDERS]
        cells += [f"{theirs / own:.1f}" for theirs in (medians["monarch"], min(medians.values()))]
        print(f"| {title} | {' | '.join(cells)} |")
