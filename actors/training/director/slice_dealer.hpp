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

  enum class order : std::uint8_t {
    in_runs,   ///< Of consecutive slices, which a trainer can mostly add up before it pushes.
    in_turns,  ///< So that neighbours are computed at one time, and an owner can soon add their terms up.
  };

  /// `shares` has each one's number of slices.
  [[nodiscard]] hands deal(std::span<const std::uint64_t> trainers, std::span<const int> shares, order how) {
    owners_ = owners_for(trainers, shares, how);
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

  [[nodiscard]] bool has_dealt(std::span<const std::uint64_t> trainers, std::span<const int> shares,
                               order how) const {
    return trainers.empty() || owners_ == owners_for(trainers, shares, how);
  }

  [[nodiscard]] int count_of(std::uint64_t node) const {
    return static_cast<int>(std::ranges::count(owners_, node));
  }

private:
  [[nodiscard]] static std::vector<std::uint64_t> owners_for(std::span<const std::uint64_t> trainers,
                                                             std::span<const int> shares, order how) {
    std::multimap<double, std::uint64_t> by_time;  // Equal keys keep their order.
    for (std::size_t trainer = 0; trainer < trainers.size(); ++trainer) {
      for (int turn = 0; turn < shares[trainer]; ++turn) {
        by_time.emplace(how == order::in_turns ? static_cast<double>(turn) / shares[trainer] : 0,
                        trainers[trainer]);
      }
    }
    std::vector<std::uint64_t> owners;
    std::ranges::transform(by_time, std::back_inserter(owners), [](const auto& one) { return one.second; });
    return owners;
  }

  std::vector<std::uint64_t> owners_;
};

}  // namespace troupe
