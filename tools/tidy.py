"""Runs clang-tidy on every source of a finished build, and remembers by content what has passed.

Most of clang-tidy's time goes to the headers of CAF, Protobuf and the standard library. So the sources of a
folder are checked together, as one translation unit, and their file-local names must differ.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIDY = "clang-tidy-22"
CLANG = "clang++-22"
STANDS_ALONE = re.compile(r"^int main\(|hwy/foreach_target", re.M)
KEPT_FLAGS = re.compile(r"-(D|I|std=|isystem|idirafter)")


@dataclass(frozen=True)
class Batch:
    flags: tuple[str, ...]
    sources: tuple[Path, ...]

    def text(self) -> str:
        return "".join(f'#include "{source}"\n' for source in self.sources)


def flags_of(command: str) -> tuple[str, ...]:
    """What the preprocessor needs. The rest is for GCC, its precompiled header included."""
    return tuple(
        word for word in shlex.split(command.replace("-isystem ", "-isystem")) if KEPT_FLAGS.match(word)
    )


def component_of(source: Path) -> Path:
    """The folder of a kind of actor, with its subfolders. Otherwise the source's own."""
    parts = source.relative_to(ROOT).parts
    return ROOT.joinpath(*parts[:2]) if parts[0] == "actors" else source.parent


def find_batches(build: Path) -> list[Batch]:
    groups: dict[tuple[tuple[str, ...], Path], list[Path]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if source.is_relative_to(ROOT) and not source.is_relative_to(build):
            alone = STANDS_ALONE.search(source.read_text())
            groups[flags_of(entry["command"]), source if alone else component_of(source)].append(source)
    return [Batch(flags, tuple(sorted(sources))) for (flags, _), sources in groups.items()]


def fingerprint(batch: Batch, settings: bytes) -> str:
    """Covers every file that the batch includes, comments and all, but not where the checkout lies."""
    listing = [CLANG, *batch.flags, "-M", "-xc++", "-"]
    rule = subprocess.run(listing, input=batch.text(), capture_output=True, text=True, check=True).stdout
    digest = hashlib.sha256(settings + " ".join(batch.flags).replace(str(ROOT), "").encode())
    for file in shlex.split(rule.replace("\\\n", " "))[1:]:
        digest.update(Path(file).read_bytes())
    return digest.hexdigest()


def check(batch: Batch, build: Path, cache: Path, settings: bytes) -> bool:
    passed = cache / fingerprint(batch, settings)
    if passed.exists():
        return True
    unit = build / "tidy" / f"{passed.name}.cpp"
    unit.write_text(batch.text())
    start = time.monotonic()
    command = [TIDY, "--quiet", f"--config-file={ROOT}/.clang-tidy", str(unit), "--", *batch.flags]
    done = subprocess.run(command, capture_output=True, text=True)
    unit.unlink()
    name = Path(os.path.commonpath(batch.sources)).relative_to(ROOT)
    print(f"{done.stdout}clang-tidy: {name}, {time.monotonic() - start:.0f} s", flush=True)
    if done.returncode == 0:
        passed.touch()
    else:
        print(done.stderr, file=sys.stderr)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=lambda text: Path(text).resolve())
    parser.add_argument("--cache", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    (arguments.build / "tidy").mkdir(exist_ok=True)
    settings = subprocess.check_output([TIDY, "--version"]) + (ROOT / ".clang-tidy").read_bytes()
    batches = sorted(find_batches(arguments.build), key=lambda batch: -len(batch.sources))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(
            pool.map(lambda batch: check(batch, arguments.build, arguments.cache, settings), batches)
        )
    return 0 if batches and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
