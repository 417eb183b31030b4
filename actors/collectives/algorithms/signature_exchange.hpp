#pragma once

// Every call opens with the same exchange, in which the ranks compare signatures.
//
// A rank holds the *summary* of a block of ranks, at first of itself. At distances 1, 2, 4 and so on it swaps
// summaries with a rank of the neighbouring block and merges the two, which costs log2(n) messages a rank and
// follows the tree of the fixed sum. In a star the hub does the same merges. Small inputs ride along, reduced
// or put in a row, so that a small call needs nothing else. A rank whose GPU is to reduce sends no input. The
// merges then drop the others', and the call goes on as a large one does.

#include <troupe/actors/collectives/client/request.hpp>
#include <troupe/actors/collectives/transport/chunk_transport.hpp>

#include <vector>

namespace troupe {

/// Whether a rank's input of `count` elements travels with its signature.
[[nodiscard]] bool rides(const signature& call, const participants& members, std::int64_t count);

/// How many elements the rank at `position` gives, if it declares `lengths`.
[[nodiscard]] std::int64_t input_count(const signature& call, int ranks, int position,
                                       std::span<const std::int64_t> lengths);

struct summary {
  signature call;
  bool agreed = true;
  bool on_cards = false;  ///< All have lent their arrays to a mesh of cards.

  /// In a disagreement, each rank's signature. In a reduction, the partial result, if the input rides.
  /// Otherwise, for each rank, the lengths that it declares and then its input if that rides.
  std::vector<std::byte> payload;
};

class signature_exchange {
public:
  /// The hub of a star has no request.
  void begin(const call_port& port, const request* own);

  /// Takes what it can use out of `inbox`, and returns whether the summary covers all ranks.
  bool advance(const call_port& port, std::vector<parcel>& inbox);

  [[nodiscard]] const summary& total() const noexcept { return summary_; }

private:
  bool advance_as_peer(const call_port& port, std::vector<parcel>& inbox);
  bool advance_as_hub(const call_port& port, std::vector<parcel>& inbox);
  void send_summary(const call_port& port, int position) const;

  summary summary_;
  int distance_ = 1;
  bool sent_ = false;  // At this distance.
};

}  // namespace troupe
