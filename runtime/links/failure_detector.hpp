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
///
/// After an outage TCP may wait as long again before it sends what was lost. So the end that has dialled
/// probes a silent peer with new connections, and if one gets through, both ends allow for that wait.
class failure_detector {
public:
  static constexpr int beats_per_timeout = 20;

  /// They run with the loop lock.
  struct handlers {
    std::function<void(std::uint64_t, const error&)> on_silent;  ///< Once for a silence.
    std::function<void(std::uint64_t)> probe;
  };

  struct watch_terms {
    /// Such a link is given a quarter longer than one to the head. A node that is cut off from everyone thus
    /// gives up before it can accuse the others.
    bool between_members;
    bool probes;
  };

  failure_detector(environment& home, duration timeout, handlers events);

  void watch(std::uint64_t node, std::unique_ptr<stream> connection, watch_terms terms);
  void note_reachable(std::uint64_t node);
  [[nodiscard]] bool is_silent(std::uint64_t node);
  void forget(std::uint64_t node);

private:
  struct peer {
    std::unique_ptr<stream> connection;
    int patience;
    bool is_probed;
    int silent_beats = 0;
    int extra_beats = 0;  // For this silence.
    bool is_lost = false;
  };

  void beat();
  /// Waiting for the loop lock would stop the beats.
  void tell(std::function<void(const handlers&)> news);

  environment& home_;
  duration timeout_;
  std::shared_ptr<handlers> handlers_;
  std::mutex mutex_;
  std::map<std::uint64_t, peer> peers_;
  std::shared_ptr<void> ticker_;  // Last, so that it stops first.
};

}  // namespace troupe
