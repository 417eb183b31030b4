#pragma once

#include <troupe/actors/training/loop/early_pieces.hpp>
#include <troupe/actors/training/loop/push_builder.hpp>

#include <deque>
#include <map>

namespace troupe {

/// The gradients of a loop whose weights are sharded. It copies each parameter's into the pieces that it lies
/// in, and sends a piece as a term (term_sums.hpp) when that is complete. So it holds only a few pieces, if
/// the parameters are done roughly in order, rising or falling.
class term_stream {
public:
  struct setup {
    /// Memory where the loop's arrays are, which a shard may use in place.
    std::function<array(array_spec)> take_room;
    /// Ready when the term's memory is free.
    std::function<future<void>(exchange)> send;
  };

  term_stream(const push_builder::setup& loop, push_builder& checks, setup given);

  /// Starts a step of that many slices in all. `pieces` must last until it ends.
  void start(const piece_map& pieces, std::int64_t slices);

  /// Memory where the loop's arrays are. It lasts until `finish`.
  [[nodiscard]] const array& gradient(std::int64_t slice, int parameter, bool zeroed);

  /// Without `given`, the gradient is that memory, or zeros if nobody has asked for it.
  void finish(std::int64_t slice, int parameter, const std::optional<array_view>& given = std::nullopt);
  /// Those that are left.
  void finish(std::int64_t slice);

private:
  struct open_slice {
    early_pieces progress;
    std::map<int, array> gradients;  // By parameter.
    std::map<int, array> pieces;
  };

  [[nodiscard]] open_slice& open(std::int64_t slice);
  void check_unfinished(std::int64_t slice, int parameter);
  void fill(open_slice& own, int piece, int parameter, const std::optional<array>& values);
  void send(std::int64_t slice, int piece, array values);

  const push_builder::setup& loop_;
  push_builder& checks_;
  setup setup_;
  buffer_pool gradients_;
  const piece_map* pieces_ = nullptr;
  std::int64_t slices_ = 0;
  std::map<std::int64_t, open_slice> open_;
  std::deque<future<void>> under_way_;
};

}  // namespace troupe
