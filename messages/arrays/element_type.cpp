#include <troupe/messages/arrays/typestr.hpp>
#include <troupe/messages/element_type.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <algorithm>
#include <array>
#include <bit>

namespace troupe {
namespace {

constexpr std::array<std::string_view, detail::element_type_count> names{
    "int8",   "int16",  "int32",   "int64",    "uint8",   "uint16",
    "uint32", "uint64", "float16", "bfloat16", "float32", "float64"};

// NumPy has no code for bfloat16.
constexpr std::array<std::string_view, detail::element_type_count> numpy_codes{
    "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "", "f4", "f8"};

static_assert(std::endian::native == std::endian::little, "Troupe's wire and file formats are little-endian");

}  // namespace

std::string_view to_string(element_type type) {
  return names.at(static_cast<std::size_t>(type));
}

element_type parse_element_type(std::string_view name) {
  const auto* found = std::ranges::find(names, name);
  if (found == names.end()) {
    refuse("unknown element type '{}'{}", name, suggest(name, {names.begin(), names.end()}));
  }
  return static_cast<element_type>(found - names.begin());
}

stored_type parse_typestr(std::string_view text) {
  if (text.size() == 3 && std::string_view{"<>|="}.find(text[0]) != std::string_view::npos) {
    if (const auto* found = std::ranges::find(numpy_codes, text.substr(1)); found != numpy_codes.end()) {
      const auto type = static_cast<element_type>(found - numpy_codes.begin());
      return {.type = type, .big_endian = text[0] == '>' && size_of(type) > 1};
    }
  }
  refuse("typestr '{}' is not an integer of 8 to 64 bits or a float of 16 to 64 bits", text);
}

std::string to_typestr(element_type type) {
  const std::string_view code = numpy_codes.at(static_cast<std::size_t>(type));
  if (code.empty()) {
    refuse("{} has no typestr; use DLPack", to_string(type));
  }
  return fmt::format("{}{}", size_of(type) == 1 ? '|' : '<', code);
}

}  // namespace troupe
