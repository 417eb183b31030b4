import os
import re
import signal

import pytest
from commands import TROUPE, program, started


@pytest.mark.parametrize(("lane", "flags"), [("shm", []), ("shm", ["allocated"]), ("tcp", [])])
def test_survivors_of_a_kill_in_mid_transfer_go_on(lane, flags):
    with started(TROUPE, "run", "-n", 3, "--lane", lane, "--", program("test_reducer"), *flags) as job:
        pids = dict(job.stdout.readline().split(" pid ") for _ in range(3))
        os.kill(int(pids["[0]"]), signal.SIGKILL)
        output, errors = job.communicate(timeout=300)
    assert len(re.findall(r"allreduce .*: rank 0 \(pid \d+ on host .*\) was lost", output)) == 2, output
    assert output.count("2 ranks sum right") == 2
    assert job.returncode == 0, errors
