#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>

namespace troupe {

/// A full or partial name of a device, such as `/job:troupe/replica:0/task:2/device:GPU:1`. A part that is
/// absent matches anything. In a Troupe job, `task` is the node's rank.
struct device_name {
  std::optional<std::string> job;
  std::optional<int> replica;
  std::optional<int> task;
  std::optional<std::string> type;
  std::optional<int> id;

  /// Parts may be left out, be `*`, or come in any order. `cpu`, `/cpu:0`, `gpu:1` and `cuda:1` are short
  /// for `/device:CPU` and so on. Throws on anything else.
  [[nodiscard]] static device_name parse(std::string_view text);

  /// Whether `other` has every part that this name has, with the same value.
  [[nodiscard]] bool matches(const device_name& other) const;

  /// The parts of both names. Throws if they disagree.
  [[nodiscard]] device_name merged_with(const device_name& other) const;

  [[nodiscard]] bool is_full() const { return job && replica && task && type && id; }

  auto operator<=>(const device_name&) const = default;
};

/// The parts that are present, in the usual order. `parse` reads it back.
[[nodiscard]] std::string to_string(const device_name& name);

}  // namespace troupe
