#pragma once

// The CPU's arithmetic. Each function picks its instruction set when it is first called, and gives the same
// bits on all of them (NaN payloads aside), whatever floating-point mode its thread is in. Memory needs only
// the alignment of its elements.

#include <troupe/kernels/arithmetic/sum_tree.hpp>
#include <troupe/kernels/arithmetic/update_rule.hpp>
#include <troupe/kernels/reduce_op.hpp>
#include <troupe/messages/element_type.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace troupe::cpu {

/// The number of elements that is worth a thread's waking up.
inline constexpr std::int64_t part_size = std::int64_t{1} << 18;

struct reduction {
  reduce_op op;
  element_type type;
  const sum_tree& tree;
  std::span<const std::byte* const> inputs;
  std::byte* output;  ///< May be one of the inputs, if their types are the same.

  /// A reduction may be done in stages. A *partial* result has `partial_type`, and is not yet divided.
  std::span<const std::uint8_t> partial_inputs;  ///< Not 0 for each that is one. May be empty.
  bool partial_output = false;
  std::size_t leaves = 0;  ///< What an average is divided by. 0 means the number of inputs.

  std::span<std::byte* const> copies;  ///< Each gets the result too, in the same pass. They may be inputs.
};

[[nodiscard]] constexpr element_type partial_type(element_type type) {
  return type == element_type::float16 || type == element_type::bfloat16 ? element_type::float32 : type;
}

/// Throws if `op` has no meaning for `type`.
void check_reduction(reduce_op op, element_type type);

/// Combines elements `[first, first + count)` of the inputs. 16-bit floats are combined as float32 and
/// rounded once.
void reduce(const reduction& work, std::int64_t first, std::int64_t count);

/// Makes one partial result of two, which have `type`. `output` may be either.
void combine(reduce_op op, element_type type, const std::byte* left, const std::byte* right,
             std::byte* output, std::int64_t count);

template <class T>
struct weight_update {
  update_rule rule;
  update_constants<T> constants;
  const sum_tree& tree;
  std::span<const T* const> gradients;
  T* weights;
  std::array<T*, 2> state;
  std::span<T* const> copies;  ///< Each gets the new weights too.
  bool streaming = false;      ///< Whether the copies are too large for the caches.
};

/// Sums the gradients, applies the rule and writes the copies, in one pass over elements
/// `[first, first + count)`.
void update(const weight_update<float>& work, std::int64_t first, std::int64_t count);
void update(const weight_update<double>& work, std::int64_t first, std::int64_t count);

/// How the rows of a table are updated. A row holds its weights, and then each array of its state.
struct row_update {
  update_rule rule;
  update_constants<float> constants;
  /// For Adagrad: the state is one float, which sums the means of a row's squares.
  bool is_row_wise = false;
};

/// Updates rows where they lie, with the bits that `update` gives. `gradients` has `width` floats for each.
void update_rows(const row_update& work, std::span<float* const> rows, const float* gradients,
                 std::size_t width);

/// Converts as convert.hpp says.
void cast(element_type from, const std::byte* source, element_type to, std::byte* target, std::int64_t count);

[[nodiscard]] bool all_finite(std::span<const float> values);

/// The position of the first infinity or NaN, or else `count`.
[[nodiscard]] std::int64_t find_non_finite(element_type type, const std::byte* values, std::int64_t count);

/// Such as "AVX-512".
[[nodiscard]] std::string_view instruction_set();

}  // namespace troupe::cpu
