#include <troupe/runtime/os/processors.hpp>

#include <tests/support/checks.hpp>
#include <unistd.h>

#include <fstream>

namespace troupe::test {
namespace {

namespace fs = std::filesystem;

struct fake_root {
  ~fake_root() { fs::remove_all(path); }

  void write(const fs::path& file, const std::string& contents) const {
    fs::create_directories((path / file).parent_path());
    std::ofstream{path / file} << contents;
  }

  fs::path path = fs::temp_directory_path() / ("troupe-cgroups-" + std::to_string(getpid()));
};

BOOST_FIXTURE_TEST_SUITE(processors_test, fake_root)

BOOST_AUTO_TEST_CASE(the_tightest_ancestor_counts_in_version_2) {
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  BOOST_CHECK(!cgroup_processors(path));
  write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  BOOST_CHECK(cgroup_processors(path) == 3);
}

BOOST_AUTO_TEST_CASE(version_1) {
  write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/job\n");
  write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000\n");
  BOOST_CHECK(cgroup_processors(path) == 1);
}

BOOST_AUTO_TEST_CASE(processors_that_a_scheduler_has_divided_are_not_divided_again) {
  BOOST_TEST((processor_set{.count = 32}.share(4, 4) == 8));
  BOOST_TEST((processor_set{.count = 8}.share(1, 4) == 8));
  BOOST_TEST((processor_set{.count = 8, .quota = 12}.share(1, 4) == 3));
  BOOST_TEST((processor_set{.count = 2}.share(4, 4) == 1));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
