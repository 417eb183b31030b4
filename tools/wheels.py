"""Makes self-contained wheels in build/wheels, one for each Python given: wheels.py PYTHON...

This Python must have the packages of wheel-requirements.txt. It lends them to the others, since the
build starts afresh whenever scikit-build-core is found at another path.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "build" / "wheels"
BUILD = ROOT / "build-wheel"
# Debian's packages whose code is compiled in, where auditwheel cannot see it.
COMPILED_IN = ("libcli11-dev", "libdlpack-dev", "nlohmann-json3-dev")


def call(*words: object) -> str:
    return subprocess.run([str(word) for word in words], check=True, stdout=subprocess.PIPE, text=True).stdout


def only_entry(folder: Path, pattern: str = "*") -> Path:
    (entry,) = folder.glob(pattern)
    return entry


def original_name(bundled: Path) -> str:
    """auditwheel puts a hash into a library's name."""
    return re.sub(r"-[0-9a-f]{8}(?=\.)", "", bundled.name)


def cuda_licence() -> Path:
    """That of the CUDA runtime, which is linked in."""
    found = re.search(r"^CUDAToolkit_BIN_DIR:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M)
    if not found:
        sys.exit("a wheel must have the GPU kernels, and CMake has found no CUDA toolkit")
    toolkit = Path(found[1]).parent
    places = [*toolkit.glob("EULA.txt"), *toolkit.glob("**/nvidia_cuda_runtime*/licenses/License.txt")]
    if not places:
        sys.exit(f"the CUDA toolkit in {toolkit} has no EULA.txt to put into the wheel")
    return places[0]


def licences_for(libraries: list[Path]) -> dict[str, Path]:
    owners = call("dpkg-query", "--search", *(f"*/{original_name(library)}" for library in libraries))
    packages = {*re.findall(r"^[^:]+", owners, re.M), *COMPILED_IN}
    licences = {package: Path("/usr/share/doc", package, "copyright") for package in packages}
    for file in list(licences.values()):  # Debian's files only refer to the usual licences.
        for name in re.findall(r"/usr/share/common-licenses/([\w.-]*\w)", file.read_text()):
            licences[f"common-licenses/{name}"] = Path("/usr/share/common-licenses", name)
    for entry in metadata.files("nanobind") or ():
        if entry.name == "LICENSE":
            licences["robin-map" if "robin_map" in entry.parts else "nanobind"] = Path(str(entry.locate()))
    return {**licences, "cuda-runtime": cuda_licence()}


def make_wheel(python: str, scratch: Path) -> Path:
    settings = (f"--config-settings=build-dir={BUILD}", "--config-settings=cmake.args=--preset=release")
    call(
        "env",
        "CXX=c++",  # As CMake calls it, so that ccache finds what the release build has compiled.
        f"PYTHONPATH={sysconfig.get_path('purelib')}",
        python,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        *settings,
        "-w",
        scratch / "plain",
        ROOT,
    )
    call("auditwheel", "repair", "--wheel-dir", scratch / "repaired", only_entry(scratch / "plain"))
    call("wheel", "unpack", "--dest", scratch / "files", only_entry(scratch / "repaired"))
    files = only_entry(scratch / "files")
    for name, source in licences_for(list((files / "troupe.libs").iterdir())).items():
        target = only_entry(files, "*.dist-info") / "licenses" / "bundled" / name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    call("wheel", "pack", "--dest-dir", WHEELS, files)
    return WHEELS / only_entry(scratch / "repaired").name


def main() -> None:
    shutil.rmtree(WHEELS, ignore_errors=True)
    WHEELS.mkdir(parents=True)
    for python in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            wheel = make_wheel(python, Path(scratch))
        print(f"{wheel}: {wheel.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
