"""The installed files, and a project outside the checkout that uses them."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from commands import BUILD, ROOT, run

pytestmark = pytest.mark.skipif(
    "TROUPE_SANITIZE:STRING=\n" not in (BUILD / "CMakeCache.txt").read_text(),
    reason="a build with sanitizers is not for installing",
)


def output_of(*words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It has been moved since the installation."""
    folder = tmp_path_factory.mktemp("installed")
    output_of("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_nothing_installed_points_into_the_checkout(prefix):
    files = list(prefix.rglob("*.cmake"))
    assert files and not [file for file in files if str(ROOT) in file.read_text()]
    assert not [file for file in prefix.rglob("*") if file.is_symlink()]


def test_every_header_compiles_alone(prefix):
    def check(header):
        compiler = "clang++-19" if header.name == "coroutine.hpp" else "c++"
        output_of(compiler, "-std=c++20", "-fsyntax-only", f"-I{prefix}/include", "-xc++", header)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert len(list(pool.map(check, (prefix / "include").rglob("*.h*")))) > 30


def test_the_starter_builds_trains_and_passes_its_test(prefix, tmp_path):
    project = shutil.copytree(ROOT / "examples/starter", tmp_path / "starter")
    for name in ("ordering_bug", "custom_operator.cpp"):  # For troupe_protos and troupe::layers.
        (project / name).symlink_to(ROOT / "examples" / name)
    with (project / "CMakeLists.txt").open("a") as script:
        script.write(
            "find_package(troupe)\n"
            "add_executable(more custom_operator.cpp)\n"
            "target_link_libraries(more PRIVATE troupe::layers)\n"
            "troupe_protos(more ${CMAKE_CURRENT_SOURCE_DIR} ordering_bug/messages.proto)\n"
            "troupe_protos(starter . ordering_bug/messages.proto)\n"  # A second target, a relative folder.
        )
    output_of("cmake", "-GNinja", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=project)
    output_of("cmake", "--build", "build", cwd=project)
    output_of("ctest", "--test-dir", "build", "--no-tests=error", "--output-on-failure", cwd=project)
    lines = output_of(prefix / "bin/troupe", "run", "-n", 2, "--", project / "build/starter").splitlines()
    assert sorted(lines) == ["[0] y = 3 x + 1", "[1] y = 3 x + 1"]
