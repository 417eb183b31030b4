#pragma once

#include <troupe/actors/parameters/shard/replicator.hpp>
#include <troupe/actors/parameters/shard/step_table.hpp>
#include <troupe/actors/parameters/shard/term_sums.hpp>

#include <deque>

namespace troupe {

/// A shard of a service that commits steps: it carries out what its step table allows. It outlives
/// generations, with the sums of the step under way. All but the first three functions need the holder to be
/// idle.
class step_protocol {
public:
  explicit step_protocol(piece_holder& holder) : holder_{holder} {}

  /// Throws to refuse.
  void take(held_request arrived);
  void take(const proto::Relayed& receipt);
  [[nodiscard]] const step_table& table() const noexcept { return table_; }

  /// An owner's sums, which may be lent.
  void take(std::vector<piece_update> sums);

  /// Starts the next thing that is due, and returns whether there was one.
  bool advance();
  void dismiss(const error& cause);
  void describe(proto::Holdings& holdings) const;

  /// A generation starts with these two. The first applies the last step to the pieces that still lack it.
  void catch_up(std::int64_t steps, std::function<void()> done);
  void resume(const proto::Resume& order, replicator& followers);

private:
  [[nodiscard]] std::vector<piece_update> plan(const proto::Record& record) const;
  void add_term(held_request term);
  void sum(const std::vector<int>& pieces);
  void answer_closings();
  void apply();
  void answer_seals();

  piece_holder& holder_;
  replicator* followers_ = nullptr;
  step_table table_;
  std::vector<held_request> readers_;  // Their pushes, if any, are of steps that are applied.

  // A loop may end the run, and so all relays, as soon as its seals are answered. So those answers wait until
  // every relay has handed the step's weights out.
  int relayed_pulls_ = 0;
  std::vector<std::function<void()>> seal_answers_;

  // Of the step under way.
  std::deque<held_request> terms_;
  term_sums term_sums_;
  std::vector<held_request> early_;       // With the terms that complete their pieces.
  std::map<int, held_request> closings_;  // These two by trainer.
  std::map<int, held_request> seals_;
  std::vector<held_request> next_readers_;  // They want the weights after it.
  std::optional<proto::Record> record_;
  std::optional<proto::Vote> vote_;
  std::map<int, piece_update> sums_;  // By first piece. A dense piece has one stretch, over all its elements.
};

}  // namespace troupe
