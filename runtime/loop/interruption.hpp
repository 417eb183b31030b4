#pragma once

// Ends blocking calls early: when the user of an interpreter presses Ctrl-C, or an actor has to end.

#include <troupe/messages/error.hpp>

#include <functional>

namespace troupe {

class environment;

/// While one lives, its thread's waits can be interrupted.
class interruption {
public:
  /// A long wait calls `is_wanted` twenty times a second, without the loop lock.
  explicit interruption(std::function<bool()> is_wanted);

  /// A wait ends once `*flag` is set, which needs the loop lock.
  explicit interruption(const bool* flag);

  ~interruption();

  interruption(const interruption&) = delete;
  interruption& operator=(const interruption&) = delete;

  /// `environment::wait_until`, but it returns false if it was interrupted.
  [[nodiscard]] static bool wait_until(environment& home, const std::function<bool()>& done);

  [[nodiscard]] static error failure() { return {errc::cancelled, "the call was interrupted"}; }

private:
  [[nodiscard]] static interruption*& current() noexcept;

  std::function<bool()> is_wanted_;
  const bool* flag_ = nullptr;
  interruption* outer_;
};

}  // namespace troupe
