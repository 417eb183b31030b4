#pragma once

// What the pushes of a round mean for one shard.

#include <troupe/actors/parameters/shard/round_table.hpp>

#include <span>
#include <vector>

namespace troupe {

/// Consecutive parameters that take one operator: they have the same segment, version and contributors.
struct stretch {
  int first;
  int end;
  range elements;                                      ///< This shard's. May be empty.
  std::vector<std::pair<const exchange*, int>> spans;  ///< Who pushed it, and in which of their spans.
  std::vector<array> gradients;
  std::vector<std::int64_t> positions;
  double weight;
};

struct table_update {
  int table;
  row_batch sums;  ///< Each key once.
  double weight;
};

/// What nobody pushed, or pushed only with a weight of 0, is left out.
struct update_plan {
  update_plan() = default;
  update_plan(const update_round& pushed, const catalog& contents, const range& held,
              std::span<const std::int64_t> versions);

  std::vector<stretch> stretches;
  std::vector<table_update> tables;
};

/// The first objection that rides on a push, or null.
[[nodiscard]] const proto::Failure* objection_in(const update_round& pushed);

/// How a round ends, given its verdict. Every shard finds the same.
[[nodiscard]] result<proto::Outcome> judge(const update_round& decided, const catalog& contents);

/// By how much clipping shrinks the gradient of a step with this outcome: 1 or more.
[[nodiscard]] double clipping_divisor(const proto::Outcome& outcome, const catalog& contents);

/// Sums each key's rows: those of one position in order, and the positions in the fixed tree. The batches
/// come in order of their positions.
[[nodiscard]] row_batch sum_rows(std::span<const std::pair<std::int64_t, row_batch>> batches,
                                 std::int64_t width);

}  // namespace troupe
