#pragma once

// Lets an interpreter end a blocking call when the user presses Ctrl-C.

#include <troupe/messages/error.hpp>

#include <functional>

namespace troupe {

class environment;

/// While one lives, its thread's long waits call `is_wanted` twenty times a second, without the baton.
class interruption {
public:
  explicit interruption(std::function<bool()> is_wanted);
  ~interruption();

  interruption(const interruption&) = delete;
  interruption& operator=(const interruption&) = delete;

  /// `environment::wait_until`, but it returns false if it was interrupted.
  [[nodiscard]] static bool wait_until(environment& home, const std::function<bool()>& done);

  [[nodiscard]] static error failure() { return {errc::cancelled, "the call was interrupted"}; }

private:
  [[nodiscard]] static interruption*& current() noexcept;

  std::function<bool()> is_wanted_;
  interruption* outer_;
};

}  // namespace troupe
