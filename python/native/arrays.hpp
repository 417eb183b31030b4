#pragma once

// Arrays from and to Python, with no copy.

#include <troupe/messages/array.hpp>
#include <troupe/python/native/interpreter.hpp>
#include <troupe/runtime/node.hpp>

namespace troupe::python {

/// Memory that stays valid while `owner` lives.
struct loan {
  array_view view;
  std::shared_ptr<const void> owner;
  int gpu = 0;  ///< Which one, if it is on a GPU and goes to Python.
};

/// Through the buffer protocol, DLPack or an array interface. None is an empty array.
[[nodiscard]] loan borrow(nb::handle object);

/// These two need no GIL. Python drops an array while kernels that use it may still be queued, so on a GPU
/// the loan's end waits for them.
[[nodiscard]] loan lend(node& home, array_view view, std::shared_ptr<const void> owner);
[[nodiscard]] loan lend(node& home, const array& values);

/// A NumPy array. For bfloat16 and for a GPU's memory, an object with `__dlpack__`.
[[nodiscard]] nb::object to_python(const loan& memory);
/// The same for a new array on the host.
[[nodiscard]] inline nb::object to_numpy(const array& values) {
  return to_python({values.writable(), std::make_shared<array>(values)});
}

}  // namespace troupe::python
