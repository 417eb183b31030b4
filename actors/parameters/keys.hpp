#pragma once

#include <troupe/messages/array.hpp>

#include <concepts>
#include <cstdint>
#include <span>
#include <string>

namespace troupe {

/// A table's keys: a view of unsigned or of signed 64-bit integers. Those with the same bits are the same
/// key. A table that has been given signed ones lists and exports its keys as such.
class key_span : public std::span<const std::uint64_t> {
public:
  using span::span;
  key_span(span keys) : span{keys} {}

  template <class Keys>
    requires std::convertible_to<const Keys&, std::span<const std::int64_t>>
  key_span(const Keys& keys)
      : span{reinterpret_cast<const std::uint64_t*>(std::data(keys)), std::size(keys)}, is_signed_{true} {}

  /// Throws unless the view is contiguous, and of int64 or uint64.
  [[nodiscard]] static key_span of(const array_view& keys) {
    return keys.type() == troupe::element_type::int64 ? key_span{keys.values<const std::int64_t>()}
                                                      : key_span{keys.values<const std::uint64_t>()};
  }

  [[nodiscard]] bool is_signed() const noexcept { return is_signed_; }

private:
  bool is_signed_ = false;
};

/// The rows that are wanted from one table.
struct row_request {
  std::string table;
  key_span keys;
};

}  // namespace troupe
