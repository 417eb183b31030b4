"""Hosts made of namespaces, and a bridge in one of its own. Nothing outside them is touched."""

import contextlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator

PATH = os.environ["PATH"] + ":/usr/sbin"
UNSHARE = ("unshare", "--net", "--uts", "--mount")


def available() -> bool:
    tools = all(shutil.which(name, path=PATH) for name in ("ip", "unshare", "nsenter"))
    return tools and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


class Machine:
    """It has a network, a name and mounts of its own. `enter` goes in front of a command to run there."""

    def __init__(self, stack: contextlib.ExitStack, name: str) -> None:
        # The namespaces live as long as this process, which ends with its pipe.
        words = [*UNSHARE, "sh", "-c", f"hostname {name}; echo; exec cat"]
        self.holder = stack.enter_context(
            subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert self.holder.stdout is not None
        self.holder.stdout.readline()
        self.name = name
        self.enter = ["nsenter", f"--target={self.holder.pid}", *UNSHARE[1:], "--wd=."]
        self.do("ip link set lo up")

    def do(self, command: str) -> None:
        subprocess.run([*self.enter, "sh", "-ec", command], check=True, env={**os.environ, "PATH": PATH})


class Host(Machine):
    def __init__(self, stack: contextlib.ExitStack, switch: Machine, number: int) -> None:
        super().__init__(stack, f"host{number}")
        self.switch = switch
        self.port = f"port{number}"
        self.address = f"10.9.0.{number}"
        self.address6 = f"fd09::{number}"
        switch.do(f"ip link add {self.port} up type veth peer name eth0 netns {self.holder.pid}")
        self.heal()
        self.do(f"ip address add {self.address}/24 dev eth0; ip link set eth0 up")

    def add_ipv6(self) -> None:
        self.do(f"ip address add {self.address6}/64 dev eth0 nodad")

    def cut_off(self) -> None:
        """Its packets vanish, and no connection is closed."""
        self.switch.do(f"ip link set {self.port} nomaster")

    def heal(self) -> None:
        self.switch.do(f"ip link set {self.port} master bridge0")

    def sent_bytes(self) -> int:
        """All that has left through its link."""
        words = [*self.enter, "ip", "-json", "-statistics", "link", "show", "eth0"]
        (link,) = json.loads(subprocess.check_output(words, env={**os.environ, "PATH": PATH}))
        return int(link["stats64"]["tx"]["bytes"])

    def shape(self, rate: str) -> None:
        """Limits its link in both directions, with a queue of 20 ms."""
        for end, device in ((self, "eth0"), (self.switch, self.port)):
            end.do(f"tc qdisc add dev {device} root tbf rate {rate} burst 256kb latency 20ms")


@contextlib.contextmanager
def hosts(count: int) -> Iterator[list[Host]]:
    with contextlib.ExitStack() as stack:
        switch = Machine(stack, "switch")
        switch.do("ip link add bridge0 up type bridge")
        yield [Host(stack, switch, number) for number in range(1, count + 1)]


def mpirun(among: list[Host], agent: os.PathLike[str], slots: int = 1) -> list[str]:
    """Open MPI's launcher on the first host. It reaches the others through `agent`, which this writes."""
    cases = "".join(f'{host.address}) shift; exec {" ".join(host.enter)} sh -c "$*";;\n' for host in among)
    with open(agent, "w") as script:
        script.write(f'#!/bin/sh\ncase "$1" in\n{cases}esac\n')
    os.chmod(agent, 0o755)
    settings = {"plm_rsh_agent": os.fspath(agent), "oob_tcp_if_include": "eth0", "btl_tcp_if_include": "eth0"}
    return [
        *among[0].enter,
        "mpirun.openmpi",
        "--allow-run-as-root",
        *("--bind-to", "none", "--host", ",".join(f"{host.address}:{slots}" for host in among)),
        *(word for name, value in settings.items() for word in ("--mca", name, value)),
    ]
