"""Breaks the rules of recovery one at a time, and expects the chaos tests to notice: mutants.py BUILD [WORD].

Each broken file is compiled apart and linked ahead of the library, so sources and build stay as they are.
With a WORD, only the rules whose names have it are broken.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = "bin/simulation_tests"

# By rule: a file, a text that it holds once, and what replaces that.
MUTANTS = {
    "the generation check": (
        "actors/parameters/shard/shard.cpp",
        "if (number != generation_) {",
        "if (number < 0) {",
    ),
    "the ledger's check of a push that comes again": (
        "actors/parameters/shard/round_protocol.cpp",
        "return only_lacking && holder_.store().has_applied(piece, record);",
        "return only_lacking && piece < 0;",
    ),
    "waiting for all to be prepared before a step is applied": (
        "actors/parameters/shard/step_protocol.cpp",
        "} else if (table_.is_prepared() && !closings_.empty()) {",
        "} else if (table_.is_closed() && !closings_.empty()) {",
    ),
    "discarding all of a failed attempt": (
        "actors/recovery/settlement.cpp",
        "are_prepared = are_prepared && std::ranges::all_of(",
        "are_prepared = std::ranges::all_of(",
    ),
    "owning a sum before the vote": (
        "actors/parameters/shard/step_protocol.cpp",
        "if (!part.gradients.empty() && array_sharing::is_lent(part.gradients.front())) {",
        "if (part.first < 0) {",
    ),
    "halting before asking": (
        "actors/recovery/controller.cpp",
        "then_all(std::move(halted), [this, go_on = std::move(go_on)] { ask_for_holdings(go_on); });",
        "ask_for_holdings(std::move(go_on));",
    ),
    "the replicas' sums before a step is finished": (
        "actors/recovery/settlement.cpp",
        "const std::int64_t steps = furthest(std::ranges::max(pieces, {}, furthest));",
        "const std::int64_t steps = furthest(std::ranges::max(pieces, {}, furthest)) +"
        " std::ranges::all_of(pieces, [](const copy_list& all) {"
        " return std::ranges::any_of(all, [](const piece_copy& one) { return one.held->has_sums(); }); });",
    ),
    "writing a record before acting on it": (
        "runtime/membership/log_keeper.cpp",
        "is_idle() ? work() :",
        "is_idle() || closings_.empty() ? work() :",
    ),
    "the newest record for publishing a checkpoint": (
        "runtime/membership/folder_claim.cpp",
        "found == tenure::deposed && newest.term() > job.term()",
        "found == tenure::deposed && newest.term() < 0",
    ),
    "waiting for the early pushes that a relay has yet to answer": (
        "actors/training/trainer/step_sender.cpp",
        "if (early_under_way_ == 0) {",
        "if (early_under_way_ >= 0) {",
    ),
    "waiting for the relays before a seal is answered": (
        "actors/parameters/shard/step_protocol.cpp",
        "if (relayed_pulls_ > 0) {",
        "if (relayed_pulls_ < 0) {",
    ),
    "the recall of loans": ("runtime/messaging/router.cpp", "lent.recall();", "std::ignore = lent;"),
}


def link_mutant(build: Path, folder: Path, name: str, whole: str, broken: str) -> Path:
    source = (ROOT / name).read_text()
    if source.count(whole) != 1:
        sys.exit(f"{name} no longer holds `{whole}` once")
    (folder / "mutant.cpp").write_text(source.replace(whole, broken))
    entries = json.loads((build / "compile_commands.json").read_text())
    compiler = next(entry["command"] for entry in entries if entry["file"] == str(ROOT / name))
    steps = subprocess.check_output(["ninja", "-t", "commands", PROGRAM], cwd=build, text=True)
    for command in (
        f"{compiler.split(' -o ')[0]} -o {folder}/mutant.o -c {folder}/mutant.cpp",
        steps.splitlines()[-1].replace(f"-o {PROGRAM}", f"{folder}/mutant.o -o {folder}/tests"),
    ):
        subprocess.run(command, shell=True, cwd=build, check=True)
    return folder / "tests"


def first_failure(program: Path) -> str | None:
    words = [str(program), "--run_test=chaos_test,head_test,loan_test,relay_test", "--color_output=no"]
    done = subprocess.run(words, capture_output=True, text=True)
    errors = [line.partition("error: ")[2] for line in done.stdout.splitlines() if "error: " in line]
    return None if done.returncode == 0 else (errors or [f"status {done.returncode}"])[0][:300]


def main(build: Path, word: str = "") -> int:
    if failure := first_failure(build / PROGRAM):
        sys.exit(f"the tests fail with no rule broken: {failure}")
    missed = 0
    for rule, mutation in MUTANTS.items():
        if word not in rule:
            continue
        with tempfile.TemporaryDirectory() as folder:
            failure = first_failure(link_mutant(build, Path(folder), *mutation))
        print(f"without {rule}: {f'caught {failure}' if failure else 'MISSED'}", flush=True)
        missed += failure is None
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), *sys.argv[2:]))
