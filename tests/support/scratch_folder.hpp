#pragma once

#include <unistd.h>

#include <filesystem>
#include <string>

namespace troupe::test {

struct scratch_folder {
  ~scratch_folder() { std::filesystem::remove_all(path); }

  std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("troupe-test-" + std::to_string(getpid()));
};

}  // namespace troupe::test
