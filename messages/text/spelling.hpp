#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// The end of a message about an unknown `word`: "; did you mean 'x'?" when a known word is close, and
/// otherwise the list of known words.
[[nodiscard]] std::string suggest(std::string_view word, const std::vector<std::string>& known);

/// `text` with `\xNN` for each byte of a control character, and each that is not UTF-8. So a name can neither
/// steer a terminal nor forge a line.
[[nodiscard]] std::string printable(std::string_view text);

/// Such as "1 host", or "2 hosts".
[[nodiscard]] std::string counted(std::int64_t count, std::string_view noun);

/// Such as "rank 3", or "ranks 0, 2, 5 to 9". `ranks` rise.
[[nodiscard]] std::string name_ranks(std::span<const int> ranks);

}  // namespace troupe
