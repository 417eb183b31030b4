"""A job of `troupe train --json`, followed event by event."""

import functools
import json

from commands import weights_hash

JOB = ("--epochs", 4, "--slices", 4)


@functools.cache
def undisturbed():
    return weights_hash(*JOB, "-n", 2)


class Job:
    def __init__(self, process):
        self.process = process
        self.events = []

    def until(self, kind, **wanted):
        for line in self.process.stdout:
            self.events.append(event := json.loads(line))
            if event["event"] == kind and wanted.items() <= event.items():
                return event
        raise AssertionError(f"no {kind} {wanted} in {self.events}: {self.process.stderr.read()}")

    def under_way(self):
        start = self.until("start")
        self.address = start["address"]
        self.pids = [node["pid"] for node in start["nodes"]]
        self.until("epoch")
        return self

    def ends_undisturbed(self):
        assert self.until("done")["weights_sha256"] == undisturbed()
        assert self.process.wait(60) == 0
        assert [event["epoch"] for event in self.events if event["event"] == "epoch"] == [1, 2, 3, 4]

    def failure(self):
        assert self.process.wait(60) == 1
        return self.process.stderr.read()
