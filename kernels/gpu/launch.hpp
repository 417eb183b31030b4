#pragma once

// What can be launched on a GPU: the arguments of each kernel. All addresses are the GPU's, and no launch is
// empty. The kernels themselves are in bodies/.

#include <troupe/kernels/arithmetic/update_rule.hpp>
#include <troupe/kernels/layers/layer_rules.hpp>
#include <troupe/kernels/reduce_op.hpp>
#include <troupe/messages/element_type.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <variant>

namespace troupe::gpu {

inline constexpr int block_threads = 128;

/// A thread reads and writes this much at once wherever the addresses allow.
inline constexpr int pack_bytes = 16;

/// A block of threads works through one *tile*, in which each thread has this many packs.
inline constexpr int packs_per_thread = 2;

/// How the elements of some equally long arrays are cut up: `head` single ones, then whole packs, then the
/// rest singly. If no pack would be aligned in all the arrays, all elements are in the head.
struct extent {
  std::int64_t count;
  std::int64_t head;

  [[nodiscard]] constexpr std::int64_t tiles(std::int64_t pack_size) const {
    return ((count - 1) / (pack_size * packs_per_thread * block_threads)) + 1;
  }
};

/// The leaves of a perfect binary tree. A shallower leaf takes the first slot below it, and the rest are
/// null.
inline constexpr int tree_slots = 8;
using tree_leaves = std::array<const std::byte*, tree_slots>;

/// One array's step. It has the tiles from `first_tile` to the next job's.
struct update_job {
  std::int64_t first_tile;
  extent elements;  ///< Of a gradient.
  tree_leaves gradients;
  std::byte* weights;
  std::array<std::byte*, 2> state;
  std::array<std::byte*, 2> copies;  ///< Null if not wanted.

  /// If not null, the row of the weights and the state that each row of a gradient is for.
  const std::int64_t* rows;
  std::int64_t row_width;

  update_constants<float> narrow;  ///< Whichever has the arrays' type counts.
  update_constants<double> wide;
};

struct update_launch {
  update_rule rule;
  element_type type;
  const update_job* jobs;
  std::int64_t job_count;
  std::int64_t tiles;
};

struct reduce_job {
  std::int64_t first_tile;
  extent elements;
  tree_leaves inputs;
  std::byte* output;     ///< May be one of the inputs.
  std::int64_t divisor;  ///< 0 for none.
};

struct reduce_launch {
  reduce_op op;
  element_type type;
  bool widens;  ///< The inputs are 16-bit floats, and the output float32.
  const reduce_job* jobs;
  std::int64_t job_count;
  std::int64_t tiles;
};

struct cast_launch {
  element_type from;
  element_type to;
  const std::byte* source;
  std::byte* target;
  extent elements;  ///< In packs of the narrower type.
};

struct scale_launch {
  element_type type;
  const std::byte* source;
  std::byte* target;
  extent elements;
  double factor;
};

/// Writes the low `element_bytes` of `bits` to each element.
struct fill_launch {
  std::int64_t element_bytes;
  std::uint64_t bits;
  std::byte* target;
  extent elements;
};

/// Lowers `*first` to the position of each infinity and NaN.
struct find_non_finite_launch {
  element_type type;
  const std::byte* values;
  extent elements;
  std::int64_t* first;
};

/// The running sums of square_sums: `square_lanes` for each block.
inline constexpr int square_lanes = 16;
struct square_lanes_launch {
  element_type type;
  tree_leaves gradients;
  bool aligned_alike;  ///< The gradients' addresses differ by whole packs.
  std::int64_t count;
  std::int64_t block;
  std::int64_t offset;  ///< Below `block`.
  std::int64_t blocks;
  double* lanes;
};

struct fold_lanes_launch {
  const double* lanes;
  double* sums;
  std::int64_t blocks;
  double divisor;
};

/// With `upstream` it gives the input's gradient, and `source` is the activation's output.
struct activation_launch {
  activation kind;
  const float* source;
  const float* upstream;
  float* target;
  std::int64_t count;
};

/// Works on a row-major matrix.
struct matrix_launch {
  enum class task : std::uint8_t {
    repeat_row,   ///< Each row of `target` becomes `vector`.
    sum_columns,  ///< `target` is one row: the sum of those of `source`, in order.
    scale_rows,   ///< Each row of `source`, times its element of `vector` and `factor`.
  };

  task what;
  const float* source;
  const float* vector;
  float* target;
  std::int64_t rows;
  std::int64_t columns;
  float factor;
};

/// Sets `*bad_sample` to one whose label is no class, if there is any.
struct loss_launch {
  loss_batch batch;
  std::int64_t* bad_sample;
};

using launch =
    std::variant<update_launch, reduce_launch, cast_launch, scale_launch, fill_launch, find_non_finite_launch,
                 square_lanes_launch, fold_lanes_launch, activation_launch, matrix_launch, loss_launch>;

}  // namespace troupe::gpu
