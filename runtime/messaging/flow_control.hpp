#pragma once

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/messaging/endpoint.hpp>

#include <map>
#include <vector>

namespace troupe {

/// Holds back the senders to a receiver whose backlog is full, and finds out whether they would wait in vain.
///
/// While the receiver answers nothing, its node is asked why. If the receiver has handled all its messages,
/// or is itself held back by its senders, only more calls can help, and the backlog is stretched.
class flow_control {
public:
  flow_control(router& owner, const node_options& options);
  ~flow_control();

  [[nodiscard]] bool is_full(endpoint& receiver) const { return receiver.unanswered().is_full(limits_); }

  /// For a sender that cannot wait.
  [[nodiscard]] result<void> check_overflow(endpoint& receiver) const;

  /// Ready when the sender may go on. It fails once the receiver has answered nothing for the node's timeout.
  [[nodiscard]] future<void> await_room(const std::shared_ptr<endpoint>& receiver);

  void on_answer(endpoint& receiver);

  /// Says what an actor of this node is doing, for the flow control of its senders.
  [[nodiscard]] future<proto::BacklogState::Kind> inspect(proto::InspectBacklog request);

  /// Adds a line for each receiver that is waited for, to follow "waits for".
  void list_waits(std::vector<std::string>& lines) const;

private:
  struct congestion {
    std::shared_ptr<endpoint> receiver;
    std::vector<promise<>> senders;
    time_point last_answer;
    std::optional<event_loop::timer> timer;
    bool is_deadlock = false;
  };

  void check_in(congestion& jam, duration delay,
                event_loop::timer_kind kind = event_loop::timer_kind::ordinary);
  void check(const std::shared_ptr<congestion>& jam);
  void on_inspected(congestion& jam, proto::BacklogState::Kind state);
  void release(congestion& jam, const result<void>& outcome);
  [[nodiscard]] future<proto::BacklogState::Kind> ask(const endpoint& receiver,
                                                      proto::InspectBacklog request);
  [[nodiscard]] std::string describe(endpoint& receiver) const;
  [[nodiscard]] std::string describe(const congestion& jam) const;

  router& owner_;
  backlog::amount limits_;
  duration timeout_;
  std::vector<std::shared_ptr<congestion>> congestions_;
};

}  // namespace troupe
