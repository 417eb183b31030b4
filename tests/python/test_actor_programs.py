"""Whole programs with actors: how they start and end, beside C++, and under a type checker."""

import os
import signal
import sys

import pytest
from commands import ROOT, TROUPE, finish, line_with, must_end, program, run, variables
from namespaces import hosts
from ranks import environment, words_for

import troupe

EXAMPLES = ROOT / "examples/python"

HEADER = """
import os, subprocess, sys, time, troupe

class Sleeper(troupe.Actor):
    def pids(self):
        return os.getpid(), os.getppid(), subprocess.Popen(["sleep", "600"]).pid

    def sleep(self):
        time.sleep(600)
"""


@pytest.mark.parametrize(
    ("name", "output"), [("hello", "hello world, from rank 1\n"), ("counter", "1\n[5, 6, 5]\n")]
)
def test_the_manuals_programs(name, output):
    done = run(sys.executable, EXAMPLES / f"{name}.py")
    assert (done.stdout, done.stderr) == (output, "")


@pytest.mark.parametrize("how", ["return", "close", "raise", "SIGINT", "SIGTERM", "SIGKILL"])
def test_start_leaves_no_process_behind(start, how):
    ending = {"return": "", "close": "node.close(); time.sleep(600)", "raise": "1 / 0"}.get(how, "call.get()")
    code = f"""{HEADER}
node = troupe.start(3)
group = node.spawn_group(Sleeper, ranks=[1, 2])
if os.fork() == 0:  # It holds the starter's descriptors.
    sys.stdin.read()
    os._exit(0)
print(*(pid for own in group.pids().get() for pid in own), flush=True)
call = group[0].sleep()
os.read(int(sys.argv[1]), 1)
{ending}
"""
    go, go_end = os.pipe()
    process = start(sys.executable, "-c", code, go, stdin=-1, pass_fds=[go])
    with must_end(map(int, process.stdout.readline().split())):
        os.write(go_end, b"!")
        if how.startswith("SIG"):
            process.send_signal(getattr(signal, how))


def test_ctrl_c_in_a_notebook_spares_the_other_ranks(start):
    code = f"""{HEADER}
node = troupe.start(2)
try:
    call = node.spawn(Sleeper, rank=1).sleep()
    print("waiting", flush=True)
    call.get()
except KeyboardInterrupt:
    print(len(node.spawn(Sleeper, rank=1).pids().get()))
    os._exit(0)
"""
    process = start(sys.executable, "-c", code, start_new_session=True)
    line_with(process.stdout, "waiting")
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process) == "3\n"


BUSY = """
class Busy(troupe.Actor):
    def spin(self):
        while True:
            pass

    def sleep(self):
        print("asleep", flush=True)
        time.sleep(600)
"""


def test_a_method_that_never_returns_does_not_keep_its_node_open():
    code = (
        f"{HEADER}{BUSY}\nwith troupe.start(2) as node:\n    node.spawn_group(Busy).spin()\nprint('closed')"
    )
    assert run(sys.executable, "-c", code).stdout == "closed\n"


def test_a_second_ctrl_c_ends_a_process_whose_own_actor_is_blocked(start):
    process = start(sys.executable, "-c", f"{HEADER}{BUSY}\ntroupe.start(1).spawn(Busy).sleep().get()")
    line_with(process.stdout, "asleep")
    process.send_signal(signal.SIGINT)
    line_with(process.stderr, "Ctrl-C now ends the process")
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == -signal.SIGINT


