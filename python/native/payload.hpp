#pragma once

// The contents of a message between Python and the runtime.

#include <troupe/python/native/arrays.hpp>

#include <string>
#include <vector>

namespace troupe::python {

struct payload {
  std::string type;  ///< Of a Protobuf message, or empty for a pickle.
  std::string data;
  std::vector<array> arrays;
  std::string raised;  ///< The traceback, if the pickle is an exception.
};

/// A value that Python is sending. Its arrays are still Python's memory.
struct outgoing {
  outgoing(const nb::bytes& bytes, const nb::list& given);

  /// Without the GIL or the loop lock. They are gifts if the receiving node shares memory with this one.
  [[nodiscard]] std::vector<array> copy_arrays(node& home, std::uint64_t receiver = 0) const;

  std::string data;
  std::vector<loan> arrays;
};

/// Its type, data, arrays and traceback. Arrays that anyone else can see are copied.
[[nodiscard]] nb::tuple to_python(payload received);

}  // namespace troupe::python
