#include <troupe/messages/device_name.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

namespace troupe {
namespace {

bool is_letter(char c) {
  return (c >= 'A' && c <= 'Z') || (c >= 'a' && c <= 'z');
}
bool is_digit(char c) {
  return c >= '0' && c <= '9';
}

std::optional<std::string> read_word(std::string_view text) {
  if (text == "*") {
    return std::nullopt;
  }
  const auto allowed = [](char c) { return is_letter(c) || is_digit(c) || c == '_'; };
  if (text.empty() || !is_letter(text[0]) || !std::ranges::all_of(text, allowed)) {
    refuse("'{}' is not a word of letters, digits and underscores that starts with a letter", text);
  }
  return std::string{text};
}

std::optional<int> read_number(std::string_view text) {
  if (text == "*") {
    return std::nullopt;
  }
  if (text.empty() || !std::ranges::all_of(text, is_digit)) {
    refuse("'{}' is not a number", text);
  }
  int number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc{}) {
    refuse("the number {} overflows", text);
  }
  return number;
}

/// What stands before and after the first `separator`. Without one, all of `text` and then `fallback`.
std::pair<std::string_view, std::string_view> split(std::string_view text, char separator,
                                                    std::string_view fallback) {
  const std::size_t position = text.find(separator);
  if (position == std::string_view::npos) {
    return {text, fallback};
  }
  return {text.substr(0, position), text.substr(position + 1)};
}

/// Stores one part in `name`, and returns which of the four it was.
std::string_view read_part(std::string_view part, device_name& name) {
  const auto [key, value] = split(part, ':', "");
  if (key == "job") {
    name.job = read_word(value);
  } else if (key == "replica") {
    name.replica = read_number(value);
  } else if (key == "task") {
    name.task = read_number(value);
  } else if (key == "device") {
    const auto [type, id] = split(value, ':', "*");
    name.type = read_word(type);
    name.id = read_number(id);
  } else if (key == "cpu" || key == "CPU" || key == "gpu" || key == "GPU" || key == "cuda") {
    name.type = key == "cpu" || key == "CPU" ? "CPU" : "GPU";
    name.id = read_number(split(part, ':', "*").second);
    return "device";
  } else {
    refuse("'{}' is not one of job:NAME, replica:N, task:N, device:TYPE:N, cpu:N and gpu:N", part);
  }
  return key;
}

device_name read_name(std::string_view text) {
  device_name name;
  std::set<std::string_view> seen;
  text.remove_prefix(text.starts_with('/') ? 1 : 0);
  while (!text.empty()) {
    const auto [part, rest] = split(text, '/', "");
    if (const std::string_view key = read_part(part, name); !seen.insert(key).second) {
      refuse("the {} is repeated", key);
    }
    text = rest;
  }
  return name;
}

}  // namespace

device_name device_name::parse(std::string_view text) {
  if (constexpr std::size_t longest = 1024; text.size() > longest) {
    refuse("a device name has {} bytes, and the limit is {}", text.size(), longest);
  }
  return explain_failure([&] { return fmt::format("device name '{}'", text); },
                         [&] { return read_name(text); });
}

bool device_name::matches(const device_name& other) const {
  const auto agrees = [](const auto& mine, const auto& theirs) { return !mine || mine == theirs; };
  return agrees(job, other.job) && agrees(replica, other.replica) && agrees(task, other.task) &&
         agrees(type, other.type) && agrees(id, other.id);
}

device_name device_name::merged_with(const device_name& other) const {
  const auto either = [&](const auto& mine, const auto& theirs, std::string_view part) {
    if (mine && theirs && mine != theirs) {
      refuse("cannot merge device names '{}' and '{}': they disagree on the {}", to_string(*this),
             to_string(other), part);
    }
    return mine ? mine : theirs;
  };
  return {either(job, other.job, "job"), either(replica, other.replica, "replica"),
          either(task, other.task, "task"), either(type, other.type, "device type"),
          either(id, other.id, "device id")};
}

std::string to_string(const device_name& name) {
  std::string text;
  if (name.job) {
    text += fmt::format("/job:{}", *name.job);
  }
  if (name.replica) {
    text += fmt::format("/replica:{}", *name.replica);
  }
  if (name.task) {
    text += fmt::format("/task:{}", *name.task);
  }
  if (name.type || name.id) {
    text += fmt::format("/device:{}:{}", name.type.value_or("*"), name.id ? std::to_string(*name.id) : "*");
  }
  return text;
}

}  // namespace troupe
