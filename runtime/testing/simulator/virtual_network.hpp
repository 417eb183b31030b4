#pragma once

#include <troupe/runtime/testing/simulator/world.hpp>

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace troupe::testing {

/// Streams between simulated hosts. Like TCP, each keeps its own order, and stalls while its route is cut.
/// Every write takes a random time, so messages on different streams overtake each other.
class virtual_network {
public:
  /// A process, and the rank whose routes it uses.
  struct place {
    process_state* process;
    int rank;
  };

  explicit virtual_network(world& home) : world_{home} {}

  [[nodiscard]] std::string host_name(int rank) const;

  [[nodiscard]] std::unique_ptr<listener> listen(place where, listener::accept_function accept);
  [[nodiscard]] std::unique_ptr<stream> connect(place from, const std::string& address);

  /// Resets the streams between two ranks. What is on its way is lost.
  void reset(int first, int second);

  /// Closes a process's listeners and streams, as the kernel does when it dies.
  void close_all(const process_state& process);

  /// Nothing passes between two ranks before `until`.
  void stall(int first, int second, time_point until);

  /// Adds to the time that bytes take between two ranks, until `until`.
  void delay(int first, int second, duration extra, time_point until);

  /// Whether the ends of new streams can map each other's segments.
  bool shares_memory = false;
  int ranks_per_host = 1;

private:
  struct stream_end;
  class stream_handle;
  class listener_handle;

  struct route {
    time_point stalled_until;
    time_point delayed_until;
    duration extra{};
  };

  struct listening {
    place where;
    listener::accept_function accept;
  };

  route& route_between(int first, int second) { return routes_[std::minmax(first, second)]; }

  /// Runs `arrival` at `target` after all that was sent to it before.
  void send(const std::shared_ptr<stream_end>& target, std::function<void(stream_end&)> arrival);
  void deliver_next(const std::shared_ptr<stream_end>& target);
  void close(stream_end& closed);

  world& world_;
  std::map<std::string, listening> listeners_;
  std::map<std::pair<int, int>, route> routes_;
  std::vector<std::weak_ptr<stream_end>> ends_;
  int last_port_ = 0;
};

}  // namespace troupe::testing
