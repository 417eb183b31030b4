"""Breaks the rules of recovery one at a time, in a copy of the sources, and expects the chaos tests to notice."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "build" / "mutants"

# By rule: a file, a text that it holds once, and what replaces that.
MUTANTS = {
    "the generation check": (
        "actors/parameters/shard.cpp",
        "const bool is_served = engine_ && engine_->service().id() == service;",
        "const bool is_served = engine_ && service != 0;",
    ),
    "the de-duplication of pushes": (
        "actors/parameters/round_table.cpp",
        "if (id > own.last_push) {",
        "if (id > 0 && id >= own.last_push) {",
    ),
    "the snapshot's commit rule": (
        "actors/recovery/restorer.cpp",
        "copied.then(self_, answer,",
        "answer();\ncopied.then(self_, [] {},",
    ),
}


def chaos_passes() -> bool:
    build = ["cmake", "--build", "build", "--target", "simulation_tests"]
    subprocess.run(build, cwd=COPY, check=True, stdout=subprocess.DEVNULL)
    test = [COPY / "build" / "bin" / "simulation_tests", "--run_test=chaos_test", "--color_output=no"]
    done = subprocess.run(test, capture_output=True, text=True)
    for line in [line for line in done.stdout.splitlines() if "error" in line][:1]:
        print(f"    {line[:300]}")
    return done.returncode == 0


def main() -> int:
    shutil.copytree(ROOT, COPY, ignore=shutil.ignore_patterns("build", "build-*", ".*"), dirs_exist_ok=True)
    configure = ["cmake", "--preset", "release", "-DTROUPE_BUILD_TESTS=ON", "--log-level=WARNING"]
    subprocess.run(configure, cwd=COPY, check=True, stdout=subprocess.DEVNULL)
    if not chaos_passes():
        sys.exit("the tests fail with no rule broken")
    missed = 0
    for rule, (name, whole, broken) in MUTANTS.items():
        source = (ROOT / name).read_text()
        if source.count(whole) != 1:
            sys.exit(f"{name} no longer holds `{whole}` once")
        print(f"without {rule}:", flush=True)
        (COPY / name).write_text(source.replace(whole, broken))
        passes = chaos_passes()
        (COPY / name).write_text(source)
        print("    MISSED" if passes else "    caught", flush=True)
        missed += passes
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
