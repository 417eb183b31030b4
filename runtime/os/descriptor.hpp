#pragma once

#include <troupe/messages/text/fail.hpp>

#include <unistd.h>

#include <string_view>
#include <utility>

namespace troupe {

/// Owns a file descriptor.
class descriptor {
public:
  descriptor() = default;
  explicit descriptor(int number) noexcept : number_{number} {}
  descriptor(descriptor&& other) noexcept : number_{std::exchange(other.number_, -1)} {}

  descriptor& operator=(descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  ~descriptor() {
    if (number_ >= 0) {
      ::close(number_);
    }
  }

  [[nodiscard]] int get() const noexcept { return number_; }
  explicit operator bool() const noexcept { return number_ >= 0; }

  /// For a file that was written: NFS may report a full disk only here.
  void close(std::string_view activity) {
    if (::close(std::exchange(number_, -1)) < 0) {
      throw system_failure(activity);
    }
  }

private:
  int number_ = -1;
};

/// Passes on the result of a system call, or throws if it is negative.
template <class T>
T checked(T outcome, std::string_view activity) {
  if (outcome < 0) {
    throw system_failure(activity);
  }
  return outcome;
}

}  // namespace troupe
