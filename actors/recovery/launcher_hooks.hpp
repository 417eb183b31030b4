#pragma once

#include <troupe/messages/schemas/training.pb.h>
#include <troupe/runtime/node.hpp>

#include <functional>

namespace troupe {

/// What a launcher and the directors on its node know of each other. Its functions run
/// with the loop lock.
struct launcher_hooks {
  [[nodiscard]] static launcher_hooks& of(node& home) {
    static const node_local<launcher_hooks> hooks;
    return hooks.on(home);
  }

  std::function<void(const proto::RunEvent&)> on_event = [](const proto::RunEvent&) {};
  /// Whether a process may yet be started in place of one that was lost that long ago.
  std::function<bool(duration)> may_replace = [](duration) { return false; };
  /// Whether a process may yet join the job, and take part in a later run of its program.
  std::function<bool()> may_admit = [] { return true; };
  /// Whether a run with no trainer waits for one to join.
  bool awaits_trainers = false;
};

}  // namespace troupe
