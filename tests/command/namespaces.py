"""Hosts made of network namespaces, and a bridge in one of its own. Nothing outside them is touched."""

import contextlib
import shutil
import subprocess

import pytest


class Host:
    def __init__(self, stack):
        # The namespace lives as long as this process, which ends with its pipe.
        words = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self.holder = stack.enter_context(
            subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        self.holder.stdout.readline()
        self.enter = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]
        self.address = None
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run([*self.enter, "ip", *words.split()], check=True)

    def cut_off(self):
        """Its packets vanish, and no connection is closed."""
        self.switch.ip(f"link set {self.port} nomaster")

    def heal(self):
        self.switch.ip(f"link set {self.port} master bridge0")


@contextlib.contextmanager
def hosts(count):
    if (
        not shutil.which("ip")
        or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode != 0
    ):
        pytest.skip("this user cannot make network namespaces")
    with contextlib.ExitStack() as stack:
        switch = Host(stack)
        switch.ip("link add bridge0 up type bridge")
        made = [Host(stack) for _ in range(count)]
        for number, host in enumerate(made, 1):
            host.switch, host.port, host.address = switch, f"port{number}", f"10.9.0.{number}"
            switch.ip(f"link add {host.port} up type veth peer name eth0 netns {host.holder.pid}")
            host.heal()
            host.ip(f"address add {host.address}/24 dev eth0")
            host.ip("link set eth0 up")
        yield made
