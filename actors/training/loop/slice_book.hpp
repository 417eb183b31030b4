#pragma once

#include <troupe/messages/schemas/training.pb.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace troupe {

/// The slices that one trainer has to compute, each with the step at which it is due next. That is the
/// trainer's own step, unless the slice has just come from a lost trainer.
class slice_book {
public:
  /// What makes one push.
  struct lot {
    std::int64_t step;
    std::vector<int> slices;
  };

  void take(const proto::Assignment& part) {
    if (part.deals_anew()) {
      due_.clear();
    }
    for (const proto::Assignment::Share& added : part.shares()) {
      due_.insert_or_assign(static_cast<int>(added.slice()), entry{added.from(), added.is_torn()});
    }
  }

  [[nodiscard]] std::vector<int> slices_in(std::int64_t step) const {
    std::vector<int> found;
    for (const auto& [slice, next] : due_) {
      if (next.first_step <= step) {
        found.push_back(slice);
      }
    }
    return found;
  }

  /// Those that are due at exactly that step and can share a push. They are then due at the next.
  [[nodiscard]] std::vector<int> draw(std::int64_t step) {
    std::vector<int> found;
    for (auto& [slice, next] : due_) {
      if (next.step == step && !next.is_torn) {
        found.push_back(slice);
        ++next.step;
      }
    }
    return found;
  }

  [[nodiscard]] bool owes_by(std::int64_t step) const {
    return std::ranges::any_of(due_, [step](const auto& one) { return one.second.step <= step; });
  }

  /// The oldest that are owed. A torn slice goes alone, so that each piece can tell whether it has applied
  /// it.
  [[nodiscard]] lot draw_oldest() {
    auto& [slice, oldest] =
        *std::ranges::min_element(due_, {}, [](const auto& one) { return one.second.step; });
    const std::int64_t step = oldest.step;
    if (!std::exchange(oldest.is_torn, false)) {
      return {step, draw(step)};
    }
    ++oldest.step;
    return {step, {slice}};
  }

private:
  struct entry {
    std::int64_t step;
    bool is_torn;
    std::int64_t first_step = step;
  };

  std::map<int, entry> due_;
};

}  // namespace troupe
