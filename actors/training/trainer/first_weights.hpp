#pragma once

#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/parameters/placement/catalog.hpp>
#include <troupe/actors/training/training.hpp>

#include <mutex>

namespace troupe {

/// What the shards of a run start from, if this is its first trainer. Any thread may call.
class first_weights {
public:
  /// The parameters' views must last until `forget`.
  first_weights(catalog layout, array_copier carrier, std::vector<parameter> sources);

  /// Whether reading runs the user's code, and so must not hold the loop lock.
  [[nodiscard]] bool is_deferred() const noexcept { return is_deferred_; }

  /// Of those that are not deferred.
  [[nodiscard]] std::uint64_t checksum();

  /// As float32, with zeros in the gaps.
  [[nodiscard]] array read(const range& elements);

  void forget();

private:
  /// Those of a parameter's elements, on the host.
  [[nodiscard]] array values_of(int parameter, const range& part);

  catalog layout_;
  array_copier carrier_;
  bool is_deferred_;
  std::mutex mutex_;
  std::vector<parameter> sources_;
  int last_made_ = -1;  // The next read mostly starts in it.
  array last_values_;
};

}  // namespace troupe
