"""Packs what a host with only glibc and CUDA needs to check and time its GPU: bundle.py BUILD."""

import gzip
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DATA = Path("/usr/share/datasets/fashion-mnist")
PROGRAMS = ("troupe", "gpu_tests", "bench_gpu")
GLIBC = re.compile(r"lib(c|m|dl|rt|pthread|resolv)\.so")
LIMIT = 60 * 10**6


def libraries_of(program: Path) -> dict[str, str]:
    listing = subprocess.check_output(["ldd", program], text=True)
    return {name: file for name, file in re.findall(r"(\S+) => (/\S+)", listing) if not GLIBC.match(name)}


def copy_sample(source: Path, target: Path, count: int) -> None:
    """The first samples of an IDX file of bytes."""
    contents = gzip.decompress(source.read_bytes())
    start = 4 + 4 * contents[3]
    (total,) = struct.unpack(">I", contents[4:8])
    end = start + (len(contents) - start) // total * count
    target.write_bytes(gzip.compress(contents[:4] + struct.pack(">I", count) + contents[8:end]))


def fill(folder: Path, build: Path) -> None:
    for name in ("bin", "lib", "data", "peers"):
        (folder / name).mkdir(parents=True)
    for name in PROGRAMS:
        subprocess.run(["strip", "-o", folder / "bin" / name, build / "bin" / name], check=True)
        for library, file in libraries_of(build / "bin" / name).items():
            shutil.copyfile(file, folder / "lib" / library)
    for data in DATA.glob("*-ubyte.gz"):
        copy_sample(data, folder / "data" / data.name, 6000 if data.name.startswith("train") else 1000)
    (folder / "data" / "SOURCE").write_text(
        "The first samples of Fashion-MNIST, by Zalando SE, MIT licence.\n"
    )
    for name in ("timing.py", "torch_gpu.py"):
        shutil.copy(ROOT / "benchmarks" / "peers" / name, folder / "peers")
    shutil.copy(ROOT / "tools" / "check_gpu", folder)
    shutil.copy(ROOT / "LICENSE", folder)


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
