#include <troupe/messages/text/spelling.hpp>

#include <fmt/format.h>
#include <google/protobuf/stubs/common.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <numeric>
#include <utility>

namespace troupe {
namespace {

bool same_letter(unsigned char left, unsigned char right) {
  return std::tolower(left) == std::tolower(right);
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (same_letter(letter, to[j - 1]) ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string suggest(std::string_view word, const std::vector<std::string>& known) {
  if (known.empty()) {
    return {};
  }
  const auto distance = [&](const std::string& other) { return edit_distance(word, other); };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  if (distance(*nearest) <= std::max(word.size(), nearest->size()) / 2) {
    return fmt::format("; did you mean '{}'?", *nearest);
  }
  return fmt::format("; expected one of: {}", fmt::join(known, ", "));
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto first = static_cast<unsigned char>(text.front());
    std::string_view letter = text.substr(0, std::max(std::countl_one(first), 1));
    const bool is_control = letter < " " || (letter >= "\x7f" && letter < "\xc2\xa0");
    if (is_control || !google::protobuf::internal::IsStructurallyValidUTF8(letter.data(),
                                                                           static_cast<int>(letter.size()))) {
      letter = letter.substr(0, 1);
      shown += fmt::format("\\x{:02x}", first);
    } else {
      shown += letter;
    }
    text.remove_prefix(letter.size());
  }
  return shown;
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string name_ranks(std::span<const int> ranks) {
  std::vector<std::string> runs;
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    last = last - first < 2 ? first : last;
    runs.push_back(last == first ? std::to_string(ranks[first])
                                 : fmt::format("{} to {}", ranks[first], ranks[last]));
    first = last + 1;
  }
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(runs, ", "));
}

}  // namespace troupe
