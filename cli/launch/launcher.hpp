#pragma once

#include <troupe/cli/launch/child_processes.hpp>
#include <troupe/messages/membership.pb.h>
#include <troupe/runtime/node.hpp>

#include <string>

namespace troupe::cli {

/// The head of a job on this host. It holds the membership actor, so that any member may die, listens on
/// loopback, and starts the members with the job's address and secret.
class launcher {
public:
  launcher(int size, lane_choice lane);
  ~launcher();

  [[nodiscard]] node& head() noexcept { return head_; }
  [[nodiscard]] const std::string& address() const;
  [[nodiscard]] child_processes& children() noexcept { return children_; }

  pid_t start(int rank, child_command command);

  /// The children's next event. Exits are passed on to membership, for the sake of members that wait to join.
  [[nodiscard]] child_event next_event(std::optional<duration> limit = std::nullopt);

  /// Who has gone, earliest first.
  [[nodiscard]] proto::Departures departures();

private:
  child_processes children_;
  node head_;
};

}  // namespace troupe::cli
