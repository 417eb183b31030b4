#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/json.hpp>

#include <limits>

namespace troupe {

void check_json_limits(std::string_view text) {
  if (std::ssize(text) > max_json_bytes) {
    refuse("its JSON has {} bytes, and the limit is {}", text.size(), max_json_bytes);
  }
  int depth = 0;
  std::int64_t values = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char next = text[i];
    if (next == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += next == '\\' ? 1 : 0;
    } else if (next == '[' || next == '{' || next == ',') {
      depth += next == ',' ? 0 : 1;
      if (depth > max_json_depth) {
        refuse("its JSON nests deeper than {}", max_json_depth);
      }
      if (++values > max_json_values) {
        refuse("its JSON has more than {} values", max_json_values);
      }
    } else if (next == ']' || next == '}') {
      --depth;
    }
  }
}

nlohmann::json parse_json_object(std::string_view text) {
  check_json_limits(text);
  nlohmann::json parsed = nlohmann::json::parse(text, nullptr, false);
  if (!parsed.is_object()) {
    refuse("not a JSON object");
  }
  return parsed;
}

std::int64_t read_integer(const nlohmann::json& value, std::string_view key) {
  if (!value.is_number_integer() ||
      (value.is_number_unsigned() && value.get<std::uint64_t>() > std::numeric_limits<std::int64_t>::max())) {
    refuse("'{}' must hold integers of at most 64 bits", key);
  }
  return value.get<std::int64_t>();
}

extents read_integers(const nlohmann::json& list, std::string_view key) {
  if (!list.is_array()) {
    refuse("'{}' must be a list", key);
  }
  extents values;
  for (const nlohmann::json& value : list) {
    values.push_back(read_integer(value, key));
  }
  return values;
}

}  // namespace troupe
