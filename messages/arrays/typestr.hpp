#pragma once

// NumPy's spelling of element types, such as "<f4", which the array interface and NPY files share.

#include <troupe/messages/element_type.hpp>

#include <string>
#include <string_view>

namespace troupe {

struct stored_type {
  element_type type;
  bool big_endian;
};

[[nodiscard]] stored_type parse_typestr(std::string_view text);
[[nodiscard]] std::string to_typestr(element_type type);

}  // namespace troupe
