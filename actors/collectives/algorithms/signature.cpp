#include <troupe/actors/collectives/algorithms/signature.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

namespace troupe {

std::string to_string(const signature& call) {
  using enum collective;
  constexpr std::array<std::string_view, 12> names{
      "barrier", "allreduce", "reduce",     "reduce_scatter", "broadcast",   "scatter",
      "gather",  "allgather", "allgatherv", "all_to_all",     "all_to_allv", "transfer"};
  std::string text{names.at(static_cast<std::size_t>(call.kind))};
  if (call.refused || call.kind == barrier) {
    return call.refused ? text + " with bad arguments" : text;
  }
  if (call.reduces()) {
    text += fmt::format(" ({})", detail::reduce_op_names.at(static_cast<std::size_t>(call.op)));
  }
  const bool whole =
      call.kind == allreduce || call.kind == reduce || call.kind == broadcast || call.kind == transfer;
  text += call.declared_lengths(1) > 0
              ? fmt::format(" of {}", to_string(call.type))
              : fmt::format(" of {} {}{}", call.count, to_string(call.type), whole ? "" : " a part");
  const bool rooted =
      call.kind == reduce || call.kind == broadcast || call.kind == scatter || call.kind == gather;
  return rooted ? fmt::format("{} with root {}", text, call.root) : text;
}

std::string describe_disagreement(std::span<const signature> calls, std::span<const int> job_ranks) {
  std::vector<std::string> camps;
  for (auto call = calls.begin(); call != calls.end(); ++call) {
    if (std::find(calls.begin(), call, *call) != call) {
      continue;
    }
    std::vector<int> callers;
    for (std::size_t i = 0; i < calls.size(); ++i) {
      if (calls[i] == *call) {
        callers.push_back(job_ranks[i]);
      }
    }
    std::ranges::sort(callers);
    camps.push_back(fmt::format("{} called {}", name_ranks(callers), to_string(*call)));
  }
  return fmt::format("the ranks disagree: {}", fmt::join(camps, "; "));
}

}  // namespace troupe
