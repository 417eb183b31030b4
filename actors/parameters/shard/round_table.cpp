#include <troupe/actors/parameters/shard/round_table.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <limits>
#include <utility>

namespace troupe {

void round_table::add(held_request arrived) {
  const proto::Exchange& body = arrived.content->body;
  if (body.trainer() == -1 && !body.has_push()) {
    onlookers_.push_back(std::move(arrived));
    return;
  }
  if (body.trainer() < 0 || body.trainer() >= std::ssize(trainers_)) {
    refuse("there is no trainer {} among {}", body.trainer(), trainers_.size());
  }
  seat& own = trainers_[body.trainer()];
  const std::int64_t id = body.push().id();
  stage first = stage::answerable;
  if (id > own.last_push) {
    if (own.leaving) {
      fail(errc::invalid_state, "trainer {} has left", body.trainer());
    }
    own.pushes[own.last_push = id] = {};
    ++own.unmade;
    first = voting_ ? stage::waiting : stage::decided;
  }
  own.queue.push_back({std::move(arrived), first, ++arrivals_});
}

void round_table::leave(int trainer, bool lost) {
  if (trainer >= 0 && trainer < std::ssize(trainers_)) {
    trainers_[trainer].leaving = true;
    trainers_[trainer].lost = lost;
    drop_if_orphaned(trainer);
  }
}

void round_table::admit(int trainer) {
  if (trainer >= std::ssize(trainers_)) {
    refuse("there is no trainer {} among {}", trainer, trainers_.size());
  }
  seat& own = trainers_[trainer];
  if (own.leaving && mode_ != consistency::async()) {
    fail(errc::invalid_state, "trainer {} has left, and only under async can it come back", trainer);
  }
  own.leaving = own.lost = false;
}

bool round_table::all_leaving() const {
  return std::ranges::all_of(trainers_, &seat::leaving);
}

bool round_table::all_have_left() const {
  return std::ranges::all_of(trainers_, &seat::has_left);
}

std::vector<held_request> round_table::take_answerable() {
  std::int64_t slowest = std::numeric_limits<std::int64_t>::max();
  for (const seat& other : trainers_) {
    slowest = other.has_left() ? slowest : std::min(slowest, other.made);
  }
  std::vector<held_request> taken = std::exchange(onlookers_, {});
  for (seat& own : trainers_) {
    if (!own.is_at(stage::answerable) && !own.is_at(stage::over)) {
      continue;
    }
    held_request& next = own.queue.front().held;
    const proto::Push& push = next.content->body.push();
    if (own.is_at(stage::over) && next.outcome && own.made - slowest > (push.meet() ? 0 : mode_.lag())) {
      continue;
    }
    if (own.is_at(stage::over)) {
      own.last_answered = push.id();
    } else if (next.content->body.has_push()) {  // A repeat, which has waited behind the first.
      const auto known = own.pushes.find(push.id());
      next.outcome =
          known != own.pushes.end()
              ? known->second.outcome
              : make_error(errc::invalid_argument, "push {} is below {}, and repeats none of the last {}",
                           push.id(), own.last_push, remembered_pushes);
    }
    taken.push_back(std::move(next));
    own.queue.pop_front();
    if (own.pushes.size() > remembered_pushes + own.unmade + 1) {
      own.pushes.erase(own.pushes.begin());
    }
  }
  return taken;
}

std::vector<held_request> round_table::take_all() {
  std::vector<held_request> taken = std::exchange(onlookers_, {});
  for (seat& own : trainers_) {
    for (entry& waiting : std::exchange(own.queue, {})) {
      taken.push_back(std::move(waiting.held));
    }
  }
  return taken;
}

std::vector<int> round_table::round_of(int trainer) const {
  if (!mode_.is_sync()) {
    return {trainer};
  }
  std::vector<int> members;
  for (int other = 0; other < std::ssize(trainers_); ++other) {
    if (!trainers_[other].has_left()) {
      members.push_back(other);
    }
  }
  return members;
}

update_round round_table::gather(const std::vector<int>& members) const {
  update_round made;
  for (const int member : members) {
    made.pushes.push_back(trainers_[member].queue.front().held.content.get());
  }
  if (const seat& first = trainers_[members.front()]; first.is_at(stage::decided)) {
    made.verdict = first.queue.front().verdict;
  }
  return made;
}

std::optional<update_round> round_table::next_round() const {
  const auto is_ready = [](const seat& own) {
    return own.is_at(stage::waiting) || own.is_at(stage::decided);
  };
  const auto arrival = [&](const seat& own) {
    return is_ready(own) ? own.queue.front().arrival : std::numeric_limits<std::uint64_t>::max();
  };
  const auto earliest = std::ranges::min_element(trainers_, {}, arrival);
  if (!is_ready(*earliest) || (mode_.is_sync() && !std::ranges::all_of(trainers_, [&](const seat& own) {
                                 return own.has_left() || is_ready(own);
                               }))) {
    return std::nullopt;
  }
  return gather(round_of(static_cast<int>(earliest - trainers_.begin())));
}

void round_table::vote(const update_round& voted, const proto::Vote& own) {
  for (const exchange* push : voted.pushes) {
    seat& member = trainers_[push->body.trainer()];
    member.queue.front().now = stage::voted;
    member.pushes.at(push->body.push().id()).vote = own;
  }
  drop_if_orphaned(voted.pushes.front()->body.trainer());
}

void round_table::drop_if_orphaned(int trainer) {
  const seat& own = trainers_[trainer];
  if (own.is_at(stage::voted) &&
      std::ranges::all_of(round_of(trainer), [this](int member) { return trainers_[member].lost; })) {
    proto::Vote verdict;
    *verdict.mutable_objection() =
        to_proto(error{errc::lost_peer, "its trainer was lost before the shards agreed"});
    decide(trainer, own.queue.front().held.content->body.push().id(), verdict);
  }
}

std::optional<proto::Vote> round_table::vote_on(int trainer, std::int64_t push) const {
  const seat& own = trainers_.at(trainer);
  const auto known = own.pushes.find(push);
  return known != own.pushes.end() ? known->second.vote : proto::Vote{};  // Else the push itself is refused.
}

void round_table::decide(int trainer, std::int64_t push, const proto::Vote& verdict) {
  const seat& own = trainers_.at(trainer);
  if (own.is_at(stage::voted) && own.queue.front().held.content->body.push().id() == push) {
    for (const int member : round_of(trainer)) {
      trainers_[member].queue.front().now = stage::decided;
      trainers_[member].queue.front().verdict = verdict;
    }
  }
}

void round_table::finish(const update_round& over, const result<proto::Outcome>& outcome) {
  for (const exchange* push : over.pushes) {
    seat& member = trainers_[push->body.trainer()];
    member.queue.front().now = stage::over;
    member.queue.front().held.outcome = member.pushes.at(push->body.push().id()).outcome = outcome;
    ++member.made;
    --member.unmade;
  }
}

}  // namespace troupe
