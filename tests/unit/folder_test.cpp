#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/runtime/os/os_disk.hpp>

#include <tests/support/checks.hpp>
#include <unistd.h>

namespace troupe::test {
namespace {

/// It can neither rename nor remove anything of step 2.
struct stubborn_disk : os_disk {
  ~stubborn_disk() override { std::filesystem::remove_all(folder); }

  static void check(const std::filesystem::path& file) {
    if (file.string().ends_with("000000000002")) {
      throw system_failure(file.string(), EACCES);
    }
  }

  void rename(const std::filesystem::path& from, const std::filesystem::path& to) override {
    check(from);
    os_disk::rename(from, to);
  }

  void remove(const std::filesystem::path& file) override {
    check(file);
    os_disk::remove(file);
  }

  std::filesystem::path folder =
      std::filesystem::temp_directory_path() / ("troupe-folder-" + std::to_string(getpid()));
};

BOOST_AUTO_TEST_SUITE(folder_test)

BOOST_AUTO_TEST_CASE(what_cannot_be_removed_does_not_keep_the_rest) {
  stubborn_disk files;
  for (const char* name : {"removed-000000000002", "step-000000000001", "step-000000000002",
                           "step-000000000003", "step-000000000004"}) {
    files.write(files.folder / name / "file", {});
  }
  BOOST_TEST(prune_folder(files, files.folder, 1, 0).size() == 2);
  const std::vector<std::string> left{"removed-000000000002", "step-000000000002", "step-000000000004"};
  BOOST_TEST(files.list(files.folder) == left);
}

BOOST_AUTO_TEST_CASE(an_error_that_only_closing_shows_is_reported) {
  descriptor file{dup(STDERR_FILENO)};
  close(file.get());
  CHECK_THROWS("saving: Bad file descriptor", file.close("saving"));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
