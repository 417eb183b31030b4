#pragma once

#include <troupe/actors/parameters/client/shard_set.hpp>
#include <troupe/actors/recovery/vault.hpp>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace troupe {

/// Leads a service's shards from one generation to the next, and alone says which snapshot counts. It is a
/// part of an actor beside membership.
///
/// A generation starts with `halt`, `rebuild` and `capture`, in that order. Three rules make that safe:
///
/// - *One generation.* When all have halted, nothing of an earlier generation can change a shard or a
/// trainer.
/// - *Whole everywhere.* A snapshot is committed when every part has its copy. Until then all keep the one
/// before.
/// - *Safe before use.* Nobody pushes to a generation before it has a committed snapshot of its own.
///
/// Each function calls `go_on` unless a later `halt` has come first. A lost peer ends an operation silently,
/// since membership then drops a node, and the owner starts again.
class custodian {
public:
  struct member {
    proto::Member who;
    proto::ActorAddress shard;
  };

  /// `on_failure` gets any other error, with the node that it came from or 0.
  custodian(actor_context& self, std::function<void(std::uint64_t, const error&)> on_failure)
      : self_{self}, on_failure_{std::move(on_failure)} {}

  /// Any member may hold parts of a snapshot.
  void add(const member& added) { members_.emplace(added.who.node(), added); }
  void remove(std::uint64_t node) { members_.erase(node); }

  [[nodiscard]] std::int64_t generation() const noexcept { return generation_; }
  /// The step of the committed snapshot, if the members still have all of it.
  [[nodiscard]] std::optional<std::int64_t> restorable_step() const;
  /// This generation's, after `rebuild` or `adopt`.
  [[nodiscard]] shard_set& shards() const { return *shards_; }

  /// Ends the generation. It gives up a snapshot that is not restorable.
  void halt(std::function<void()> go_on);
  /// The first `shards` of `nodes` hold the shards, and any of them the copies. Unless `order` names files or
  /// a trainer, the values are the snapshot's. It fills in the service's id, generation and places.
  void rebuild(proto::Rebuild order, std::span<const std::uint64_t> nodes, int shards,
               std::function<void()> go_on);
  /// For generation 0, whose shards a client has initialised.
  void adopt(proto::Service service, std::span<const std::uint64_t> nodes);

  /// Takes a snapshot when the shards have made that many updates, and commits it. `go_on` gets its version.
  void capture(std::int64_t step, std::int64_t updates, std::function<void(std::int64_t)> go_on);
  /// For a snapshot whose Captures another has seen answered.
  void commit(std::int64_t step);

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
            on_failure_(0, done.failure());
          }
        },
        [this, node, generation = generation_](const error& failure) {
          if (generation == generation_) {
            failure.code() == errc::lost_peer ? expect_loss(failure) : on_failure_(node, failure);
          }
        });
  }

  /// Like `then`, for a part of one operation on each of several nodes.
  void then_all(std::vector<std::pair<std::uint64_t, future<void>>> parts, std::function<void()> go_on);

  /// `cause` becomes a failure unless membership soon bears it out, and a generation starts.
  void expect_loss(const error& cause);

  /// Ends every operation that is under way.
  void abandon() noexcept { ++generation_; }

private:
  struct record {
    snapshot_id id;
    std::vector<proto::Service::Place> places;
  };

  [[nodiscard]] shard_actor handle(const proto::ActorAddress& shard) const;
  [[nodiscard]] const proto::ActorAddress* holder(const proto::Service::Place& place) const;
  void seat(proto::Service& service, std::span<const std::uint64_t> nodes, int shards);

  actor_context& self_;
  std::function<void(std::uint64_t, const error&)> on_failure_;
  std::map<std::uint64_t, member> members_;
  std::int64_t generation_ = 0;
  std::optional<record> committed_;
  std::shared_ptr<shard_set> shards_;
};

}  // namespace troupe
