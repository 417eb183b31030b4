#include <troupe/actors/training/director/stall.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <algorithm>
#include <chrono>
#include <map>
#include <string>

namespace troupe {

std::vector<sighting> find_hung(std::span<const sighting> trainers, duration limit) {
  bool is_overdue = false;
  duration longest{};
  duration longest_slice{};
  for (const sighting& one : trainers) {
    if (one.slices > 0 && !one.loop.waits_in().empty()) {
      is_overdue = is_overdue || duration{one.loop.waited_nanoseconds()} >= limit;
      longest = std::max(longest, duration{one.loop.away_nanoseconds()});
      longest_slice = std::max(longest_slice, duration{one.loop.away_nanoseconds()} / one.slices);
    }
  }
  std::vector<sighting> hung;
  std::ranges::copy_if(trainers, std::back_inserter(hung), [&](const sighting& one) {
    return is_overdue && one.loop.is_away() &&
           duration{one.loop.away_nanoseconds()} - std::max(longest, longest_slice * one.slices) >= limit;
  });
  return hung;
}

std::optional<error> find_deadlock(std::span<const sighting> trainers, duration limit) {
  std::map<std::string, std::vector<int>> ranks_in;
  for (const sighting& one : trainers) {
    if (duration{one.loop.waited_nanoseconds()} < limit) {
      return std::nullopt;
    }
    ranks_in[one.loop.waits_in().empty() ? "another run" : one.loop.waits_in()].push_back(one.who.rank());
  }
  if (std::ranges::all_of(trainers, [](const sighting& one) { return one.loop.waits_in().empty(); })) {
    return std::nullopt;
  }
  std::vector<std::string> places;
  for (auto& [activity, ranks] : ranks_in) {
    std::ranges::sort(ranks);
    places.push_back(fmt::format("{} in {}", name_ranks(ranks), activity));
  }
  return make_error(errc::timed_out, "every trainer has waited for {:g} s: {}",
                    std::chrono::duration<double>{limit}.count(), fmt::join(places, "; "));
}

}  // namespace troupe
