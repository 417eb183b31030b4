#include <troupe/actors/training/loop/schedule.hpp>
#include <troupe/messages/hashing/mix.hpp>

#include <algorithm>
#include <bit>

namespace troupe {
namespace {

// They keep the two uses of a run's seed apart.
constexpr std::uint64_t for_order = 0;
constexpr std::uint64_t for_slices = 1;

}  // namespace

share::share(std::int64_t total, std::int64_t parts, std::int64_t index)
    : first{(index * (total / parts)) + std::min(index, total % parts)},
      count{(total / parts) + (index < total % parts ? 1 : 0)} {}

shuffle::shuffle(std::int64_t size, std::uint64_t key)
    : size_{static_cast<std::uint64_t>(size)},
      key_{key},
      // Halves of one or two bits would mix poorly.
      half_bits_{std::max(3U, static_cast<unsigned>(std::bit_width(size_ - 1) + 1) / 2)} {}

std::int64_t shuffle::operator[](std::int64_t position) const {
  constexpr std::uint64_t rounds = 6;
  const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
  auto value = static_cast<std::uint64_t>(position);
  do {
    std::uint64_t left = value >> half_bits_;
    std::uint64_t right = value & mask;
    for (std::uint64_t round = 0; round < rounds; ++round) {
      left = std::exchange(right, left ^ (mix(key_, (right * rounds) + round) & mask));
    }
    value = (left << half_bits_) | right;
  } while (value >= size_);
  return static_cast<std::int64_t>(value);
}

schedule::schedule(proto::TrainingPlan plan)
    : plan_{std::move(plan)},
      samples_{plan_.samples() > 0 ? plan_.samples() : plan_.batch() * plan_.steps()},
      steps_per_epoch_{plan_.drop_last() ? samples_ / plan_.batch() : ((samples_ - 1) / plan_.batch()) + 1} {}

std::int64_t schedule::samples_in(std::int64_t step) const {
  return std::min(plan_.batch(), samples_ - (step % steps_per_epoch_ * plan_.batch()));
}

std::int64_t schedule::slices_in(std::int64_t step) const {
  return std::min(plan_.slices(), samples_in(step));
}

std::vector<slice_plan> schedule::slices_for(std::int64_t step, std::span<const int> indices) const {
  if (step < 0 || step >= steps()) {
    return {};
  }
  const std::int64_t epoch = step / steps_per_epoch_;
  const std::int64_t start = step % steps_per_epoch_ * plan_.batch();
  const shuffle order{samples_, mix(mix(plan_.seed(), for_order), epoch)};

  std::vector<slice_plan> plans;
  for (const int index : indices) {
    if (index >= slices_in(step)) {
      continue;
    }
    const share part{samples_in(step), slices_in(step), index};
    slice_plan& made = plans.emplace_back(index, epoch, mix(mix(mix(plan_.seed(), for_slices), step), index));
    made.samples.reserve(part.count);
    for (std::int64_t position = start + part.first; std::ssize(made.samples) < part.count; ++position) {
      made.samples.push_back(plan_.shuffle() && plan_.samples() > 0 ? order[position] : position);
    }
  }
  return plans;
}

}  // namespace troupe
