#pragma once

#include <troupe/actors/parameters/shard/shard_engine.hpp>
#include <troupe/actors/recovery/vault.hpp>

#include <cstdint>
#include <memory>
#include <optional>

namespace troupe {

/// The part of a shard actor that outlives generations: it fills the vault, and builds engines from what the
/// vaults hold. Its functions are the actor's handlers of the same names, and throw to refuse.
class restorer {
public:
  explicit restorer(actor_context& self) : self_{self} {}

  [[nodiscard]] std::int64_t generation() const noexcept { return generation_; }
  /// Whether a snapshot of this generation is committed.
  [[nodiscard]] bool is_safe() const noexcept { return safe_; }

  void capture(shard_engine& engine, const proto::Capture& order, const deferred<proto::Captured>& call);
  void keep_copy(const message<proto::KeepCopy>& copy);
  void commit(const proto::SnapshotId& snapshot);

  /// A halt has two halves: at once, and when the engine has stopped.
  void enter(std::int64_t generation);
  void go_back(const proto::Halt& order);

  void fetch(const proto::Fetch& request, const deferred<proto::Image>& call);
  [[nodiscard]] future<std::shared_ptr<shard_engine>> rebuild(const proto::Rebuild& order);

private:
  void check_generation(std::int64_t claimed) const;

  actor_context& self_;
  vault vault_;
  std::int64_t generation_ = 0;
  bool safe_ = false;
};

}  // namespace troupe
