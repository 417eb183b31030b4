#include <troupe/runtime/membership/reunion.hpp>

#include <algorithm>
#include <utility>

namespace troupe {

reunion::reunion(const proto::JobRecord& record) : has_ended_{false} {
  for (const proto::Member& member : record.members()) {
    if (member.rank() >= 0) {  // A launcher has nothing to tell.
      awaited_.insert(member.node());
    }
  }
}

void reunion::arrive(std::uint64_t node, const proto::Recollection& told) {
  if (awaited_.erase(node) > 0) {
    told_.emplace(node, told);
  }
}

void reunion::then(std::function<void()> work) {
  has_ended_ ? work() : static_cast<void>(waiters_.emplace_back(std::move(work)));
}

void reunion::end_if_complete(
    const std::function<void(const std::map<std::uint64_t, proto::Recollection>&)>& take) {
  if (awaited_.empty() && !std::exchange(has_ended_, true)) {
    take(std::exchange(told_, {}));
    std::ranges::for_each(std::exchange(waiters_, {}), [](const auto& work) { work(); });
  }
}

std::vector<proto::Publish> restore_names(name_book& names, const roster& members,
                                          const std::map<std::uint64_t, proto::Recollection>& told) {
  std::vector<proto::Publish> restored;
  std::vector<proto::Publish> orphans;
  for (const auto& [node, recollection] : told) {
    for (const proto::Publish& entry : recollection.names()) {
      if (members.find(entry.owner()) == nullptr) {
        orphans.push_back(entry);
      } else if (entry.owner() == node && names.publish(entry)) {
        restored.push_back(entry);
      }
    }
  }
  for (proto::Publish& entry : orphans) {
    const auto gone = std::ranges::find(members.departures(), entry.owner(),
                                        [](const proto::Departure& one) { return one.member().node(); });
    if (gone != members.departures().end() && !names.has_had(entry.name())) {
      if (!entry.has_ended() && !entry.outlives_owner()) {
        *entry.mutable_ended() = to_proto(describe(*gone));
      }
      names.publish(entry).value();
      restored.push_back(entry);
    }
  }
  return restored;
}

}  // namespace troupe
