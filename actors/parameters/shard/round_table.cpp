#include <troupe/actors/parameters/shard/round_table.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <limits>
#include <utility>

namespace troupe {

void round_table::add(held_request arrived) {
  const proto::Exchange& body = arrived.content->body;
  entry added{std::move(arrived), ++arrivals_};
  if (!body.has_push() && (body.trainer() == -1 || body.save().when_all_have_left())) {
    onlookers_.push_back(std::move(added));
    return;
  }
  if (body.trainer() < 0 || body.trainer() >= std::ssize(trainers_) ||
      std::ranges::any_of(body.push().streams(),
                          [this](int one) { return one < 0 || one >= std::ssize(made_); })) {
    refuse("there is no trainer {} among {}", body.trainer(), trainers_.size());
  }
  seat& own = trainers_[body.trainer()];
  if (own.is_leaving && !is_over(added) && body.push().number() > own.last_number.value_or(0)) {
    fail(errc::invalid_state, "trainer {} has left", body.trainer());
  }
  own.queue.push_back(std::move(added));
}

void round_table::leave(int trainer, std::optional<std::int64_t> last_number) {
  if (trainer >= 0 && trainer < std::ssize(trainers_)) {
    trainers_[trainer].is_leaving = true;
    trainers_[trainer].last_number = last_number;
    drop_if_orphaned(trainer);
  }
}

std::int64_t round_table::admit(int trainer) {
  if (trainer >= std::ssize(trainers_)) {
    refuse("there is no trainer {} among {}", trainer, trainers_.size());
  }
  // It joins the others where they are, so that none waits for the pushes that it has missed.
  std::int64_t passed = mode_ == consistency::async() || all_have_left() ? 0 : slowest();
  if (mode_.is_sync()) {
    passed = made_.front() + (earliest_at(stage::voted) || earliest_at(stage::decided) ? 1 : 0);
  }
  trainers_[trainer].is_leaving = false;
  return passed + 1;
}

std::pair<std::int64_t, std::int64_t> round_table::newest_waiting(int trainer) const {
  std::pair<std::int64_t, std::int64_t> newest;
  for (const entry& one : trainers_.at(trainer).queue) {
    newest = std::max(newest, {one.push().number(), one.push().id()});
  }
  return newest;
}

bool round_table::is_over(const entry& one) const {
  return one.push().streams().empty() || made_[one.push().streams(0)] >= one.push().number();
}

bool round_table::is_at(const seat& own, stage wanted) const {
  return !own.queue.empty() && own.queue.front().now == wanted && !is_over(own.queue.front());
}

bool round_table::has_left(int trainer) const {
  const seat& own = trainers_[trainer];
  return own.is_leaving && made_[mode_.is_sync() ? 0 : trainer] >= own.last_number.value_or(0) &&
         std::ranges::all_of(own.queue, [this](const entry& one) { return is_over(one); });
}

bool round_table::all_have_left() const {
  for (int trainer = 0; trainer < std::ssize(trainers_); ++trainer) {
    if (!has_left(trainer)) {
      return false;
    }
  }
  return true;
}

std::int64_t round_table::slowest() const {
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (int stream = 0; stream < std::ssize(made_); ++stream) {
    // Only the trainers of a plain service leave, and there each is a stream.
    least = stream < std::ssize(trainers_) && has_left(stream) ? least : std::min(least, made_[stream]);
  }
  return least;
}

bool round_table::is_answerable(const entry& one) const {
  return is_over(one) && (!one.push().has_lead() || one.push().number() - slowest() <= one.push().lead()) &&
         (!one.held.content->body.save().when_all_have_left() || all_have_left());
}

std::vector<held_request> round_table::take_answerable() {
  std::vector<held_request> taken;
  std::erase_if(onlookers_, [&](const entry& one) {
    const bool is_due = is_answerable(one);
    if (is_due) {
      taken.push_back(one.held);
    }
    return is_due;
  });
  for (seat& own : trainers_) {
    if (!own.queue.empty() && is_answerable(own.queue.front())) {
      taken.push_back(std::move(own.queue.front().held));
      own.queue.pop_front();
    }
  }
  return taken;
}

std::vector<held_request> round_table::take_all() {
  std::vector<held_request> taken;
  std::ranges::transform(std::exchange(onlookers_, {}), std::back_inserter(taken), &entry::held);
  for (seat& own : trainers_) {
    std::ranges::transform(std::exchange(own.queue, {}), std::back_inserter(taken), &entry::held);
  }
  return taken;
}

std::vector<int> round_table::round_of(int trainer) const {
  if (!mode_.is_sync()) {
    return {trainer};
  }
  const entry& model = trainers_[trainer].queue.front();
  std::vector<int> members;
  for (int other = 0; other < std::ssize(trainers_); ++other) {
    if (is_at(trainers_[other], model.now) &&
        trainers_[other].queue.front().push().number() == model.push().number()) {
      members.push_back(other);
    }
  }
  return members;
}

/// Under sync the lowest number comes first, and otherwise the first to arrive.
std::optional<int> round_table::earliest_at(stage wanted) const {
  std::optional<int> best;
  const auto rank = [this](int trainer) {
    const entry& first = trainers_[trainer].queue.front();
    return std::pair{mode_.is_sync() ? first.push().number() : 0, first.arrival};
  };
  for (int trainer = 0; trainer < std::ssize(trainers_); ++trainer) {
    best = is_at(trainers_[trainer], wanted) && (!best || rank(trainer) < rank(*best)) ? trainer : best;
  }
  return best;
}

std::optional<update_round> round_table::next_round() const {
  update_round made;
  std::optional<int> first = earliest_at(stage::decided);
  if (first) {
    made.verdict = trainers_[*first].queue.front().votes;
  } else {
    for (int trainer = 0; mode_.is_sync() && trainer < std::ssize(trainers_); ++trainer) {
      if (!is_at(trainers_[trainer], stage::waiting) && !has_left(trainer)) {
        return std::nullopt;
      }
    }
    first = earliest_at(stage::waiting);
    made.verdict = voting_ ? std::nullopt : std::optional{proto::Vote{}};
  }
  if (!first) {
    return std::nullopt;
  }
  for (const int member : round_of(*first)) {
    made.pushes.push_back(trainers_[member].queue.front().held.content.get());
  }
  return made;
}

void round_table::vote(const update_round& voted, const proto::Vote& own) {
  for (const exchange* push : voted.pushes) {
    entry& first = trainers_[push->body.trainer()].queue.front();
    first.now = stage::voted;
    first.votes = own;
  }
  drop_if_orphaned(voted.pushes.front()->body.trainer());
}

void round_table::drop_if_orphaned(int trainer) {
  const auto is_lost = [this](int member) {
    return trainers_[member].is_leaving && !trainers_[member].last_number;
  };
  if (is_at(trainers_[trainer], stage::voted) && std::ranges::all_of(round_of(trainer), is_lost)) {
    proto::Vote verdict;
    *verdict.mutable_objection() =
        to_proto(error{errc::lost_peer, "its trainer was lost before the shards agreed"});
    decide(trainer, trainers_[trainer].queue.front().push().number(), verdict);
  }
}

std::optional<proto::Vote> round_table::vote_on(int trainer, std::int64_t number) const {
  const std::deque<entry>& queue = trainers_.at(trainer).queue;
  const auto found = std::ranges::find_if(
      queue, [&](const entry& one) { return one.push().number() == number && !is_over(one); });
  if (found == queue.end()) {
    return proto::Vote{};
  }
  proto::Vote own = found->votes;
  own.set_is_verdict(found->now == stage::decided);
  return found->now == stage::waiting ? std::nullopt : std::optional{own};
}

void round_table::decide(int trainer, std::int64_t number, const proto::Vote& verdict) {
  if (is_at(trainers_.at(trainer), stage::voted) &&
      trainers_[trainer].queue.front().push().number() == number) {
    for (const int member : round_of(trainer)) {
      trainers_[member].queue.front().now = stage::decided;
      trainers_[member].queue.front().votes = verdict;
    }
  }
}

void round_table::finish(const update_round& over) {
  const proto::Push& first = over.pushes.front()->body.push();
  std::ranges::for_each(first.streams(), [&](int stream) { made_[stream] = first.number(); });
}

}  // namespace troupe
