#pragma once

#include <troupe/kernels/gpu/backend.hpp>

namespace troupe::gpu {

/// Pinned host memory that stands in for a contiguous view on a GPU, for an algorithm that goes through it
/// piece by piece. Pieces come a little before they are needed and go back as soon as they are final, so both
/// copies overlap the algorithm. Positions count elements.
class mirror {
public:
  /// No copy may start before the view's stream has done what it has now. Only `[first, end)` is ever read
  /// from the GPU.
  mirror(backend& device, array_view original, std::int64_t first, std::int64_t end);

  /// Waits for the copies that are under way.
  ~mirror();

  mirror(const mirror&) = delete;
  mirror& operator=(const mirror&) = delete;

  [[nodiscard]] const array_view& host() const noexcept { return host_; }

  /// Null if the view's stream has got there, and otherwise a function that waits for it, on any thread.
  [[nodiscard]] std::function<void()> wait_for_stream() const;

  /// Returns when these elements have come. The host may not write to any that have yet to.
  void need(std::int64_t first, std::int64_t count);

  /// Starts to send these elements back.
  void send(std::int64_t first, std::int64_t count);

  /// These elements need not go back.
  void skip(std::int64_t first, std::int64_t count) { settled_.emplace_back(first, first + count); }

  /// Sends back all that is left, and waits for it.
  void send_rest();

private:
  static constexpr std::int64_t pieces_ahead = 2;

  /// One direction.
  struct way {
    stream_id stream;
    bool used = false;
  };

  void copy(way& along, const array_view& target, const array_view& source, std::int64_t first,
            std::int64_t count);

  std::shared_ptr<driver> card_;
  array_view original_;
  std::shared_ptr<std::byte> memory_;
  array_view host_;
  event ready_;
  way down_;
  way up_;
  std::int64_t first_;
  std::int64_t end_;
  std::int64_t piece_size_;
  std::vector<event> arrivals_;  // Of each piece that has been asked for.
  std::vector<std::pair<std::int64_t, std::int64_t>> settled_;
};

}  // namespace troupe::gpu
