#pragma once

#include <troupe/actors/collectives/algorithms/flows.hpp>
#include <troupe/actors/devices/cards/card_links.hpp>
#include <troupe/actors/devices/client/gpu_reducer.hpp>

namespace troupe {

/// One rank's part in a call whose arrays all lie on the cards of a mesh. Every rank lends its input and its
/// output. A flow's receiver reads it from its origin. The owner of a reduction reads every rank's term, has
/// its GPU add them, and writes the result to the receivers. It needs the loop lock.
class card_flows : public std::enable_shared_from_this<card_flows> {
public:
  struct setup {
    std::shared_ptr<card_links> links;
    card_links::mesh_id mesh;
    int card;
    std::uint64_t ticket;              ///< The same on every rank, and for no other call.
    std::vector<std::uint64_t> nodes;  ///< By position.
    int position;
    array input;
    array output;
    std::function<void()> on_change;
  };

  /// Lends the arrays. That must come before this rank's signature leaves.
  [[nodiscard]] static std::shared_ptr<card_flows> lend(node& home, setup given);

  card_flows(node& home, setup given) : home_{home}, setup_{std::move(given)} {}

  /// For a call that learns the size of its output from the others, who then do not write to it.
  [[nodiscard]] const array& make_output(array_spec spec);

  /// Starts one flow. In a call in place, the origin has it in its output already.
  /// The terms of a reduction come in batches of `batch_bytes` in all, which every rank must give alike.
  void add(const signature& call, const flow& whole, bool is_in_place, std::int64_t batch_bytes);

  /// Whether all that were added have ended, and the others are done with this rank's arrays. Throws if one
  /// has failed.
  [[nodiscard]] bool is_done() const;

  /// Ends the loan. Ready when nothing uses the arrays.
  [[nodiscard]] future<void> close();

private:
  [[nodiscard]] future<void> move(int peer, int array, std::int64_t first, const troupe::array& own,
                                  bool writes);
  [[nodiscard]] future<void> reduce(const signature& call, const flow& whole);
  [[nodiscard]] future<void> reduce_in_batches(const signature& call, flow rest, std::int64_t batch);
  [[nodiscard]] future<void> all_of(std::vector<future<void>> parts) const;
  void watch(future<void> work);

  node& home_;
  setup setup_;
  std::int64_t unserved_ = 0;  // Reads and writes by others.
  std::int64_t running_ = 0;
  result<void> outcome_;
  std::vector<promise<>> awaiting_idle_;
};

}  // namespace troupe
