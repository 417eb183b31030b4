#pragma once

#include <troupe/actors/devices/client/gpu_reducer.hpp>
#include <troupe/actors/parameters/client/row_requests.hpp>
#include <troupe/actors/training/loop/early_pieces.hpp>
#include <troupe/actors/training/loop/partial_sums.hpp>

#include <optional>
#include <set>

namespace troupe {

/// Turns the slices that a loop reports into a push. It checks them, and adds up those that it can. It keeps
/// them until the next step starts, so a push can be made again, also with more slices.
class push_builder {
public:
  struct setup {
    catalog layout;
    array_copier carrier;
    std::uint64_t stream;
    array_copier::place gpu;  ///< Of the loop's arrays.
    int rank;
    std::function<array()> allocate_gradients;
  };

  explicit push_builder(const setup& given);

  push_builder(const push_builder&) = delete;
  push_builder& operator=(const push_builder&) = delete;

  /// Starts a step of that many slices in all.
  void start(std::int64_t slices);
  [[nodiscard]] array take_buffer() { return sums_.take_buffer(); }
  void release_pages() { sums_.release_pages(); }

  [[nodiscard]] row_adder adder_at(std::int64_t index) {
    return {rest_, setup_.layout, index, row_buffers_, setup_.carrier};
  }
  /// Objects to a table's gradients, or to a parameter's that leaves apart, unless they are finite.
  void check_gradient(std::int64_t index, const std::string& name, const array_view& gradient);
  void move_to(std::int64_t index, std::string position);
  void overwrite(int parameter, const array_view& values);
  [[nodiscard]] bool has_overwrites() const noexcept { return !rest_.overwrites.empty(); }
  /// For the last slice to be reported, on the host. Gives an early push of the pieces that this parameter
  /// completes, if any.
  [[nodiscard]] std::optional<exchange> finish_parameter(const piece_map& pieces, std::int64_t index,
                                                         const array& buffer, int parameter);
  void report(std::int64_t index, partial_sums::partial leaf, const std::set<int>& omitted);

  /// Until the loop's own kernels have finished.
  void wait_for_stream() const;
  /// Whether a GPU may still be adding slices, as it may under a loop that cannot block. The push must then
  /// wait for `once_added`. It has an objection if an addition has failed.
  [[nodiscard]] bool is_adding() const noexcept { return is_adding_; }
  [[nodiscard]] future<void> once_added();

  /// It lacks its number, its streams and its settings.
  [[nodiscard]] exchange whole_push() const;
  /// Where the shards' sums go, if they return them: over the first of the step's own sums. The shards have
  /// read each piece by the time that they write it.
  [[nodiscard]] const array& memory_for_sums();

private:
  struct early_slice {
    early_pieces pieces;
    partial_sums::outlook ahead;
  };

  void object(std::int64_t index, const std::string& fault);
  [[nodiscard]] std::optional<std::string> find_fault(const partial_sums::partial& leaf) const;
  void add(const array& term, const array& total);
  void add_partials(exchange& push, const std::map<std::int64_t, partial_sums::partial>& sums) const;

  const setup& setup_;
  std::optional<gpu_reducer> reducer_;
  partial_sums sums_;
  buffer_pool row_buffers_;
  bool is_adding_ = false;

  // Of the step.
  exchange rest_;  // The rows, the positions, the overwrites and the objection.
  std::optional<std::set<int>> omitted_;
  std::optional<early_slice> early_;
};

}  // namespace troupe
