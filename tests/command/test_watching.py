"""Status, metrics, timelines and logs."""

import collections
import contextlib
import http.client
import itertools
import json
import os
import re
import signal
import socket
import ssl

import pytest
from commands import (
    ROOT,
    TROUPE,
    finish,
    line_with,
    program,
    refusal,
    run,
    status,
    status_when,
    train,
    variables,
)
from namespaces import hosts

MEMBER = program("test_member")
LOOPER = program("test_looper")


def job_of(start, *words):
    job = start(TROUPE, "run", "-n", 3, "--log", "info", *words)
    return job, line_with(job.stderr, r"the job is at (\S+)")[1]


def waits(seen):
    return [node["waits_for"] for node in seen["nodes"]]


def scrape(connection, path="/metrics"):
    with contextlib.closing(connection):
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def spans_by_process(file):
    events = json.loads(file.read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    spans = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            spans[names[event["pid"]].split(" (")[0]].append(event)
    return spans


def test_status_shows_a_training_job_until_it_ends(start):
    job = start(TROUPE, "train", "--json", "-n", 2, "--shards", 1, "--epochs", 10**5, "--device", "cpu")
    begun = json.loads(job.stdout.readline())
    seen = status_when(begun["address"], lambda seen: seen["step"])
    assert [(node["rank"], node["pid"]) for node in seen["nodes"]] == [
        (n["rank"], n["pid"]) for n in begun["nodes"]
    ]
    assert all("CPU:0" in node["devices"] and node["lanes"]["shm"]["links"] == 2 for node in seen["nodes"])
    assert [node["step"] is None for node in seen["nodes"]] == [False, False, True]
    assert [node["slices"] for node in seen["nodes"]] in ([1, 1, None], [2, 0, None])
    assert (seen["total_steps"], seen["samples_per_second"] > 0, seen["slowest_rank"] < 2) == (
        469 * 10**5,
        True,
        True,
    )
    assert "give the address of its job's head" in refusal("status", seen["nodes"][0]["address"])

    watcher = start(TROUPE, "status", begun["address"], "--watch")
    for _ in range(2):
        line_with(watcher.stdout, r"3 nodes, 0 lost, no TLS; step \d+ of 46900000, \d+ samples/s")
    job.terminate()
    finish(watcher)
    gone = run(TROUPE, "status", begun["address"])
    assert (gone.returncode, "Connection refused" in gone.stderr) == (1, True)


@pytest.mark.parametrize(
    ("words", "place"),
    [
        ((LOOPER, "lag"), "step 30"),
        ((MEMBER, "lag"), "barrier"),
        ((MEMBER, "lag-in-group"), "call 1 of a group"),
    ],
)
def test_status_says_who_waits_for_whom(start, words, place):
    _, address = job_of(start, "--", *words)
    seen = status_when(
        address, lambda seen: waits(seen) == [[1], [], [1]] and place in seen["nodes"][0]["waits_in"]
    )
    assert len(re.findall(f"waits for rank 1 in .*{place}", run(TROUPE, "status", address).stdout)) == 2
    status_when(address, lambda later: later["slowest_rank"] == 1 and later["step"] == seen["step"])


def test_status_names_a_frozen_rank_and_one_that_has_not_come(start):
    job, address = job_of(start, "--failure-timeout", 600, "--", MEMBER, "wait")
    os.kill(int(line_with(job.stdout, r"rank 2 .* pid (\d+)")[1]), signal.SIGSTOP)
    seen = status(address)
    assert (seen["nodes"][2]["answered"], seen["slowest_rank"]) == (False, 2)
    _, address = job_of(start, "--", "sh", "-c", f'[ "$RANK" = 1 ] && exec sleep 300; exec "{MEMBER}"')
    status_when(address, lambda seen: seen["missing_ranks"] == [1])


def test_metrics_are_served_whoever_else_connects(start):
    job, _ = job_of(start, "--metrics", "127.0.0.1:0", "--", LOOPER, "lag")
    port = int(line_with(job.stderr, r"metrics are served on 127.0.0.1:(\d+)")[1])
    line_with(job.stdout, "under way")
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 60)) for _ in range(200)]
        with contextlib.suppress(ConnectionError):
            silent[-1].sendall(b"x" * 10000)
            assert silent[-1].recv(1) == b""
        assert scrape(http.client.HTTPConnection("127.0.0.1", port), "/")[0] == 404
        code, page = scrape(http.client.HTTPConnection("127.0.0.1", port))
    values = dict(line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#"))
    assert (code, values["troupe_nodes"], values["troupe_total_steps"]) == (200, "3", "150")
    assert float(values[f'troupe_node_samples_total{{rank="1",host="{socket.gethostname()}"}}']) >= 20
    assert "# TYPE troupe_node_sent_bytes_total counter" in page
    manual = (ROOT / "docs/watching.md").read_text()
    assert [name for name in re.findall(r"# TYPE (\w+)", page) if f"`{name}`" not in manual] == []


def test_a_job_with_tls_serves_metrics_only_to_its_certificates(start, certs):
    job, _ = job_of(start, "--tls", certs, "--metrics", "127.0.0.1:0", "--", MEMBER, "wait")
    port = int(line_with(job.stderr, r"metrics are served on 127.0.0.1:(\d+)")[1])
    context = ssl.create_default_context(cafile=certs / "ca.crt")
    context.check_hostname = False
    for stranger in (
        http.client.HTTPConnection("127.0.0.1", port),
        http.client.HTTPSConnection("127.0.0.1", port, context=context),
    ):
        with pytest.raises((OSError, http.client.HTTPException)):
            scrape(stranger)
    context.load_cert_chain(certs / "tls.crt", certs / "tls.key")
    assert "troupe_nodes " in scrape(http.client.HTTPSConnection("127.0.0.1", port, context=context))[1]


def test_a_timeline_has_every_step_of_every_trainer_and_changes_no_bit(blobs, tmp_path):
    flags = ("--data", blobs, "-n", 2, "--shards", 1)
    assert train(*flags, "--trace", tmp_path / "trace")[-1] == train(*flags)[-1]
    spans = spans_by_process(tmp_path / "trace")
    assert spans.keys() == {"the launcher", "rank 0", "rank 1", "rank 2"}
    for rank, name in itertools.product("01", ("compute", "wait")):
        assert [span["args"]["number"] for span in spans[f"rank {rank}"] if span["name"] == name] == list(
            range(30)
        )
    assert any(span["name"] == "shard: troupe.proto.Exchange" for span in spans["rank 2"])
    for row in {span["tid"] for span in spans["rank 0"]}:
        own = [span for span in spans["rank 0"] if span["tid"] == row]
        assert all(left["ts"] + left["dur"] <= right["ts"] + 1e-3 for left, right in itertools.pairwise(own))


def test_hosts_whose_clocks_differ_share_one_timeline(start, tmp_path):
    ahead = ("unshare", "--time", "--monotonic", 5000, "--fork", "--kill-child")
    with hosts(2) as (first, second):
        if run(*ahead, "true").returncode != 0:
            pytest.skip("this kernel has no time namespaces")
        words = (TROUPE, "run", "--hosts", 2)
        address = f"{first.address}:7000"
        head = start(
            *first.enter,
            *words,
            "--listen",
            address,
            "--trace",
            tmp_path / "trace",
            "--",
            program("allreduce"),
        )
        finish(start(*second.enter, *ahead, *words, "--join", address, "--", program("allreduce")))
        finish(head)
    spans = spans_by_process(tmp_path / "trace")
    near, far = (next(span for span in spans[f"rank {rank}"] if "allreduce" in span["name"]) for rank in "01")
    assert abs(near["ts"] - far["ts"]) < 60e6


def test_a_job_of_one_is_traced_by_a_variable(tmp_path):
    assert run(program("allreduce"), env=variables(TROUPE_TRACE=tmp_path / "trace")).returncode == 0
    assert any("allreduce" in span["name"] for span in spans_by_process(tmp_path / "trace")["rank 0"])


def test_logs_carry_rank_and_actor_and_are_quiet_by_default(start, blobs):
    assert run(TROUPE, "train", "--data", blobs, "-n", 2).stderr == ""
    log = run(TROUPE, "train", "--data", blobs, "-n", 2, "--log", "debug").stderr
    assert all(re.match(r"\d\d:\d\d:\d\d\.\d{3} troupe (debug|info) \[", line) for line in log.splitlines())
    assert "debug [rank 1, shard] started" in log
    assert "info [launcher, director] generation 1 has 2 trainers" in log
    line_with(job_of(start, "--", MEMBER, "lag")[0].stderr, r"troupe warning \[rank 1\] lagging")


def test_the_manual_lists_every_setting():
    rows = re.findall(
        r"^\| `(--[\w-]+)[^|]*\| `(\w+)` \| `(\w+)`", (ROOT / "docs/deploying.md").read_text(), re.M
    )
    listed = re.findall(r"^  (--[\w-]+)", run(TROUPE, "run", "--help").stdout, re.M)
    assert {flag for flag, _, _ in rows} == set(listed) - {
        "--listen",
        "--join",
        "--hosts",
        "--max-restarts",
        "--fail-fast",
    }
    header = (ROOT / "runtime/node.hpp").read_text()
    for flag, variable, option in rows:
        assert (variable, option) == ("TROUPE_" + option.upper(), flag[2:].replace("-", "_"))
        assert re.search(rf" {option}( = false)?;", header)
