#pragma once

#include <troupe/messages/error.hpp>
#include <troupe/messages/message.hpp>
#include <troupe/messages/schemas/parameters.pb.h>
#include <troupe/runtime/actor.hpp>

#include <map>
#include <vector>

namespace troupe {

/// Sums each column over the rows of all `tallies` in order.
[[nodiscard]] result<proto::Tallied> sum_columns(const std::map<int, message<proto::Tally>>& tallies);

/// The tallies of one evaluation, on the first shard.
class tally_sheet {
public:
  void add(const message<proto::Tally>& tally, const deferred<proto::Tallied>& call);
  /// A step is closed and then sealed, so `number` counts two for each.
  void note_push(int trainer, std::int64_t number) { pushes_[trainer] = std::max(pushes_[trainer], number); }
  /// Fails if one trainer evaluates while another has gone on to its next step.
  [[nodiscard]] result<void> check_in_step() const;
  void answer_if_complete(int trainers);
  /// At the end of a generation.
  void dismiss(const error& cause);

private:
  std::map<int, message<proto::Tally>> tallies_;
  std::vector<deferred<proto::Tallied>> calls_;
  std::map<int, std::int64_t> pushes_;  // The number of each trainer's newest.
};

}  // namespace troupe
