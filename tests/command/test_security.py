"""Secrets, certificates, and what strangers get at the ports of a job that the test has started."""

import contextlib
import json
import random
import socket
import ssl
import stat
import sys
import threading
from pathlib import Path

import pytest
from commands import TROUPE, finish, line_with, program, refusal, run, status, variables, weights_hash
from namespaces import hosts

MEMBER = program("test_member")
JOB = ("--epochs", 1, "--batch", 512)


def greeting(encrypts, version=3):
    return b"TROUPE" + version.to_bytes(2, "little") + bytes([encrypts]) + bytes(39)


def connect(address):
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), timeout=60)


def read_to_end(connection):
    answer = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(4096):
            answer += more
    return answer


def openssl(*words):
    done = run("openssl", *words)
    assert done.returncode == 0, done.stderr


def site_certificate(folder, issuer, days, extensions="extendedKeyUsage=serverAuth,clientAuth"):
    """A folder for --tls, with an RSA key that `issuer`'s CA has signed."""
    folder.mkdir()
    (folder / "ca.crt").write_bytes((issuer / "ca.crt").read_bytes())
    (folder / "extensions").write_text(extensions)
    key = ("-newkey", "rsa:2048", "-nodes", "-keyout", folder / "tls.key")
    openssl("req", *key, "-subj", f"/CN={folder.name}", "-out", folder / "request")
    signer = ("-CA", issuer / "ca.crt", "-CAkey", issuer / "ca.key", "-extfile", folder / "extensions")
    openssl("x509", "-req", "-in", folder / "request", *signer, "-days", days, "-out", folder / "tls.crt")
    return folder


def waiting_job(start, *flags, **options):
    """A job of two trainers that waits for the second, and where its launcher and its member listen."""
    job = start(TROUPE, "train", "--json", *JOB, "--min-trainers", 2, "--log", "info", *flags, **options)
    assert json.loads(job.stdout.readline())["event"] == "waiting"
    return job, job.stderr.readline().split()[-1]


@pytest.mark.parametrize("encrypted", [False, True])
def test_strangers_are_dropped_and_the_job_goes_on(start, certs, encrypted):
    flags = ("--tls", certs) * encrypted
    job, head = waiting_job(start, *flags)
    junk = [
        b"GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a test\r\n\r\n",
        random.Random(0).randbytes(4096),
        b"\xff" * 64,
        greeting(encrypted) + b"\xff" * 64,
        greeting(encrypted) + b"\x16\x03\x03\xff\xff" + bytes(64),
        greeting(encrypted, version=1),
        greeting(not encrypted),
    ]
    with contextlib.ExitStack() as stack:
        for address in (head, status(head, *flags)["nodes"][0]["address"]):
            for words in junk:
                with connect(address) as stranger:
                    stranger.sendall(words)
                    assert len(read_to_end(stranger)) <= len(greeting(0)) + 7  # A TLS alert may follow.
            silent = [stack.enter_context(connect(address)) for _ in range(300)]
            assert len(read_to_end(silent[0])) <= len(greeting(0))  # The oldest makes room.
        wrong = run(TROUPE, "train", "--join", head, *flags, env=variables(TROUPE_TOKEN="a guess"))
        assert (wrong.returncode, "have the same secret" in wrong.stderr) == (1, True)
        assert status(head, *flags)["refused_connections"] > 2 * len(junk)
        assert run(TROUPE, "train", "--join", head, *flags).returncode == 0
    assert json.loads(finish(job).splitlines()[-1])["weights_sha256"] == weights_hash(*JOB, "-n", 2)


def test_an_expired_a_foreign_or_no_certificate_is_refused(start, certs, tmp_path):
    expired = site_certificate(tmp_path / "expired", certs, -1)
    foreign = tmp_path / "foreign"
    run(TROUPE, "certs", foreign)
    job, head = waiting_job(start, "--tls", certs)
    for folder, alert in (
        (expired, "CERTIFICATE_EXPIRED"),
        (foreign, "UNKNOWN_CA|DECRYPT_ERROR"),
        (None, "CERTIFICATE_REQUIRED"),
    ):
        context = ssl.create_default_context(cafile=certs / "ca.crt")
        if folder:
            context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
        with connect(head) as plain, pytest.raises(ssl.SSLError, match=alert):
            plain.recv(len(greeting(1)), socket.MSG_WAITALL)
            plain.sendall(greeting(1))
            with context.wrap_socket(plain, server_hostname="troupe") as secured:
                secured.recv(1)

    assert "TLS" in refusal("status", head)
    assert "certificate has expired" in refusal("train", "--join", head, "--tls", expired)
    assert "its TLS certificate is refused" in refusal("train", "--join", head, "--tls", foreign)
    with (foreign / "ca.crt").open("a") as trusted:
        trusted.write((certs / "ca.crt").read_text())
    assert "it has refused this node's TLS certificate" in refusal("train", "--join", head, "--tls", foreign)
    assert (
        run(
            TROUPE, "train", "--join", head, "--tls", site_certificate(tmp_path / "good", certs, 1)
        ).returncode
        == 0
    )
    finish(job)


def test_a_folder_that_cannot_serve_is_named(certs, tmp_path):
    servers = site_certificate(tmp_path / "servers", certs, 1, "extendedKeyUsage=serverAuth")
    assert "is not valid for a client" in refusal("run", "--tls", servers, "--", "true")
    (certs / "tls.key").write_bytes((servers / "tls.key").read_bytes())
    assert "tls.key as that certificate's PEM key" in refusal("run", "--tls", certs, "--", "true")


