#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <string>

namespace troupe::test {

/// Takes over standard error while it lives.
class captured_log {
public:
  captured_log() { dup2(file_, STDERR_FILENO); }

  ~captured_log() {
    dup2(original_, STDERR_FILENO);
    close(original_);
    close(file_);
  }

  captured_log(const captured_log&) = delete;
  captured_log& operator=(const captured_log&) = delete;

  [[nodiscard]] std::string text() const {
    std::string all(lseek(file_, 0, SEEK_END), '\0');
    all.resize(pread(file_, all.data(), all.size(), 0));
    return all;
  }

private:
  int original_ = dup(STDERR_FILENO);
  int file_ = memfd_create("log", MFD_CLOEXEC);
};

}  // namespace troupe::test
