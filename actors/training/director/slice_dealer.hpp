#pragma once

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

  /// Runs of consecutive slices, which a trainer can mostly add up before it pushes. `shares` has each
  /// one's number of them.
  [[nodiscard]] hands deal(std::span<const std::uint64_t> trainers, std::span<const int> shares) {
    owners_ = in_runs(trainers, shares);
    hands dealt;
    for (int slice = 0; slice < std::ssize(owners_); ++slice) {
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

  /// By slice.
  [[nodiscard]] const std::vector<std::uint64_t>& owners() const noexcept { return owners_; }
  void adopt(std::vector<std::uint64_t> owners) { owners_ = std::move(owners); }

  [[nodiscard]] std::vector<int> slices_of(std::uint64_t node) const {
    std::vector<int> own;
    for (int slice = 0; slice < std::ssize(owners_); ++slice) {
      if (owners_[slice] == node) {
        own.push_back(slice);
      }
    }
    return own;
  }

  [[nodiscard]] bool has_dealt(std::span<const std::uint64_t> trainers, std::span<const int> shares) const {
    return trainers.empty() || owners_ == in_runs(trainers, shares);
  }

  [[nodiscard]] int count_of(std::uint64_t node) const {
    return static_cast<int>(std::ranges::count(owners_, node));
  }

private:
  [[nodiscard]] static std::vector<std::uint64_t> in_runs(std::span<const std::uint64_t> trainers,
                                                          std::span<const int> shares) {
    std::vector<std::uint64_t> owners;
    for (std::size_t trainer = 0; trainer < trainers.size(); ++trainer) {
      owners.insert(owners.end(), shares[trainer], trainers[trainer]);
    }
    return owners;
  }

  std::vector<std::uint64_t> owners_;
};

}  // namespace troupe
