#pragma once

#include <troupe/actors/parameters/shard/step_protocol.hpp>

namespace troupe {

/// One generation of a shard in a run whose loop has its own optimizer. The shard holds no dense values. It
/// sums the dense pieces that it owns, and answers each push with their sums, which replace the trainer's
/// gradients.
///
/// The trainers are the holders, so *prepared before applied* (step_table.hpp) is about them: a trainer seals
/// when it has every sum, and a seal is answered when all have come. So if any loop has been given a step's
/// sums, every trainer has them.
///
/// The tables commit through the shard's step protocol, on the same closings and seals, and a request is
/// answered when both are done with it. So if a loop has been given a step's sums, every shard has applied
/// its rows, and if any shard has, every trainer has the sums: after a loss the tables say which steps count.
class sum_protocol {
public:
  sum_protocol(piece_holder& holder, step_protocol& tables, const proto::Resume& order,
               std::span<const int> owned);

  /// Throws to refuse.
  void take(held_request arrived);
  /// Starts the next thing that is due, and returns whether there was one. Both need the holder to be idle.
  bool advance();
  void dismiss(const error& cause);

private:
  /// Gives the tables their part of a push, and returns the rest.
  [[nodiscard]] held_request share_with_tables(held_request whole);
  void sum(const std::vector<int>& pieces);
  /// The memory that the requests want a piece's sum in. Those that get it in their answer share one array.
  [[nodiscard]] std::vector<array> targets_for(const range& elements, std::span<exchange* const> requests);
  void answer_closings();

  piece_holder& holder_;
  step_protocol& tables_;  // It also takes the requests that have no push.
  step_table table_;
  buffer_pool buffers_;
  std::vector<held_request> early_;
  std::map<int, held_request> closings_;  // By trainer.
  std::vector<held_request> seals_;
  std::set<int> non_finite_;  // Parameters.
};

}  // namespace troupe