def test_start_says_when_a_rank_cannot_start(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(troupe.Error, match="rank 1 has ended before it joined"):
        troupe.start(2)
    with pytest.raises(troupe.Error, match="from 1 to 1024"):
        troupe.start(0)


def test_start_gives_its_settings_to_every_rank():
    class Reader(troupe.Actor):
        def settings(self):
            return os.environ["TROUPE_LANE_THREADS"], os.environ["TROUPE_NCCL"]

    with troupe.start(2, lane="tcp", lane_threads=3, nccl="off") as node:
        assert node.spawn(Reader, rank=1).settings().get() == ("3", "off")
    with pytest.raises(troupe.Error, match="'0' is not a number of threads"):
        troupe.start(2, lane_threads=0)


SERVED = """
import troupe

class Square(troupe.Actor):
    def of(self, number):
        return self.node.rank, number * number

def main(node):
    print(node.spawn_group(Square).of(3).get())

with troupe.join() as node:
    if node.rank == 0:
        main(node)
    else:
        node.serve()
"""


def test_under_a_launcher_the_other_ranks_serve():
    done = run(TROUPE, "run", "-n", 3, "--lane", "tcp", "--", sys.executable, "-c", SERVED)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[0] [(0, 9), (1, 9), (2, 9)]\n", "")


def test_they_serve_under_a_scheduler_too():
    mpirun = "mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 2
    with hosts(1) as (host,):
        done = run(*host.enter, *mpirun, sys.executable, "-c", SERVED)
    assert (done.returncode, done.stdout) == (0, "[(0, 9), (1, 9)]\n"), done.stderr


def talk_to_cpp(node):
    import numpy as np
    from interop_pb2 import Goodbye, Meeting, Scale, Total

    class Summer(troupe.Actor):
        @troupe.takes(Scale)
        def scale(self, request):
            values = request.arrays[0]
            return troupe.Message(
                Total(value=values.sum() / (1 / request.body.factor)), [values.reshape(1, -1)]
            )

        @troupe.takes(Goodbye)
        async def goodbye(self, request):
            self.totals = troupe.Publisher(self.node, "totals")
            self.totals.publish(troupe.Message(Total(value=7)))

    own, other = node.spawn(Summer), node.find("cpp")
    node.give_name(own, "python")
    reply = node.call(other, troupe.Message(Scale(factor=3), [np.ones(1 << 17, "f4")]), Total).get()
    assert (reply.body.value, reply.arrays[0].sum()) == (3 << 17, 1 << 17)
    meeting = Meeting()
    meeting.other.ParseFromString(node.address_of(own))
    assert node.call(other, meeting, Total).get().body.value == 30
    with pytest.raises(troupe.Error, match=r"expected a troupe\.test\.Scale, and got a troupe\.test\.Total"):
        node.call(other, meeting, Scale).get()
    with pytest.raises(troupe.Error, match="does not take"):
        other.scale().get()
    node.barrier()
    assert node.call(other, Goodbye()).get() is None


def test_python_and_cpp_call_each_other(tmp_path):
    pytest.importorskip("google.protobuf")
    folders = f"-I{ROOT}/tests/command", f"-I{troupe.__path__[0]}/.."
    assert run("protoc", *folders, f"--python_out={tmp_path}", "interop.proto").returncode == 0
    script = f'if [ $RANK = 0 ]; then exec "$@"; else exec {program("test_interop")}; fi'
    settings = environment()
    settings["PYTHONPATH"] += f":{tmp_path}"
    done = run(TROUPE, "run", "-n", 2, "--", "sh", "-c", script, "sh", *words_for(talk_to_cpp), env=settings)
    assert done.returncode == 0, done.stderr
    for expected in (
        "total 12 of float32[1, 3]",
        "ZeroDivisionError",
        "does not take troupe.test.Meeting",
        "published 7",
    ):
        assert expected in done.stdout


TYPED = """
import troupe

class Counter(troupe.Actor):
    def __init__(self, count: int) -> None: ...
    def add(self, amount: int) -> int: return amount
    async def name(self) -> str: return await self.handle.name()

async def use(node: troupe.Node) -> None:
    counter = node.spawn(Counter, 1, rank=2)
    total: int = counter.add(1).get()
    name: str = await counter.name()
    totals: list[int] = node.spawn_group(Counter, count=1).add(amount=2).get()
    node.find("any").whatever(1).get()
    counter.add("one")  # wrong
    counter.subtract(1)  # wrong
    name = counter.add(1).get()  # wrong
    node.find("counter", Counter).add()  # wrong
    node.spawn(Counter, "one")  # wrong
    node.supervise(Counter, name="kept")  # wrong
"""


def test_mypy_catches_wrong_calls(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nplugins = troupe.mypy_plugin\nfollow_imports = silent\n"
        "[mypy-torch.*]\nfollow_imports = skip\n"
    )
    (tmp_path / "typed.py").write_text(TYPED)
    done = run(sys.executable, "-m", "mypy", "typed.py", cwd=tmp_path)
    wrong = [number for number, line in enumerate(TYPED.split("\n"), 1) if line.endswith("# wrong")]
    found = [int(line.split(":")[1]) for line in done.stdout.splitlines() if ": error:" in line]
    assert found == wrong, done.stdout + done.stderr


def test_cart_pole_is_solved_though_a_rollout_is_killed(start):
    pytest.importorskip("torch")
    process = start(sys.executable, EXAMPLES / "cart_pole.py")
    pid = int(line_with(process.stdout, r"on rank 3, in process (\d+)")[1])
    line_with(process.stdout, "round 1:")
    os.kill(pid, signal.SIGKILL)
    line_with(process.stdout, "a rollout starts on rank 0")
    assert process.stdout.read().endswith("\nsolved\n")
    assert process.wait(60) == 0


def test_cart_poles_test_finds_the_planted_bug_and_replays_it():
    pytest.importorskip("torch")
    words = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--runxfail", "test_cart_pole.py"
    found = run(*words, cwd=EXAMPLES).stdout
    assert "1 failed, 2 passed" in found
    assert "LookupError: the buffer has only 0 episodes" in found
    seed = line_with(found.splitlines(), r"^TROUPE_SEED=(\d+) pytest --runxfail .*HastyRollout")[1]
    again = run(*words, "-k", "Hasty", cwd=EXAMPLES, env=variables(TROUPE_SEED=seed)).stdout
    trace = [
        [line.split(" {")[0] for line in output.splitlines() if " -> " in line] for output in (found, again)
    ]
    assert trace[0] == trace[1] != []


def fit_with_run(own):
    import torch

    import troupe.torch

    torch.manual_seed(0)
    model, points = torch.nn.Linear(4, 1), torch.randn(64, 4)
    adam = torch.optim.Adam(model.parameters(), 0.1)
    for step in troupe.torch.Run(
        own.node, model, torch.utils.data.TensorDataset(points), batch=16, epochs=3, slices=4, state=[adam]
    ):
        for (x,) in step:
            step.backward((model(x) - x.sum(1, keepdim=True)).square().mean())
        adam.step()
        adam.zero_grad()
    return model.weight.tolist()


class Fitter(troupe.Actor):
    fit = fit_with_run


def test_run_gives_the_same_bits_in_one_actor_as_in_two():
    pytest.importorskip("torch")
    weights = []
    for size in (1, 2):
        with troupe.start(size) as node:
            weights += node.spawn_group(Fitter).fit().get()
    assert weights == [weights[0]] * 3
    assert min(weights[0][0]) > 0.3
