#pragma once

#include <troupe/actors/parameters/placement/shard_layout.hpp>
#include <troupe/actors/parameters/shard/update_plan.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/schemas/device.pb.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace troupe {

/// Puts together one message for a shard's device. The arrays that it is given are lent to the device.
class shard_work {
public:
  shard_work(const shard_layout& layout, const operator_registry& operators)
      : layout_{layout}, operators_{operators} {}

  /// The operators that these functions use, apart from the optimizers.
  [[nodiscard]] static std::vector<std::string> operator_types(const catalog& contents);

  void load(const piece_values& values);
  void release(int piece);

  /// Adds up a stretch's gradients in `target`, which has the type of the master weights, or the
  /// gradients' if the catalog rounds sums.
  void sum(const stretch& part, const array& target, std::span<const array> copies = {});
  /// Gives the array that will hold the position of the first infinity or NaN, or else the size of `values`.
  [[nodiscard]] array find_non_finite(const array& values);

  /// Gives the array that will hold the blocks' sums of squares.
  [[nodiscard]] array measure(const stretch& part);
  [[nodiscard]] array measure(const table_update& rows);

  /// `copies` get the new values in the same pass.
  void update(const stretch& part, optimizer_step step, const proto::Record& record,
              std::span<const array> copies);
  /// For an optimizer that is not built in. It has a matrix for each slot.
  void update(int optimizer, std::span<const array> slots, const array& gradients, optimizer_step step,
              const proto::Record& record);
  /// For one that is, which needs no device. Null for any other.
  [[nodiscard]] const cpu::row_update* row_update_of(int optimizer, const optimizer_step& step,
                                                     const proto::Record& record);

  void copy(const array& source, const array& target);

  /// Fills `target` with the weights of those elements.
  void read(const range& elements, const array& target);

  /// The reverse.
  void write(const range& elements, const array& values);

  /// Gives the arrays that will hold every slot of each of a piece's segments.
  [[nodiscard]] std::vector<std::vector<array>> read_slots(int piece);
  /// Asks for the same arrays beside the device's answer. The CPU copies only those that are still held when
  /// they next change.
  void share_slots(int piece);

  [[nodiscard]] bool empty() const {
    const proto::DeviceWork& body = work_.body;
    return body.operators().empty() && body.write().empty() && body.allocate().empty() &&
           body.read().empty() && body.release().empty();
  }
  [[nodiscard]] message<proto::DeviceWork> finish() && { return std::move(work_); }

private:
  /// The inputs of an operator that adds in the fixed tree.
  struct terms {
    std::vector<std::string> names;
    std::vector<std::int64_t> positions;
  };

  [[nodiscard]] std::string bind(const array& memory);
  [[nodiscard]] std::string bind_part(const shard_layout::segment& home, const std::string& slot,
                                      const range& part);
  /// Makes all rounded additions but the last, and gives the terms of that.
  [[nodiscard]] terms add_in_pairs(const stretch& part);
  /// In the type of the master weights.
  [[nodiscard]] terms bind_gradients(const stretch& part);
  [[nodiscard]] array add_square_sums(std::vector<argument> arguments, std::int64_t blocks);
  void cast(const std::string& source, const std::string& target, element_type type);
  void add_optimizer(int optimizer, const optimizer_step& step, const proto::Record& record);

  const shard_layout& layout_;
  const operator_registry& operators_;
  message<proto::DeviceWork> work_;
  std::map<std::tuple<int, double, std::int64_t>, cpu::row_update> row_updates_;  // Many tables share one.
};

}  // namespace troupe
