#include <troupe/actors/parameters/shard/step_table.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

void step_table::resume(std::int64_t steps, int trainers, std::span<const int> owned, bool keeps_sums) {
  steps_ = steps;
  trainers_ = unsealed_ = trainers;
  // A trainer that had closed the step may be waiting in another run by now, for one that had not.
  unclosed_ = keeps_sums ? 0 : trainers;
  owned_.assign(owned.begin(), owned.end());
  unsummed_.clear();
  unacknowledged_.clear();
  if (!keeps_sums) {
    sums_.clear();
    for (const int piece : owned) {
      unsummed_.emplace(piece, trainers);
      unacknowledged_.insert(piece);
    }
  }
}

void step_table::check_number(std::int64_t number) const {
  if (number != steps_ + 1) {
    refuse("a push for step {} has come to a shard that commits step {}", number - 1, steps_);
  }
}

std::vector<int> step_table::take_complete() {
  std::vector<int> complete;
  std::erase_if(unsummed_, [&](const auto& entry) {
    if (entry.second == 0) {
      complete.push_back(entry.first);
    }
    return entry.second == 0;
  });
  return complete;
}

}  // namespace troupe
