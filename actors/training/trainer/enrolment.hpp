#pragma once

#include <troupe/actors/training/director/director.hpp>
#include <troupe/runtime/membership/head_calls.hpp>

#include <functional>
#include <list>
#include <memory>

namespace troupe {

/// A node's part in a run, and its way to the run's director. When the head is lost it enrols with the next
/// one's, and says again what that has to know. Its functions take the loop lock.
class enrolment : public std::enable_shared_from_this<enrolment> {
public:
  /// Calls its argument, now or later, with a trainer's fields.
  using describer = std::function<void(std::function<void(proto::Enrol)>)>;

  explicit enrolment(node& home) : home_{*home.share()} {}

  /// Makes this node a member of its next run, with a shard actor of its own, and is ready when its part has
  /// ended. Until then a request to end the process makes it leave. `saves` is absent on a node with only a
  /// shard, which cannot tell whether the run has checkpoints.
  [[nodiscard]] future<void> start(describer describe, std::optional<bool> saves);

  /// Each member's n-th run is the same one.
  [[nodiscard]] int run() const noexcept { return run_; }

  /// For what only this director needs to hear. It fails if there is none just now.
  template <class Request>
  [[nodiscard]] future<void> mention(message<Request> notice) {
    const node_lock lock{home_};
    return director_ ? call_async(home_, director_, std::move(notice), no_time_limit)
                     : ready_future<void>(error{errc::lost_peer, "the run has no director"});
  }

  /// For what every later one must hear too.
  template <class Request>
  void tell(message<Request> notice) {
    const node_lock lock{home_};
    add([this, notice = std::move(notice)](position /*own*/) { send(home_, director_, notice); });
  }

  /// Later directors get it until one has answered.
  [[nodiscard]] future<message<proto::LoopState>> meet(const proto::Meet& request);

  /// Also when the part has ended.
  [[nodiscard]] future<message<proto::Keepers>> ask_for_keepers();

private:
  struct utterance;
  using position = std::list<utterance>::iterator;

  struct utterance {
    std::function<void(position)> say;
    std::function<void(const error&)> fail;
  };

  void add(std::function<void(position)> say, std::function<void(const error&)> fail = nullptr);
  [[nodiscard]] future<void> enrol_at(const director_actor& found, proto::Enrol request);
  [[nodiscard]] std::vector<std::shared_ptr<void>> defer_signals(std::optional<bool> saves);
  void conclude(const result<void>& outcome);

  node& home_;
  int run_ = 0;
  director_actor director_;  // Null between two. The last stays.
  std::list<utterance> said_;
  std::optional<error> dismissal_;
  bool has_spoken_of_saving_ = false;
};

}  // namespace troupe
