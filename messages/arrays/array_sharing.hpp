#pragma once

#include <troupe/messages/array.hpp>

namespace troupe {

/// The two ways in which an array travels. By default it is frozen. A lent array is not: the receiver uses
/// the sender's memory in place until it replies, and the sender keeps off it until then. A lane that
/// cannot share that memory delivers a frozen copy instead. runtime/os/segment.hpp says what becomes of a
/// loan that is never answered.
struct array_sharing {
  [[nodiscard]] static array lend(array memory) {
    memory.lent_ = true;
    return memory;
  }

  [[nodiscard]] static bool is_lent(const array& memory) noexcept { return memory.lent_; }

  /// Forbids writing through this array and all that share its memory, unless it is lent.
  static void freeze(const array& memory) noexcept;

  /// The same memory, writable again. Only for a caller who knows that nobody else can see it.
  [[nodiscard]] static array thaw(const array& memory);

  /// A writable array with those values: the same memory if no other array shares it, and else a copy.
  [[nodiscard]] static array make_own(array memory);

  [[nodiscard]] static bool is_writable(const array& memory) noexcept;
};

}  // namespace troupe
