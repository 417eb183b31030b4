import os
import re
import signal

import numpy as np
import pytest
from commands import BUILD, ROOT, TROUPE, program, run, started


def test_hello():
    assert "[2] hello from rank 2 of 3" in run(TROUPE, "run", "-n", 3, "--", program("hello")).stdout


def test_allreduce():
    assert run(program("allreduce")).stdout == "rank 0 has 1\n"
    assert "[2] rank 2 has 3" in run(TROUPE, "run", "-n", 3, "--", program("allreduce")).stdout


def test_the_counter_gives_each_rank_another_total():
    output = run(TROUPE, "run", "-n", 3, "--", program("counter")).stdout
    assert sorted(re.findall(r"the total is (\d+)", output)) == ["10", "20", "30"]


def test_federated_averaging_learns_from_unequal_shares():
    output = run(TROUPE, "run", "-n", 3, "--lane", "tcp", "--", program("federated_averaging")).stdout
    assert sorted(re.findall(r"(\d+) samples", output)) == ["10000", "20000", "30000"]
    assert float(re.search(r"round 5: test accuracy (.*)", output)[1]) > 0.82


def test_custom_operator():
    assert run(program("custom_operator")).stdout == "y = 1 8 270\nx@GRAD = 3 12 270\n"


def test_logistic_regression_gives_the_same_bits_alone_and_as_a_job(tmp_path):
    random = np.random.default_rng(0)
    truth = random.normal(size=8)
    files = [tmp_path / f"part-{count}" for count in (3000, 0, 17, 801)]
    for file in files:
        x = random.normal(size=(int(file.name[5:]), 8))
        np.c_[x, x @ truth > 0.5].astype("f4").tofile(file)
    alone = run(program("logistic_regression"), *files).stdout
    assert float(alone.split()[1]) > 0.97
    together = run(TROUPE, "run", "-n", 3, "--", program("logistic_regression"), *files).stdout
    assert together.replace("[0] ", "") == alone


def test_push_pull_ends_at_the_mean():
    assert run(TROUPE, "run", "-n", 3, "--", program("push_pull")).stdout.count("w[0] = 1.000") == 3


def test_the_pipeline_learns_and_survives_a_replica():
    losses = re.findall(r"loss (.*)", run(TROUPE, "run", "-n", 3, "--", program("pipeline")).stdout)
    assert float(losses[-1]) < float(losses[0]) / 20
    assert "No errors detected" in run(program("pipeline_test"), "--no_color_output").stderr


def test_a_caf_program_trains_on_shards():
    assert "[0] w[0] = 2.000" in run(TROUPE, "run", "-n", 3, "--", program("caf_program")).stdout


def test_next_word_puts_words_of_a_kind_together_alone_and_as_a_job(tmp_path):
    kinds = ["red green blue white", "cat dog fox owl", "sees hears likes fears", "often never always seldom"]
    random = np.random.default_rng(0)
    words = [random.choice(kind.split()) for _ in range(1500) for kind in kinds]
    (tmp_path / "text").write_text(" ".join(words))
    command = (program("next_word"), tmp_path / "text", 3, "cat", "red")
    alone = run(*command).stdout
    *losses, cat, red = alone.splitlines()
    assert float(losses[-1].split()[1]) < np.log(4) + 0.1
    assert sorted(cat.split()) == ["cat:", "dog", "fox", "owl"]
    assert sorted(red.split()) == ["blue", "green", "red:", "white"]
    assert run(TROUPE, "run", "-n", 3, "--", *command).stdout.replace("[0] ", "") == alone


def test_cart_pole_is_solved_though_its_only_rollout_process_is_killed():
    with started(TROUPE, "run", "-n", 2, "--", program("cart_pole")) as job:
        pids = dict(job.stdout.readline().split(" pid ") for _ in range(2))
        os.kill(int(pids["[1]"]), signal.SIGKILL)
        output, errors = job.communicate(timeout=300)
    assert "was killed by SIGKILL" in errors
    assert float(re.search(r"solved: the pole stays up for ([\d.]+)", output)[1]) >= 475
    assert job.returncode == 0, errors


def test_the_kit_finds_the_ordering_bug_and_replays_it_in_another_process():
    def report(**variables):
        done = run(
            program("ordering_bug"), "--run_test=announcing_too_early", env={**os.environ, **variables}
        )
        assert done.returncode != 0
        return done.stdout

    found = report()
    assert "[0 != 42]" in found
    assert "store.Get" in found
    assert report(TROUPE_SEED=re.search(r"TROUPE_SEED=(\d+)", found)[1]) == found
    assert run(program("ordering_bug"), "--run_test=waiting_for_the_write").returncode == 0


def check_syntax(source):
    folders = (f"-I{BUILD}/include", f"-I{BUILD}/generated")
    return run("c++", "-std=c++20", "-fsyntax-only", *folders, "-xc++", "-", input=source)


@pytest.mark.parametrize(
    "declaration", ["troupe::actor<troupe::takes<float>>", "troupe::message<std::vector<float>>"]
)
def test_a_type_that_cannot_travel_is_a_readable_compile_error(declaration):
    source = f"#include <troupe/runtime/actor.hpp>\n{declaration} variable;"
    done = check_syntax(source)
    assert "this type cannot travel" in next(line for line in done.stderr.splitlines() if "error:" in line)


def test_no_two_headers_define_one_name():
    """The linker would give both types one destructor, wherever the optimiser has not inlined it."""
    layers = ("messages", "kernels", "runtime", "actors", "cli")
    headers = [file.relative_to(ROOT) for layer in layers for file in (ROOT / layer).rglob("*.hpp")]
    portable = [file for file in headers if "cuda" not in file.parts and file.name != "coroutine.hpp"]
    done = check_syntax("".join(f"#include <troupe/{file}>\n" for file in portable))
    assert done.returncode == 0, done.stderr


def test_the_manuals_cmake_project_compiles_its_own_messages(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        re.search(r"```cmake\n(.*?)```", (ROOT / "docs/actors.md").read_text(), re.S)[1]
    )
    (tmp_path / "troupe").symlink_to(ROOT)
    (tmp_path / "messages.proto").write_text('syntax = "proto3"; message Ping {}')
    (tmp_path / "main.cpp").write_text(
        "#include <troupe/runtime/actor.hpp>\n#include <messages.pb.h>\ntroupe::message<Ping> ping;"
    )
    # Only the project's own steps. Building the targets would compile the whole library again.
    schemas = "troupe/generated/troupe/messages/actor_address.pb.h my_job_protos/messages.pb.h"
    targets = f"{schemas} CMakeFiles/my_job.dir/main.cpp.o"
    done = run(
        "sh",
        "-ec",
        f"cmake -GNinja -Bbuild; cd build; ninja -t commands -s {targets} >steps; sh -e steps",
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "build/CMakeFiles/my_job.dir/main.cpp.o").exists()
