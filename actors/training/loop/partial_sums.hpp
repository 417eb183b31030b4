#pragma once

#include <troupe/messages/array.hpp>

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

namespace troupe {

/// Adds a trainer's slices before they are pushed. It adds only whole subtrees of the fixed tree
/// (sum_tree.hpp), so the shard's total has the same bits however the slices are shared out. Slices that come
/// in order need a number of buffers that grows with the logarithm of their number.
class partial_sums {
public:
  struct partial {
    array gradients;
    double loss = 0;
    double weight = 0;
    std::int64_t span = 1;  ///< The leaves under it, counting those past the last slice.
  };

  using add_function = std::function<void(const array& term, const array& total)>;

  /// `allocate` makes a buffer. `add` may only start its work, if additions take effect in order.
  partial_sums(std::function<array()> allocate, add_function add)
      : allocate_{std::move(allocate)}, add_{std::move(add)} {}

  /// Starts a step of `slices` slices in all, and takes back the last step's buffers.
  void start(std::int64_t slices);

  /// After the last step: gives the shared buffers' pages back. Views of them stay valid, and read zeros.
  void release_pages();

  /// A buffer with any contents, to be filled and passed to `add`.
  [[nodiscard]] array take_buffer();

  /// One that no sum uses. It stays free.
  [[nodiscard]] const array& spare_buffer();

  void add(std::int64_t index, partial leaf);

  /// What `add` would do with that buffer: the additions as term and total, and then all sums by first slice.
  struct outlook {
    std::vector<std::pair<array, array>> additions;
    std::map<std::int64_t, partial> sums;
  };
  [[nodiscard]] outlook look_ahead(std::int64_t index, const array& buffer) const;

  /// Says that the additions so far have ended, so that their terms' buffers can serve again.
  void reuse_terms();

  [[nodiscard]] std::int64_t slices() const noexcept { return slices_; }

  /// By first slice.
  [[nodiscard]] const std::map<std::int64_t, partial>& sums() const noexcept { return sums_; }

private:
  std::function<array()> allocate_;
  add_function add_;
  std::int64_t slices_ = 0;
  std::map<std::int64_t, partial> sums_;
  std::vector<array> terms_;
  std::vector<array> spare_;
};

}  // namespace troupe