def test_certs_keeps_its_authority_and_replaces_nothing(certs):
    authority = (certs / "ca.crt").read_bytes()
    assert run(TROUPE, "certs", certs, "a.example", "10.0.0.1", "--days", 2).returncode == 0
    assert (certs / "ca.crt").read_bytes() == (certs / "a.example/ca.crt").read_bytes() == authority
    openssl(
        "verify",
        "-x509_strict",
        "-CAfile",
        certs / "ca.crt",
        "-verify_ip",
        "10.0.0.1",
        certs / "10.0.0.1/tls.crt",
    )
    assert {stat.S_IMODE(key.stat().st_mode) for key in certs.rglob("*.key")} == {0o600}
    assert "exists" in refusal("certs", certs, "b", "a.example")
    assert "is not a host name" in refusal("certs", certs, "../b")
    assert not (certs / "b").exists()


@pytest.mark.parametrize("version", [3, 2])
def test_the_secret_does_not_cross_the_wire_and_another_version_is_named(version):
    heard = []

    def pose_as_head(server):
        with server.accept()[0] as connection:
            connection.sendall(greeting(False, version))
            heard.append(connection.recv(80, socket.MSG_WAITALL))

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=pose_as_head, args=[server])
        thread.start()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        done = run(TROUPE, "run", "--join", address, "--", MEMBER, env=variables(TROUPE_TOKEN="swordfish"))
        thread.join()
    assert len(heard[0]) == (80 if version == 3 else 0)
    assert b"swordfish" not in heard[0]
    assert ("same secret" if version == 3 else "speaks protocol version 2, and this one 3") in done.stderr


def test_the_users_secret_is_made_once_kept_private_and_shown_nowhere(start, config):
    jobs = [start(TROUPE, "run", "--log", "debug", "--", MEMBER, "wait") for _ in range(4)]
    pids = [job.stdout.readline().split()[-1] for job in jobs]
    (file,) = (config / "troupe").iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    secret = file.read_text().strip()
    assert len(secret) == 64
    for job, pid in zip(jobs, pids, strict=True):
        assert len(status(line_with(job.stderr, r"the job is at (\S+)")[1])["nodes"]) == 1
        assert not any(secret in Path("/proc", pid, name).read_text() for name in ("cmdline", "environ"))
        job.terminate()
        assert secret not in job.stderr.read()
    file.chmod(0o640)
    assert "other users have access" in refusal("run", "--listen", "127.0.0.1:0", "--", MEMBER)


def test_a_token_file_may_come_from_any_editor_or_a_pipe(start, tmp_path):
    _, head = waiting_job(start, env=variables(TROUPE_TOKEN="two words"))
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbftwo words\r\n")
    assert status(head, "--token-file", tmp_path / "token")["tls"] is False
    assert "same secret" in run(TROUPE, "status", head).stderr
    assert (
        run(TROUPE, "train", "--join", head, "--token-file", "/dev/stdin", input="two words").returncode == 0
    )
    for contents in (b"\n", "two words".encode("utf-16")):
        (tmp_path / "token").write_bytes(contents)
        assert "reading the secret in" in refusal("status", head, "--token-file", tmp_path / "token")


def test_a_job_on_one_host_needs_no_home():
    homeless = variables(XDG_CONFIG_HOME="/dev/null/config")
    assert run(TROUPE, "run", "-n", 2, "--", MEMBER, env=homeless).returncode == 0
    assert (
        "needs a secret" in run(TROUPE, "run", "--listen", "127.0.0.1:0", "--", MEMBER, env=homeless).stderr
    )


# Says whether a packet on its host's link has had the job's name in it, once its input has ended.
SNIFFER = """
import select, socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.bind(("eth0", 0))
print("ready", flush=True)
packets = []
while tap in select.select([tap, sys.stdin], [], [])[0]:
    packets.append(tap.recv(1 << 16))
print(len(packets) > 10, any(b"a-telling-name" in packet for packet in packets))
"""


@pytest.mark.parametrize("plain", [False, True])
def test_the_wire_between_hosts_is_unreadable_unless_both_ask_for_plain_text(start, plain):
    with hosts(2) as (first, second):
        sniffer = start(*first.enter, sys.executable, "-c", SNIFFER, stdin=-1)
        sniffer.stdout.readline()
        address, own, other = (
            f"{first.address}:7000",
            ["--plain-text"] * plain,
            ["--plain-text"] * (not plain),
        )
        named = variables(TROUPE_JOB="a-telling-name")
        head = start(
            *first.enter, TROUPE, "run", "--hosts", 2, "--listen", address, *own, "--", MEMBER, env=named
        )
        line_with(head.stderr, "waiting at")
        assert status(address, *own, enter=second.enter)["tls"] is not plain
        assert "asks for plain text" in run(*second.enter, TROUPE, "status", address, *other).stderr
        guess = run(*second.enter, TROUPE, "status", address, *own, env=variables(TROUPE_TOKEN="a guess"))
        assert "same secret" in guess.stderr
        assert run(*second.enter, TROUPE, "run", "--join", address, *own, "--", MEMBER).returncode == 0
        finish(head)
        assert finish(sniffer) == f"True {plain}\n"


def test_plain_text_and_certificates_exclude_each_other(certs):
    assert "exclude each other" in refusal("run", "--plain-text", "--tls", certs, "--", "true")
