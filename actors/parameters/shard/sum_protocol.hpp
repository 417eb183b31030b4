#pragma once

#include <troupe/actors/parameters/shard/piece_holder.hpp>
#include <troupe/actors/parameters/shard/step_table.hpp>
#include <troupe/messages/schemas/recovery.pb.h>

namespace troupe {

/// One generation of a shard in a run whose loop has its own optimizer. The shard holds no values. It sums
/// the pieces that it owns, and answers each push with their sums, which replace the trainer's gradients.
///
/// The trainers are the holders, so *prepared before applied* (step_table.hpp) is about them: a trainer seals
/// when it has every sum, and a seal is answered when all have come. So if any loop has been given a step's
/// sums, every trainer has them.
class sum_protocol {
public:
  sum_protocol(piece_holder& holder, const proto::Resume& order, std::span<const int> owned);

  /// Throws to refuse.
  void take(held_request arrived);
  /// Starts the next thing that is due, and returns whether there was one. Both need the holder to be idle.
  bool advance();
  void dismiss(const error& cause);

private:
  void sum(const std::vector<int>& pieces);
  /// The memory that the requests want a piece's sum in. Those that get it in their answer share one array.
  [[nodiscard]] std::vector<array> targets_for(const range& elements, std::span<exchange* const> requests);
  void answer_closings();

  piece_holder& holder_;
  step_table table_;
  buffer_pool buffers_;
  std::vector<held_request> others_;  // They have no push.
  std::vector<held_request> early_;
  std::map<int, held_request> closings_;  // By trainer.
  std::vector<held_request> seals_;
  std::set<int> non_finite_;  // Parameters.
};

}  // namespace troupe
