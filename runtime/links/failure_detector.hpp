#pragma once

#include <troupe/runtime/loop/environment.hpp>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

namespace troupe {

/// Notices peers that are frozen or cut off. Each watched link has a stream of its own, on which both ends
/// write a byte at every beat, from a thread that needs no loop lock. So neither a long handler nor a long
/// transfer silences a node.
///
/// Silence is counted in this node's own beats, so one that was paused itself blames nobody when it wakes.
class failure_detector {
public:
  static constexpr int beats_per_timeout = 20;

  /// `on_silent` runs with the loop lock, once for a node.
  failure_detector(environment& home, duration timeout,
                   std::function<void(std::uint64_t, const error&)> on_silent);

  /// A link between two members is given a quarter longer than one to the head. A node that is cut off from
  /// everyone thus gives up before it can accuse the others.
  void watch(std::uint64_t node, std::unique_ptr<stream> connection, bool between_members);
  void forget(std::uint64_t node);

private:
  struct peer {
    std::unique_ptr<stream> connection;
    int patience;
    int silent_beats = 0;
  };

  void beat();

  environment& home_;
  duration timeout_;
  std::shared_ptr<std::function<void(std::uint64_t, const error&)>> on_silent_;
  std::mutex mutex_;
  std::map<std::uint64_t, peer> peers_;
  std::shared_ptr<void> ticker_;  // Last, so that it stops first.
};

}  // namespace troupe
