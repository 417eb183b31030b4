#include <troupe/actors/training/director/run_members.hpp>
#include <troupe/actors/training/loop/plan.hpp>
#include <troupe/messages/device_name.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/membership/member.hpp>

#include <algorithm>

namespace troupe {

void run_members::check(const proto::Enrol& enrolment) const {
  if (settled_ && enrolment.has_trainer()) {
    check_same(first()->plan(), first()->member().rank(), enrolment.plan(), enrolment.member().rank());
  }
}

void run_members::add(const proto::Enrol& enrolment) {
  check(enrolment);
  const int rank = enrolment.member().rank();
  if (!settled_) {
    early_roles_.emplace(rank, enrolment.has_trainer());
    if (enrolment.has_trainer()) {
      early_trainers_.emplace(rank, enrolment);
    }
  }
  entries_.emplace(enrolment.member().node(), entry{enrolment});
}

run_members::entry* run_members::find(std::uint64_t node) {
  const auto found = entries_.find(node);
  return found == entries_.end() ? nullptr : &found->second;
}

void run_members::retire_leavers() {
  for (auto& [node, member] : entries_) {
    member.part = member.has_slices() && !member.stays() ? role::retired : member.part;
  }
}

int run_members::count_trainers(bool leaving) const {
  return static_cast<int>(std::ranges::count_if(entries_, [leaving](const auto& other) {
    return other.second.trains() && other.second.stays() != leaving;
  }));
}

bool run_members::all_leaving() const {
  return !entries_.empty() &&
         std::ranges::all_of(entries_, [](const auto& other) { return !other.second.stays(); });
}

std::vector<std::uint64_t> run_members::select(const std::function<bool(const entry&)>& is_wanted) const {
  std::vector<std::uint64_t> nodes;
  for (const auto& [node, other] : entries_) {
    if (is_wanted(other)) {
      nodes.push_back(node);
    }
  }
  std::ranges::stable_sort(nodes, {}, [this](std::uint64_t node) { return entries_.at(node).rank(); });
  return nodes;
}

std::map<std::uint64_t, error> run_members::settle() {
  const auto& [first_rank, model] = *early_trainers_.begin();
  std::map<std::uint64_t, error> misfits;
  for (const auto& [node, other] : entries_) {
    try {
      if (other.trains()) {
        check_same(model.plan(), first_rank, other.enrolment.plan(), other.rank());
      }
    } catch (const error& difference) {
      if (other.rank() < size_) {
        throw;
      }
      misfits.emplace(node, difference);
    }
  }
  settled_ = true;
  return misfits;
}

int run_members::planned_trainers() const {
  int trainers = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const auto trains = early_roles_.find(rank);
    if (trains == early_roles_.end()) {
      fail(errc::lost_peer,
           "rank {} has gone before the run started, and the number of slices depends on whether it trains; "
           "set 'slices'",
           rank);
    }
    trainers += trains->second ? 1 : 0;
  }
  return std::max({trainers, first()->plan().min_trainers(), 1});
}

const proto::ActorAddress& run_members::source_of_first_weights() const {
  const auto is_like_first = [this](const proto::Enrol& other) {
    return other.has_trainer() && other.first_weights() == first()->first_weights();
  };
  // A lower rank that never came may have been the first trainer.
  const bool first_is_known =
      std::distance(early_roles_.begin(), early_roles_.find(first()->member().rank())) >=
      std::min(first()->member().rank(), size_);
  const auto source = std::ranges::find_if(entries_, [&](const auto& other) {
    return other.second.has_slices() && !other.second.has_started && is_like_first(other.second.enrolment);
  });
  if (source == entries_.end() ||
      (!first_is_known && !std::ranges::all_of(early_trainers_, [&](const auto& other) {
        return is_like_first(other.second);
      }))) {
    fail(errc::lost_peer,
         "the first trainer has gone before the run started, and the others have other first weights; give "
         "all the same");
  }
  return source->second.enrolment.trainer();
}

bool run_members::trainers_stand_in() const {
  return !select([](const entry& one) { return !one.trains() && one.stays() && one.is_vetted; }).empty();
}

void run_members::name_devices(proto::Service& service) const {
  service.clear_own_devices();
  device_name common = device_name::parse(first()->setup().device());
  for (const auto& [node, other] : entries_) {
    if (other.trains()) {
      (*service.mutable_own_devices())[node] = other.enrolment.setup().own_device();
      if (device_name::parse(other.enrolment.setup().device()).id != common.id) {
        common.id.reset();
      }
    }
  }
  service.set_device(to_string(common));
}

void run_members::name_hosts(proto::Service& service, std::span<const std::uint64_t> trainers) const {
  std::map<std::string, proto::Service::Host> hosts;
  for (const auto& [node, other] : entries_) {
    proto::Service::Host& host = hosts[place_of(other.enrolment.member())];
    host.add_nodes(node);
    host.set_trainers(host.trainers() + static_cast<int>(std::ranges::count(trainers, node)));
  }
  service.clear_shared_hosts();
  for (auto& [name, host] : hosts) {
    if (hosts.size() > 1 && host.nodes_size() > 1) {
      *service.add_shared_hosts() = std::move(host);
    }
  }
}

void run_members::move_on(entry& member, std::optional<std::pair<std::int64_t, std::int64_t>> next) {
  if (const auto passed = std::exchange(member.at, next)) {
    losses_.erase(*passed);
  }
}

error run_members::blame(const entry& lost, const error& cause) {
  if (!lost.at) {
    return cause;
  }
  const auto [step, slice] = *lost.at;
  if (++losses_[*lost.at] == fatal_losses) {
    poison_ = make_error(errc::lost_peer, "slice {} of step {} kills every process that takes it; last, {}",
                         slice, step, cause.what());
  }
  return make_error(cause.code(), "{}, while it computed slice {} of step {}", cause.what(), slice, step);
}

}  // namespace troupe
