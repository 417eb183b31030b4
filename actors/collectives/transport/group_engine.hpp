#pragma once

#include <troupe/actors/collectives/algorithms/call_queue.hpp>
#include <troupe/messages/schemas/collectives.pb.h>
#include <troupe/runtime/loop/environment.hpp>

#include <functional>
#include <map>
#include <memory>

namespace troupe {

/// One node's side of a group, or the hub's: its queues, their deadlines, and what has gone wrong. Whichever
/// thread holds the node's loop lock drives it, with no actor in between.
class group_engine final : public parcel_box, public std::enable_shared_from_this<group_engine> {
public:
  /// What the engine tells the group's coordinator.
  struct reports {
    std::function<void(proto::Stalled)> stalled;
    std::function<void(const error&)> gave_up;
    std::function<void(proto::LeaveGroup)> left;
  };

  /// Parcels can come from now on.
  [[nodiscard]] static std::shared_ptr<group_engine> open(node& home);

  [[nodiscard]] parcel_router::box_id box() const noexcept { return box_; }

  /// `rank` is the number of members for the hub. Without a `timeout` the node's holds.
  void start(const proto::GroupFormed& formed, int rank, std::optional<duration> timeout,
             reports coordinator);

  /// The request may have its outcome at once.
  void submit(request& call);

  /// Calls `action` once no call is under way.
  void when_idle(std::function<void()> action);

  /// Where this member is on a queue.
  [[nodiscard]] proto::QueuePosition position_on(queue_id id);

  /// The call that was reported as stalled waits for others that are still moving.
  void keep_waiting(const proto::QueuePosition& stalled);

  /// A member has left the group. The calls that it did not complete fail.
  void on_left(const proto::LeaveGroup& notice);

  /// Fails all calls, now and later, and lets go of their memory and of the node. The first cause wins.
  void fail(const error& cause);

  /// The same, and tells the coordinator, which fails the other members.
  void give_up(const error& cause);

  /// The member's last act. It gives up if a call is under way.
  void leave(const error& reason);

  explicit group_engine(node& home);

private:
  struct timed_queue {
    call_queue calls;
    std::optional<event_loop::timer> deadline;
    std::uint64_t progress = 0;
    std::optional<time_point> moved;    // When the current call last made progress.
    std::optional<time_point> started;  // The current call, in a job that is traced.
    bool driving = false;
  };

  /// A receive from any sender, until one sends.
  struct open_receive {
    request* call;
    event_loop::timer deadline;
  };

  void await_sender(request& call);
  /// Gives a queue on which a sender waits to the first open receive of its tag.
  void match_open_receive(queue_id id);
  void end_open_receive(request& call, const error& cause);
  /// If all other ranks have left.
  void end_hopeless_receives();

  void on_parcel(parcel received) override;
  [[nodiscard]] std::byte* landing_for(const parcel& head, std::size_t size) override;
  void on_room() override;
  void on_link_lost(std::uint64_t node, const error& cause) override;
  void leave() override;
  void list_waits(std::vector<std::string>& lines) const override;
  void describe(proto::NodeStatus& status) const override;

  [[nodiscard]] timed_queue& queue_for(queue_id id);
  [[nodiscard]] participants participants_of(queue_id id) const;
  void drive(queue_id id, timed_queue& entry);
  void start_deadline(queue_id id, timed_queue& entry, duration elapsed = {});
  [[nodiscard]] duration timeout() const;
  void check_lost_parcels();
  void stop_deadline(timed_queue& entry);
  void on_deadline(queue_id id);
  void record(queue_id id, timed_queue& entry, const request& done);
  void observe(const parcel& received);
  [[nodiscard]] bool is_idle() const;
  void check_idle();

  /// Calls `work`, and gives up if it throws.
  template <class Work>
  void guarded(const Work& work);

  std::shared_ptr<node> home_;
  environment* environment_;
  parcel_router::box_id box_ = 0;
  proto::GroupFormed formed_;
  int rank_ = 0;
  std::optional<duration> timeout_;
  reports coordinator_;
  std::optional<chunk_transport> transport_;  // Set from `start` to `fail`.
  std::vector<parcel> early_;                 // What came before `start`.
  std::map<queue_id, timed_queue> queues_;
  std::vector<open_receive> open_receives_;
  std::vector<proto::LeaveGroup> departures_;
  std::map<int, error> lost_links_;  // By rank.
  std::optional<error> failure_;
  std::function<void()> when_idle_;
};

/// The ranks of a group that take part in a queue.
[[nodiscard]] std::vector<int> ranks_in_queue(queue_id id, int group_size);

}  // namespace troupe
