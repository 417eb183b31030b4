#pragma once

#include <troupe/messages/training.pb.h>
#include <troupe/runtime/time.hpp>

#include <functional>

namespace troupe {

/// What a launcher and the directors and guards on its node know of each other. It is a service of that node,
/// and its functions run with the baton.
struct launcher_hooks {
  std::function<void(const proto::RunEvent&)> on_event = [](const proto::RunEvent&) {};
  /// Whether a process may yet be started in place of one that was lost that long ago.
  std::function<bool(duration)> may_replace = [](duration) { return false; };
  /// Whether a run with no trainer waits for one to join.
  bool awaits_trainers = false;
};

}  // namespace troupe
