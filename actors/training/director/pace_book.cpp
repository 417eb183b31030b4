#include <troupe/actors/training/director/pace_book.hpp>

#include <algorithm>
#include <chrono>
#include <functional>
#include <queue>
#include <ranges>
#include <utility>

namespace troupe {
namespace {

/// Of a step's time.
constexpr double least_gain = 0.1;
constexpr double slow_factor = 3;
constexpr int most_doublings = 10;
/// A trial takes about ten steps, so one in the time of this many of its slices costs a twentieth.
constexpr double slices_between_trials = 200;
constexpr double least_seconds_between_trials = 60;

double in_seconds(duration length) {
  return std::chrono::duration<double>{length}.count();
}

/// The lower median.
double usual_pace(const std::map<std::uint64_t, double>& known) {
  std::vector<double> all{1};
  if (!known.empty()) {
    all.assign(std::views::values(known).begin(), std::views::values(known).end());
  }
  const auto middle = all.begin() + ((std::ssize(all) - 1) / 2);
  std::ranges::nth_element(all, middle);
  return *middle;
}

std::vector<double> paces_of(std::span<const std::uint64_t> trainers,
                             const std::map<std::uint64_t, double>& known) {
  std::vector<double> all(trainers.size(), usual_pace(known));
  for (std::size_t trainer = 0; trainer < all.size(); ++trainer) {
    if (const auto found = known.find(trainers[trainer]); found != known.end()) {
      all[trainer] = found->second;
    }
  }
  return all;
}

/// Each slice goes to whoever would be done with it first.
std::vector<int> apportion(int slices, std::span<const std::uint64_t> trainers,
                           const std::vector<double>& paces, std::uint64_t on_trial) {
  using offer = std::pair<double, std::size_t>;
  std::priority_queue<offer, std::vector<offer>, std::greater<>> offers;
  std::vector<int> counts(trainers.size());
  for (std::size_t trainer = 0; trainer < counts.size(); ++trainer) {
    counts[trainer] = slices > 0 && (trainer == 0 || trainers[trainer] == on_trial) ? 1 : 0;
    slices -= counts[trainer];
    offers.emplace((counts[trainer] + 1) * paces[trainer], trainer);
  }
  for (; slices > 0 && !offers.empty(); --slices) {
    const std::size_t trainer = offers.top().second;
    offers.pop();
    offers.emplace((++counts[trainer] + 1) * paces[trainer], trainer);
  }
  return counts;
}

}  // namespace

std::vector<int> pace_book::shares(int slices, std::span<const std::uint64_t> trainers) const {
  return apportion(slices, trainers, paces_of(trainers, adopted_), on_trial_);
}

void pace_book::start_over(int slices, std::span<const std::uint64_t> trainers) {
  slices_ = slices;
  trainers_.assign(trainers.begin(), trainers.end());
  busy_.clear();
  const std::vector<int> counts = shares(slices, trainers);
  for (std::size_t trainer = 0; trainer < counts.size(); ++trainer) {
    if (counts[trainer] > 0) {
      busy_.insert(trainers[trainer]);
    }
  }
  const std::set<std::uint64_t> present{trainers.begin(), trainers.end()};
  const auto is_gone = [&](const auto& entry) { return !present.contains(entry.first); };
  std::erase_if(measured_, is_gone);
  std::erase_if(measured_at_, is_gone);
  unheard_ = busy_;
  step_seconds_ = 0;
  proposal_.reset();
}

bool pace_book::note(std::uint64_t node, const report& made, time_point now) {
  if (!busy_.contains(node)) {
    return false;
  }
  measured_[node] = in_seconds(std::max(made.slice, duration{1}));
  measured_at_[node] = now;
  step_seconds_ = std::max(step_seconds_, in_seconds(made.step));
  unheard_.erase(node);
  if (!unheard_.empty()) {
    return false;
  }
  const bool has_changed = end_round(now);
  if (has_changed) {
    busy_.clear();
  }
  unheard_ = busy_;
  step_seconds_ = 0;
  return has_changed;
}

bool pace_book::end_round(time_point now) {
  if (!proposal_ || !is_better(proposal_->basis)) {
    proposal_ = propose();
    recent_changes_ = ++calm_rounds_ > (8 << recent_changes_) ? 0 : recent_changes_;
    return !proposal_ && try_idle_trainer(now);
  }
  if (++proposal_->confirmations < (1 << recent_changes_)) {
    return false;
  }
  adopted_ = std::move(proposal_->basis);
  on_trial_ = 0;
  slow_.clear();
  const double usual = usual_pace(adopted_);
  for (const auto& [node, pace] : adopted_) {
    if (pace >= slow_factor * usual) {
      slow_.insert(node);
    }
  }
  recent_changes_ = std::min(recent_changes_ + 1, most_doublings);
  calm_rounds_ = 0;
  return true;
}

bool pace_book::try_idle_trainer(time_point now) {
  std::optional<time_point> oldest;
  for (const std::uint64_t node : trainers_ | std::views::take(slices_)) {
    const auto since = measured_at_.find(node);
    if (!busy_.contains(node) && since != measured_at_.end() && since->second < oldest.value_or(now) &&
        in_seconds(now - since->second) >=
            std::max(least_seconds_between_trials, slices_between_trials * measured_.at(node))) {
      oldest = since->second;
      on_trial_ = node;
    }
  }
  return oldest.has_value();
}

/// Even shares, if they are nearly as good as any.
std::optional<pace_book::proposal> pace_book::propose() const {
  const bool is_even = longest({}) <= longest(measured_) * (1 + (least_gain / 2));
  proposal made{is_even ? paces{} : measured_};
  return is_better(made.basis) ? std::optional{std::move(made)} : std::nullopt;
}

bool pace_book::is_better(const paces& basis) const {
  const double present = longest(adopted_, on_trial_);
  return present - longest(basis) >= least_gain * std::max(present, step_seconds_);
}

double pace_book::longest(const paces& basis, std::uint64_t on_trial) const {
  const std::vector<int> counts = apportion(slices_, trainers_, paces_of(trainers_, basis), on_trial);
  std::vector<double> seconds = paces_of(trainers_, measured_);
  std::ranges::transform(seconds, counts, seconds.begin(), std::multiplies{});
  return std::ranges::max(seconds);
}

}  // namespace troupe
