#include <troupe/kernels/arithmetic/sum_tree.hpp>
#include <troupe/messages/text/fail.hpp>

#include <numeric>

namespace troupe {
namespace {

std::vector<std::int64_t> count_up(std::size_t count) {
  std::vector<std::int64_t> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

}  // namespace

sum_tree::sum_tree(std::size_t count) : sum_tree{count_up(count)} {}

sum_tree::sum_tree(std::span<const std::int64_t> positions) : merges_(positions.size()) {
  cursor walked;
  for (std::size_t input = 0; input < positions.size(); ++input) {
    const bool last = input + 1 == positions.size();
    if (positions[input] < 0 || (!last && positions[input] >= positions[input + 1])) {
      refuse("positions must rise from 0 or more: [{}]", fmt::join(positions, ", "));
    }
    walked.take(positions[input], last ? std::nullopt : std::optional{positions[input + 1]},
                [&](std::size_t) { ++merges_[input]; });
  }
}

double sum_tree::sum(std::span<const double> values) const {
  std::array<double, max_depth> stack{};
  walk([&](std::size_t input, std::size_t depth) { stack[depth] = values[input]; },
       [&](std::size_t depth, bool) { stack[depth] += stack[depth + 1]; });
  return stack[0];
}

}  // namespace troupe
