#pragma once

#include <troupe/actors/parameters/client/shard_set.hpp>
#include <troupe/actors/recovery/settlement.hpp>

#include <functional>
#include <map>
#include <memory>
#include <set>

namespace troupe {

/// Leads the shards of a training run or of a plain service from one generation to the next, and alone says
/// who holds which piece. It is a part of an actor beside membership, and no update passes through it.
///
/// A generation starts with `halt`, and then `resume` or `load`. They take a few messages, unless
/// a replica has to catch up with another. Where the members call for another placement, a generation names
/// *learners*, to which the owners copy their pieces while updates go on. The one after it makes them
/// holders, and drops the copies too many.
///
/// Each function calls `go_on` unless a later `halt` has come first. A lost peer ends an operation silently,
/// since membership then drops a node, and the controller's actor starts again.
class controller {
public:
  struct events {
    /// Any other error, with the node that it came from or 0.
    std::function<void(std::uint64_t, const error&)> on_failure;
    std::function<void()> on_copied;
  };

  /// What a generation has besides its placement.
  struct terms {
    /// The nodes of the trainers, if they take synchronous steps. Those are committed everywhere or nowhere,
    /// unless each trainer has the only copy of some piece.
    std::optional<std::vector<std::uint64_t>> in_step;
    bool is_between_steps = false;  ///< Only then can it stop committing them.
  };

  controller(actor_context& self, events listeners);

  void add(const proto::Member& who, const proto::ActorAddress& shard) {
    members_.insert_or_assign(who.node(), member{who, shard});
  }
  /// Returns whether it had a place, so that a new generation is needed.
  bool remove(std::uint64_t node);
  [[nodiscard]] bool has_place(std::uint64_t node) const { return placed_.contains(node); }
  [[nodiscard]] candidate as_candidate(std::uint64_t node, bool stands_in) const;

  /// Who should hold pieces from now on. With none, all stay where they are.
  void aim_at(std::vector<candidate> candidates);
  /// Whether a new generation would bring the placement closer to that.
  [[nodiscard]] bool can_improve(const terms& given) const;

  [[nodiscard]] std::int64_t generation() const noexcept { return generation_; }
  [[nodiscard]] bool is_loaded() const noexcept { return !holders_.empty(); }
  /// The last generation's. What the caller changes goes into the next.
  [[nodiscard]] proto::Service& service() noexcept { return service_; }
  [[nodiscard]] shard_set& shards() const { return *shards_; }
  /// By node, and what follows from them. They are those of the last halt.
  [[nodiscard]] const std::map<std::uint64_t, proto::Holdings>& reports() const noexcept { return reports_; }
  [[nodiscard]] settlement& found() noexcept { return found_; }

  /// For generation 0, whose shards a client has initialised.
  void adopt(proto::Service service);
  /// For members that a lost controller has led. It may have been starting a generation, so the next halt
  /// learns from the shards which is the last. If that has other values than the adopted one, none is loaded.
  void inherit();
  void halt(std::function<void()> go_on);
  /// After a halt of shards that return sums: the trainers have those of `steps`. Any shard can take
  /// another's dense pieces. Where there are tables, those say which steps count.
  void settle_at(std::int64_t steps);
  /// Needs what was found to be whole. `order` may have seats.
  void resume(proto::Resume order, const terms& given, std::function<void()> go_on);
  /// Starts afresh from the source that `order` names. It needs candidates.
  void load(proto::Resume order, const terms& given, std::function<void()> go_on);
  /// Gives up what the shards hold.
  void unload() noexcept { holders_.clear(); }

  /// `future::then`, under the rules above.
  template <class T, class GoOn>
  void then(future<T> pending, GoOn go_on, std::uint64_t node = 0) {
    pending.then(
        self_,
        [this, go_on = std::move(go_on), generation = generation_](auto... value) mutable {
          if (const result<void> done = generation == generation_
                                            ? detail::attempt([&] { go_on(std::move(value)...); })
                                            : result<void>{};
              !done) {
            events_.on_failure(0, done.failure());
          }
        },
        [this, node, generation = generation_](const error& failure) {
          if (generation == generation_) {
            failure.code() == errc::lost_peer ? expect_loss(failure) : events_.on_failure(node, failure);
          }
        });
  }

  /// Like `then`, for a part of one operation on each of several nodes.
  void then_all(std::vector<std::pair<std::uint64_t, future<void>>> parts, std::function<void()> go_on);

  /// Calls `work` when membership has had time to drop a node that some call has found to be lost.
  void after_grace(std::function<void()> work);

  /// Ends every operation that is under way.
  void abandon() noexcept { ++generation_; }

private:
  struct member {
    proto::Member who;
    proto::ActorAddress shard;
  };

  /// `cause` becomes a failure unless membership soon bears it out, and a generation starts.
  void expect_loss(const error& cause);
  [[nodiscard]] bool holds_values() const {
    return !service_.catalog().returns_sums() || !service_.catalog().tables().empty();
  }
  [[nodiscard]] shard_actor shard_on(std::uint64_t node) const;
  [[nodiscard]] bool needs_commits(const placement& holders, const terms& given) const;
  void ask_for_holdings(std::function<void()> go_on);
  void adopt_newest_service();
  /// Without it such a piece would have a copy less than the losses account for, until it is copied again.
  void catch_up(std::function<void()> go_on);
  void start(proto::Resume order, const placement& holders, const placement& wanted,
             std::function<void()> go_on);

  actor_context& self_;
  events events_;
  std::map<std::uint64_t, member> members_;
  std::vector<candidate> candidates_;
  std::int64_t generation_;
  proto::Service service_;
  std::vector<array> state_;  // What goes with it.
  std::shared_ptr<shard_set> shards_;
  std::set<std::uint64_t> placed_;
  placement holders_;
  placement wanted_;
  bool is_copying_ = false;
  bool is_inheriting_ = false;
  bool has_had_stand_ins_ = false;  // So the device that the service names was not meant for the trainers.
  std::map<std::uint64_t, proto::Holdings> reports_;
  settlement found_;
};

}  // namespace troupe
