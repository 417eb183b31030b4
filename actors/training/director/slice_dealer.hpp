#pragma once

#include <troupe/actors/training/loop/schedule.hpp>

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace troupe {

/// Which trainer computes each slice of the steps to come. The first trainer always has the first slice.
class slice_dealer {
public:
  /// By node, the slices that it gets.
  using hands = std::map<std::uint64_t, std::vector<int>>;

  /// Runs of consecutive slices, which a trainer can mostly add up before it pushes.
  [[nodiscard]] hands deal(int slices, std::span<const std::uint64_t> trainers) {
    owners_ = even(slices, trainers);
    hands dealt;
    for (int slice = 0; slice < slices; ++slice) {
      dealt[owners_[slice]].push_back(slice);
    }
    return dealt;
  }

  /// Each of `trainers` keeps its slices, since it may have computed them already. Gives those of the others.
  [[nodiscard]] hands hand_on(std::span<const std::uint64_t> trainers) {
    std::map<std::uint64_t, int> counts;
    std::ranges::for_each(owners_, [&](std::uint64_t node) { ++counts[node]; });
    hands added;
    for (int slice = 0; slice < std::ssize(owners_); ++slice) {
      if (std::ranges::count(trainers, owners_[slice]) == 0) {
        owners_[slice] =
            slice == 0 ? trainers.front()
                       : std::ranges::min(trainers, {}, [&](std::uint64_t node) { return counts[node]; });
        ++counts[owners_[slice]];
        added[owners_[slice]].push_back(slice);
      }
    }
    return added;
  }

  [[nodiscard]] bool is_even(std::span<const std::uint64_t> trainers) const {
    return trainers.empty() || owners_ == even(static_cast<int>(owners_.size()), trainers);
  }

private:
  [[nodiscard]] static std::vector<std::uint64_t> even(int slices, std::span<const std::uint64_t> trainers) {
    std::vector<std::uint64_t> owners;
    for (std::int64_t trainer = 0; trainer < std::ssize(trainers); ++trainer) {
      owners.insert(owners.end(), share{slices, std::ssize(trainers), trainer}.count, trainers[trainer]);
    }
    return owners;
  }

  std::vector<std::uint64_t> owners_;
};

}  // namespace troupe
