#pragma once

// What pushes mean for the pieces of one shard.

#include <troupe/actors/parameters/shard/exchange.hpp>

#include <map>
#include <span>
#include <vector>

namespace troupe {

/// Consecutive parameters that take one operator: they have the same segment, version and contributors.
struct stretch {
  int first;
  int end;
  range elements;  ///< Those in one piece. May be empty, and then there are no gradients.
  std::vector<array> gradients;
  std::vector<std::int64_t> positions;
  double weight;
};

struct table_update {
  int table;
  row_batch sums;  ///< Each key once.
  double weight;   ///< If it is 0, only the edits count.
  std::vector<row_batch>
      edits;  ///< For `row_store::edit`. They come last, and count in a step that is skipped too.

  [[nodiscard]] table_update where(const key_filter& is_wanted) const;
};

/// The gradients of one dense piece, or of buckets that are alike in their versions and their holders. What
/// nobody pushed, or pushed only with a weight of 0, is left out.
struct piece_update {
  std::vector<int> pieces;
  std::vector<stretch> stretches;
  std::vector<table_update> tables;
  std::vector<std::pair<range, array>>
      overwrites;  ///< They come first, and count in a step that is skipped too.
};

using push_list = std::span<const exchange* const>;

/// The record of an update as far as its pushes give it: the loss and the weight, the first objection, what
/// all have omitted, and the first push's settings and shared bytes. Every shard finds the same.
[[nodiscard]] proto::Record summarise(push_list pushes);
[[nodiscard]] proto::Record summarise(const std::map<int, held_request>& by_trainer);

/// The weights that `pushes` replace in one dense piece.
[[nodiscard]] std::vector<std::pair<range, array>> overwrites_in(const range& piece, push_list pushes);

/// Completes a record, given the sum of all shards' votes.
void judge(proto::Record& record, const proto::Vote& verdict, const catalog& contents);
[[nodiscard]] inline bool changes_values(const proto::Record& record) {
  return !record.has_failure() && !record.outcome().skipped();
}

/// By how much clipping shrinks the gradient of a step with this outcome: 1 or more.
[[nodiscard]] double clipping_divisor(const proto::Outcome& outcome, const catalog& contents);

/// `versions` are those of the piece's parameters.
[[nodiscard]] piece_update plan_piece(const piece_map& pieces, int piece,
                                      std::span<const std::int64_t> versions, const proto::Record& record,
                                      push_list pushes);

/// The same from the sum of all pushes over the whole piece.
[[nodiscard]] piece_update plan_piece(const piece_map& pieces, int piece,
                                      std::span<const std::int64_t> versions, const proto::Record& record,
                                      const array& sum);

/// Gives `part` the gradients that `pushes` have for its elements, in order of their positions.
void add_terms(stretch& part, push_list pushes);

/// An update for each group of buckets.
[[nodiscard]] std::vector<piece_update> plan_buckets(const piece_map& pieces,
                                                     std::vector<std::vector<int>> groups, push_list pushes);

}  // namespace troupe
