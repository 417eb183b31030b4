#pragma once

#include <troupe/actors/parameters/placement/piece_map.hpp>

#include <algorithm>
#include <vector>

namespace troupe {

/// Which pieces of a slice's gradient are complete, as its parameters are done one by one.
class early_pieces {
public:
  explicit early_pieces(const piece_map& pieces)
      : pieces_{pieces}, is_done_(pieces.contents().parameters()), missing_(pieces.dense_pieces()) {
    for (int piece = 0; piece < pieces.dense_pieces(); ++piece) {
      missing_[piece] = pieces.elements(piece).size();
    }
  }

  [[nodiscard]] bool is_done(int parameter) const { return is_done_[parameter]; }

  /// Gives those that this parameter completes.
  [[nodiscard]] std::vector<int> finish(int parameter) {
    std::vector<int> complete;
    const range whole = is_done_[parameter] ? range{} : pieces_.contents().elements(parameter, parameter + 1);
    is_done_[parameter] = true;
    for (int piece = pieces_.piece_at(whole.first);
         piece < pieces_.dense_pieces() && pieces_.elements(piece).first < whole.end; ++piece) {
      const std::int64_t common = whole.within(pieces_.elements(piece)).size();
      missing_[piece] -= common;
      if (common > 0 && missing_[piece] == 0) {
        complete.push_back(piece);
      }
    }
    return complete;
  }

  /// The elements of those that are not complete.
  [[nodiscard]] std::vector<range> rest() const {
    std::vector<range> found;
    for (int piece = 0; piece < pieces_.dense_pieces(); ++piece) {
      if (missing_[piece] > 0) {
        found.push_back(pieces_.elements(piece));
      }
    }
    return found;
  }

private:
  const piece_map& pieces_;
  std::vector<bool> is_done_;
  std::vector<std::int64_t> missing_;  // Elements, by piece.
};

}  // namespace troupe
