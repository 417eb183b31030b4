#include <troupe/runtime/watch/diagnosis.hpp>

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace troupe {
namespace {

struct attendee {
  int rank;
  std::int64_t reached;
};

void find_waits(proto::JobStatus& job) {
  std::map<std::string, std::vector<attendee>> meetings;
  std::set<int> silent;  // They may be behind at any meeting.
  for (const proto::NodeStatus& node : job.nodes()) {
    for (const proto::NodeStatus::Meeting& meeting : node.meetings()) {
      meetings[meeting.key()].push_back({node.member().rank(), meeting.reached()});
    }
    if (!node.answered()) {
      silent.insert(node.member().rank());
    }
  }
  for (proto::NodeStatus& node : *job.mutable_nodes()) {
    std::set<int> awaited;
    const auto waiting = std::ranges::find_if(
        node.meetings(), [](const auto& meeting) { return !meeting.activity().empty(); });
    if (waiting != node.meetings().end()) {
      node.set_waits_in(waiting->activity());
      awaited = silent;
      for (const attendee& other : meetings[waiting->key()]) {
        if (other.reached < waiting->needed()) {
          awaited.insert(other.rank);
        }
      }
    }
    if (awaited.empty() && !node.calls().empty()) {
      node.set_waits_in(node.calls(0).activity());
      for (const proto::NodeStatus::Call& call : node.calls()) {
        if (call.rank() >= 0) {
          awaited.insert(call.rank());
        }
      }
    }
    node.mutable_waits_for()->Add(awaited.begin(), awaited.end());
    node.clear_meetings();
    node.clear_calls();
  }
}

/// One that is silent, else the trainer that computes longest, else the one that most others wait for.
void find_slowest(proto::JobStatus& job) {
  std::map<int, int> waiters;
  for (const proto::NodeStatus& node : job.nodes()) {
    std::ranges::for_each(node.waits_for(), [&](int rank) { ++waiters[rank]; });
  }
  const auto delay = [&](const proto::NodeStatus& node) {
    return std::tuple{!node.answered(), node.training().compute_seconds_per_step(),
                      node.waits_for().empty() ? waiters[node.member().rank()] : 0};
  };
  const auto slowest = std::ranges::max_element(job.nodes(), {}, delay);
  if (slowest != job.nodes().end() && delay(*slowest) > std::tuple{false, 0.0, 0}) {
    job.set_slowest_rank(slowest->member().rank());
  }
}

}  // namespace

void diagnose(proto::JobStatus& job) {
  find_waits(job);
  find_slowest(job);
  for (const proto::NodeStatus& node : job.nodes()) {
    job.set_refused_connections(job.refused_connections() + node.refused_connections());
    if (node.has_training()) {
      job.set_step(job.has_step() ? std::min(job.step(), node.training().step()) : node.training().step());
      job.set_total_steps(node.training().total_steps());
      job.set_samples_per_second(job.samples_per_second() + node.training().samples_per_second());
    }
  }
}

}  // namespace troupe
