#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/membership/roster.hpp>

#include <algorithm>
#include <utility>

namespace troupe {

error describe(const proto::Departure& departure) {
  const std::string who = to_string(departure.member());
  return departure.left() ? make_error(errc::lost_peer, "{} has left the job", who)
                          : make_error(errc::lost_peer, "{} was lost: {}", who, departure.reason());
}

void roster::restore(const proto::JobRecord& record) {
  formed_ = true;
  ranks_ = record.hosts().ranks();
  departures_.assign(record.departures().begin(), record.departures().end());
  for (const proto::Member& member : record.members()) {
    if (member.rank() >= 0) {
      members_.emplace(member.rank(), member);
    }
  }
}

const proto::Member* roster::find(std::uint64_t node) const {
  const auto found = std::ranges::find(members_, node, [](const auto& entry) { return entry.second.node(); });
  return found == members_.end() ? nullptr : &found->second;
}

proto::Roster roster::snapshot() const {
  proto::Roster all;
  all.set_formed_before(formed_);
  all.set_barriers(gatherings_ended_);
  all.mutable_departures()->Add(departures_.begin(), departures_.end());
  for (const auto& [rank, member] : members_) {
    *all.add_members() = member;
  }
  return all;
}

void roster::join(const proto::Join& request, responder<proto::Roster> respond) {
  const int rank = request.member().rank();
  if (redirection_) {
    respond(*redirection_);
  } else if (rank < 0 || rank >= ranks_ || (rank < size_ && request.size() != size_)) {
    respond(make_error(errc::invalid_argument, "rank {} of {} cannot join a job of {}", rank, request.size(),
                       size_));
  } else if (ended_early_.erase({rank, request.member().pid()}) > 0) {
    // Its request has outlasted it, and must not take the rank from its replacement.
    respond(error{errc::lost_peer, "its launcher has given this process up"});
  } else if (const auto [holder, added] = members_.emplace(rank, request.member()); !added) {
    respond(make_error(errc::invalid_argument, "duplicate rank: {} is in the job already",
                       to_string(holder->second)));
  } else if (formed_) {
    respond(snapshot());
  } else {
    joining_.push_back(std::move(respond));
    form_if_complete();
  }
}

bool roster::redirect(const std::string& address) {
  if (!formed_ || redirection_) {
    formed_ = true;
    members_.clear();
    redirection_.emplace().set_moved_to(address);
    std::ranges::for_each(std::exchange(joining_, {}),
                          [this](const auto& waiting) { waiting(*redirection_); });
  }
  return redirection_.has_value();
}

void roster::form_if_complete() {
  if (std::cmp_less(members_.size() + departures_.size(), size_)) {
    return;
  }
  proto::Roster all = snapshot();
  for (int rank = 0; rank < size_; ++rank) {
    if (members_.contains(rank)) {
      continue;
    }
    const auto gone =
        std::ranges::find(departures_, rank, [](const auto& entry) { return entry.member().rank(); });
    if (gone == departures_.end()) {
      return;
    }
    *all.add_absent() = *gone;
  }
  formed_ = true;
  for (const auto& waiting : std::exchange(joining_, {})) {
    waiting(all);
  }
}

std::optional<proto::Departure> roster::depart(const proto::Departure& report) {
  if (report.reporter() != head_ && find(report.reporter()) == nullptr) {
    return std::nullopt;
  }
  const proto::Member* member = find(report.member().node());
  // A launcher reports the processes that end. It knows their pids and no node ids, and one may not have
  // joined yet.
  const bool from_launcher = report.member().node() == 0;
  const auto holder = members_.find(report.member().rank());
  if (from_launcher && holder != members_.end() && holder->second.pid() == report.member().pid()) {
    member = &holder->second;
  }
  const bool is_known = std::ranges::any_of(departures_, [&](const proto::Departure& gone) {
    return gone.member().rank() == report.member().rank() && gone.member().pid() == report.member().pid();
  });
  if (from_launcher && member == nullptr && !is_known) {
    ended_early_.emplace(report.member().rank(), report.member().pid());
    member = !formed_ && holder == members_.end() ? &report.member() : nullptr;
  }
  if (member == nullptr) {
    return std::nullopt;
  }
  proto::Departure departure = report;
  *departure.mutable_member() = *member;
  const int rank = member->rank();
  members_.erase(rank);
  departures_.push_back(departure);
  for (auto& [key, waiting] : gatherings_) {
    if (const auto own = waiting.arrivals.extract(rank)) {
      own.mapped().respond(describe(departure));
    }
  }
  std::erase_if(gatherings_, [this](const auto& entry) { return settle(entry.second); });
  if (!formed_) {
    form_if_complete();
  }
  return departure;
}

proto::Departure roster::arbitrate(proto::Departure report, time_point now, duration memory) {
  const proto::Member* accuser = find(report.reporter());
  const proto::Member* accused = find(report.member().node());
  if (!report.silent() || accuser == nullptr || accused == nullptr || accuser->node() == head_) {
    return report;
  }
  std::erase_if(accusations_, [&](const auto& entry) { return now - entry.second > memory; });
  if (accusations_.contains({place_of(*accused), place_of(*accuser)})) {
    report.set_reporter(accused->node());
    *report.mutable_member() = *accuser;
  } else {
    accusations_[{place_of(*accuser), place_of(*accused)}] = now;
  }
  return report;
}

void roster::gather(const proto::Gather& request, responder<proto::Gathered> respond) {
  const proto::Member* member = find(request.node());
  if (member == nullptr) {
    respond(error{errc::lost_peer, "this node is not in the job"});
    return;
  }
  if (request.has_number() && request.number() < gatherings_ended_) {
    respond(proto::Gathered{});
    return;
  }
  gathering& waiting = gatherings_.try_emplace(request.key(), request.survivors()).first->second;
  if (waiting.arrivals.contains(member->rank())) {
    respond(
        make_error(errc::invalid_state, "rank {} is waiting at '{}' already", member->rank(), request.key()));
    return;
  }
  waiting.arrivals.emplace(member->rank(), arrival{request.value(), std::move(respond)});
  if (settle(waiting)) {
    gatherings_.erase(request.key());
  }
}

bool roster::settle(const gathering& waiting) {
  result<proto::Gathered> outcome = proto::Gathered{};
  const auto vacancy = std::ranges::find_if(
      departures_, [this](const proto::Departure& gone) { return !members_.contains(gone.member().rank()); });
  if (!waiting.survivors && vacancy != departures_.end()) {
    outcome = describe(*vacancy);
  } else if (waiting.arrivals.size() < members_.size()) {
    return false;
  } else {
    gatherings_ended_ += waiting.arrivals.empty() ? 0 : 1;
    for (int rank = 0; rank < size_; ++rank) {
      const auto found = waiting.arrivals.find(rank);
      outcome.value().add_values(found != waiting.arrivals.end() ? found->second.value : std::string{});
    }
  }
  for (const auto& [rank, arrived] : waiting.arrivals) {
    arrived.respond(outcome);
  }
  return true;
}

result<void> roster::check_present(int rank) const {
  if (members_.contains(rank)) {
    return {};
  }
  const auto gone =
      std::ranges::find(departures_, rank, [](const auto& entry) { return entry.member().rank(); });
  return gone != departures_.end()
             ? describe(*gone)
             : make_error(errc::not_found, "rank {} is not in this job of {}", rank, size_);
}

std::vector<int> roster::missing() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (const result<void> present = check_present(rank);
        !present && present.failure().code() == errc::not_found) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

void roster::recovered(int rank) {
  for (proto::Departure& departure : departures_) {
    departure.set_recovered(departure.recovered() || departure.member().rank() == rank);
  }
}

}  // namespace troupe
