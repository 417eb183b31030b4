#pragma once

#include <troupe/runtime/time.hpp>

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

namespace troupe {

/// How many of a step's slices each trainer should have, going by how long each has taken for one. It has no
/// actor and no clock.
///
/// The shares are even until others would have made the step a tenth shorter in two *rounds* running. A round
/// is a report from every trainer that has slices. Each change doubles the rounds that must confirm the next,
/// until there has been a long calm: a slice that is slow on any trainer must not be passed round for ever.
class pace_book {
public:
  struct report {
    duration slice;  ///< The time that a trainer has computed, for each slice.
    duration step;   ///< With its waiting.
  };

  /// By trainer. The first has at least one, since it speaks for the first slice.
  [[nodiscard]] std::vector<int> shares(int slices, std::span<const std::uint64_t> trainers) const;
  /// Whether it is so much slower than most that it should hold no piece.
  [[nodiscard]] bool is_slow(std::uint64_t node) const { return slow_.contains(node); }

  /// The trainers have been given their shares. What they report from now on counts.
  void start_over(int slices, std::span<const std::uint64_t> trainers);
  /// Returns whether the shares have changed. It then ignores reports until `start_over`.
  bool note(std::uint64_t node, const report& made, time_point now);

private:
  /// Seconds for a slice, by node. One that is not listed is like most.
  using paces = std::map<std::uint64_t, double>;

  struct proposal {
    paces basis;
    int confirmations = 0;
  };

  bool end_round(time_point now);
  /// An idle trainer shows nothing, so now and then one is given a slice again.
  bool try_idle_trainer(time_point now);
  [[nodiscard]] std::optional<proposal> propose() const;
  [[nodiscard]] bool is_better(const paces& basis) const;
  /// The seconds that the last trainer would take with the shares that follow from `basis`.
  [[nodiscard]] double longest(const paces& basis, std::uint64_t on_trial = 0) const;

  paces adopted_;
  std::set<std::uint64_t> slow_;
  std::uint64_t on_trial_ = 0;  // It has a slice whatever its pace.

  int slices_ = 0;
  std::vector<std::uint64_t> trainers_;
  std::set<std::uint64_t> busy_;
  std::set<std::uint64_t> unheard_;  // In this round.
  double step_seconds_ = 0;
  paces measured_;
  std::map<std::uint64_t, time_point> measured_at_;

  std::optional<proposal> proposal_;
  int recent_changes_ = 0;
  int calm_rounds_ = 0;
};

}  // namespace troupe
