// A run's slow and hung trainers.

#include <troupe/actors/training/director/run_control.hpp>
#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/node/launcher_calls.hpp>

#include <algorithm>

namespace troupe {
namespace {

/// Between two looks at the trainers' loops.
duration pause_for(duration limit) {
  return std::max<duration>(limit / 8, std::chrono::milliseconds{1});
}

}  // namespace

void run_control::note(const proto::Pace& notice) {
  if (stage_ == stage::training &&
      paces_.note(notice.node(), {duration{notice.slice_nanoseconds()}, duration{notice.step_nanoseconds()}},
                  self_.node().now())) {
    self_.node().log(log_level::info, fmt::format("the trainers' shares of the slices become {}",
                                                  fmt::join(shares(trainers_), ", ")));
    reconsider();
  }
}

duration run_control::time_limit() {
  duration limit = duration::max();
  for (const std::uint64_t node : members_.select(&run_members::entry::trains)) {
    limit = std::min(limit, duration{members_.find(node)->enrolment.timeout_nanoseconds()});
  }
  return limit;
}

void run_control::keep_watch() {
  stop_watching_();
  const duration limit = time_limit();
  stop_watching_ = self_.heartbeat(pause_for(limit), [this, limit] {
    look_for_stall(limit);
    keep_watch();
  });
}

void run_control::look_for_stall(duration limit) {
  const auto seen = std::make_shared<std::vector<sighting>>();
  std::vector<std::pair<std::uint64_t, future<void>>> answers;
  for (const std::uint64_t node : members_.in_role(role::active)) {
    const sighting known{members_.find(node)->enrolment.member(), dealer_.count_of(node)};
    const auto take = [this, seen, known, node](const result<message<proto::Presence>>& answer) {
      const time_point now = self_.node().now();
      const auto open = calls_.find(node);
      if (open == calls_.end()) {
        return;
      }
      proto::Presence& loop = seen->emplace_back(known).loop;
      if (answer || answer.failure().code() != errc::timed_out) {
        loop = answer.value().body;
        open->second.seen_at = now;
      } else {  // A handler holds up its whole node.
        loop.set_is_away(true);
        loop.set_away_nanoseconds((now - std::max(open->second.seen_at, released_at_)).count());
      }
    };
    answers.emplace_back(node, call_async(self_, trainer_on(node), message<proto::AskPresence>{})
                                   .within(pause_for(limit))
                                   .then_result(self_, take));
  }
  control_.then_all(std::move(answers), [this, seen, limit] { end_stall(*seen, limit); });
}

void run_control::end_stall(const std::vector<sighting>& trainers, duration limit) {
  for (const sighting& hung : find_hung(trainers, limit)) {
    const std::string reason = fmt::format("its loop has hung, and kept the others waiting for {:g} s",
                                           std::chrono::duration<double>{limit}.count());
    self_.node().log(log_level::warning, fmt::format("dropping {}: {}", to_string(hung.who), reason));
    report_hung(self_, hung.who, reason);
  }
  // Trainers may wait for their director, as for a save or for newcomers, for any length of time.
  if (phase_ == phase::idle && control_.is_loaded() && !gathered() &&
      self_.node().now() - released_at_ >= limit) {
    if (const std::optional<error> deadlock = find_deadlock(trainers, limit)) {
      end(*deadlock);
    }
  }
}

}  // namespace troupe
