"""Packs the wheel with all that checks and times a GPU on a host with no network: bundle.py BUILD."""

import gzip
import re
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

from wheels import ROOT, WHEELS, only_entry, original_name

DATA = Path("/usr/share/datasets/fashion-mnist")
PROGRAMS = ("gpu_tests", "bench_gpu")
SCRIPTS = {
    "peers": (
        "benchmarks/peers/timing.py",
        "benchmarks/peers/torch_collectives.py",
        "benchmarks/peers/torch_gpu.py",
        "benchmarks/peers/torch_job.py",
    ),
    "tests/python": (
        "tests/command/commands.py",
        "tests/python/fake_cards.py",
        "tests/python/ranks.py",
        "tests/python/test_torch_cards.py",
        "tests/python/torch_calls.py",
    ),
}
# What the wheel takes from the host too.
ON_EVERY_HOST = re.compile(r"lib(c|m|dl|rt|pthread|resolv|z|gcc_s|stdc\+\+)\.so")
LIMIT = 60 * 10**6


def libraries_of(program: Path) -> dict[str, Path]:
    listing = subprocess.check_output(["ldd", program], text=True)
    found = re.findall(r"(\S+) => (/\S+)", listing)
    return {name: Path(file).resolve() for name, file in found if not ON_EVERY_HOST.match(name)}


def copy_sample(source: Path, target: Path, count: int) -> None:
    """The first samples of an IDX file of bytes."""
    contents = gzip.decompress(source.read_bytes())
    start = 4 + 4 * contents[3]
    (total,) = struct.unpack(">I", contents[4:8])
    end = start + (len(contents) - start) // total * count
    target.write_bytes(gzip.compress(contents[:4] + struct.pack(">I", count) + contents[8:end]))


def add_programs(folder: Path, build: Path, wheel: Path) -> None:
    """They use the wheel's libraries, once `check_gpu` has installed it in `site`."""
    with zipfile.ZipFile(wheel) as contents:
        in_wheel = {original_name(Path(name)): name for name in contents.namelist() if ".libs/" in name}
    libraries: dict[str, Path] = {}
    for name in PROGRAMS:
        subprocess.run(["strip", "-o", folder / "bin" / name, build / "bin" / name], check=True)
        libraries |= libraries_of(build / "bin" / name)
    for name, file in libraries.items():
        if file.name in in_wheel:
            (folder / "lib" / name).symlink_to(f"../site/{in_wheel[file.name]}")
        else:
            shutil.copyfile(file, folder / "lib" / name)


def fill(folder: Path, build: Path) -> None:
    for name in ("bin", "lib", "data", *SCRIPTS):
        (folder / name).mkdir(parents=True)
    wheel = only_entry(WHEELS, "*-abi3-*.whl")
    for file in (wheel, ROOT / "LICENSE"):
        shutil.copy(file, folder)
    shutil.copy(ROOT / "tools" / "check_gpu.py", folder / "check_gpu")
    add_programs(folder, build, wheel)
    for data in DATA.glob("*-ubyte.gz"):
        copy_sample(data, folder / "data" / data.name, 6000 if data.name.startswith("train") else 1000)
    (folder / "data" / "SOURCE").write_text(
        "The first samples of Fashion-MNIST, by Zalando SE, MIT licence.\n"
    )
    for place, scripts in SCRIPTS.items():
        for script in scripts:
            shutil.copy(ROOT / script, folder / place)


def main() -> None:
    build = Path(sys.argv[1]).resolve()
    folder = build / "troupe-bundle"
    shutil.rmtree(folder, ignore_errors=True)
    fill(folder, build)
    archive = Path(shutil.make_archive(str(folder), "gztar", build, folder.name))
    shutil.rmtree(folder)
    print(f"{archive}: {archive.stat().st_size / 1e6:.1f} MB")
    if archive.stat().st_size >= LIMIT:
        sys.exit(f"that is not under {LIMIT // 10**6} MB")


if __name__ == "__main__":
    main()
