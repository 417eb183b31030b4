#pragma once

#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/parameters/placement/piece_map.hpp>
#include <troupe/messages/arrays/buffer_pool.hpp>
#include <troupe/messages/error.hpp>
#include <troupe/messages/message.hpp>

#include <optional>
#include <vector>

namespace troupe {

/// A proto::Exchange with its arrays told apart. They hold whole spans and all keys on a client's side, and
/// one shard's cuts and keys on the other. A term has its piece on both.
struct exchange {
  proto::Exchange body;
  std::vector<array> gradients;
  std::vector<array> overwrites;
  std::vector<row_batch> rows;
  std::vector<array> targets;
  std::vector<array> keys;  ///< For each table of the pull.
  std::vector<cut> pushed;  ///< These two are set on a shard.
  std::vector<cut> pulled;
  bool is_common = false;  ///< On a trainer: all others send their like, so it may go through relays.

  /// One with whole spans. Throws if an array is missing.
  [[nodiscard]] static exchange from(message<proto::Exchange> packed);
  /// One for a shard. Throws unless it fits the pieces.
  [[nodiscard]] static exchange from(message<proto::Exchange> packed, const piece_map& pieces);
  [[nodiscard]] message<proto::Exchange> pack() &&;
  /// Where the targets then are.
  [[nodiscard]] std::pair<std::size_t, std::size_t> packed_targets() const {
    const std::size_t first = gradients.size() + overwrites.size() + (2 * rows.size());
    return {first, first + targets.size()};
  }

  [[nodiscard]] bool has_piece(int piece) const {
    return std::ranges::binary_search(body.push().pieces(), piece);
  }
  /// Whether its pull is in place, and its targets are the caller's own memory and no copies of that.
  [[nodiscard]] bool can_take_in_place() const;

  /// An answer with the targets that are not the caller's own memory.
  [[nodiscard]] message<proto::Exchanged> answer() const {
    return {{}, body.pull().in_place() ? std::vector<array>{} : targets};
  }

  /// Of the rows that it pulls from each table.
  [[nodiscard]] std::vector<array_spec> specs_of_rows(const catalog& contents) const;

  /// One partial's gradient of `elements`, which lie within one cut.
  [[nodiscard]] array gradient(int partial, const range& elements) const;
};

/// Whether it only brings gradients, before its trainer closes the step.
[[nodiscard]] inline bool comes_early(const proto::Push& push) {
  return push.stage() == proto::Push::EARLY || push.stage() == proto::Push::TERM;
}

/// A request that a shard has yet to answer.
struct held_request {
  std::shared_ptr<exchange> content;
  std::function<void(result<message<proto::Exchanged>>)> reply;
};

/// The position of the cut that `elements` lie in. Throws if there is none.
[[nodiscard]] std::size_t cut_with(std::span<const cut> cuts, const range& elements);

/// Gives the answer to a push what its caller needs of the update's record.
void tell_record(const proto::Record& record, const proto::Exchange& request, proto::Exchanged& answer);

[[nodiscard]] bool same_spans(const span_list& left, const span_list& right);

/// Adds one shard's vote to the sum of the others', which is the verdict once all are in it.
void add_vote(proto::Vote& sum, const proto::Vote& vote);

/// Throws unless `weight` is 0, or one whose sums a float32 can divide by.
void check_weight(std::string_view owner, double weight);

}  // namespace troupe
