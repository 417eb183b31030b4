#pragma once

#include <troupe/actors/collectives/algorithms/flow_stage.hpp>
#include <troupe/actors/collectives/client/request.hpp>
#include <troupe/messages/arrays/buffer_pool.hpp>

#include <deque>
#include <vector>

namespace troupe {

/// Moves the flows of one call through one position's stages.
///
/// An outlet may be `window` chunks ahead of its receipts. So arithmetic overlaps transfer, the chunks stay
/// in the caches, and the memory in use does not depend on the size of the call.
///
/// The owner of an allreduce's range writes the result over the chunks that were lent to it. Their cache
/// lines then cross between the cores once each way, which can be three times as fast as a loan in return.
class pipeline {
public:
  static constexpr std::int64_t window = 4;

  /// The most that the chunks waiting at one position's inlets may take.
  static constexpr std::int64_t inlet_budget = std::int64_t{24} << 20;

  /// Forgets the last call. `input` is where the caller's input starts, and either view may be null.
  void begin(const participants& members, const signature& call, const array_view* input,
             std::int64_t input_first, const array_view* output, gpu_staging* staging = nullptr);

  /// Call for each flow in order, and before anything below.
  void add(const call_port& port, const flow& whole);

  /// Takes a chunk, a loan or a receipt.
  void take(const call_port& port, parcel received);

  /// The place in the output of a chunk that is arriving, if it goes there unchanged.
  [[nodiscard]] std::byte* landing_for(const note& head, std::size_t size) const;

  /// A lane that was congested has room, or the GPU has reduced a batch.
  void retry();

  /// Passes on all that it can, and returns whether the call's memory is no longer needed.
  bool advance(const call_port& port);

  /// Ends the call. No peer can write to its memory afterwards.
  void abandon();

  /// Rises as long as anything moves.
  [[nodiscard]] std::uint64_t progress() const noexcept { return progress_; }

private:
  void enqueue(flow_stage& next);
  void put_aside(const flow_stage& at);
  void reduce_on_gpu(const call_port& port, std::size_t index);
  [[nodiscard]] bool can_pass(const call_port& port, const flow_stage& at);
  bool pass(const call_port& port, flow_stage& at);
  bool feed_gpu(const call_port& port, flow_stage& at, std::int64_t first, std::int64_t count);
  void count_passed(const call_port& port, flow_stage& at);
  [[nodiscard]] bool seals_hold() const;
  bool collect(const call_port& port, flow_stage& at, std::int64_t first, std::int64_t count);
  [[nodiscard]] const std::byte* combine(const flow_stage& at, std::int64_t first, std::int64_t count);
  void hand_on(const call_port& port, flow_stage& at, std::span<const std::byte> chunk, bool lasting);
  void send_receipts(const call_port& port, flow_stage& at);
  void settle_loans(const call_port& port, flow_stage& at, flow_stage::outlet& out, std::int64_t used);
  [[nodiscard]] bool may_be_overwritten(std::span<const std::byte> chunk) const;
  [[nodiscard]] std::int64_t width(bool partial) const;

  signature call_;
  const array_view* input_ = nullptr;
  std::int64_t input_first_ = 0;
  const array_view* output_ = nullptr;
  gpu_staging* staging_ = nullptr;
  std::int64_t chunk_size_ = 0;  // In elements.
  std::size_t ranks_ = 0;
  std::uint32_t flows_ = 0;

  std::vector<flow_stage> stages_;  // In order of their flows.
  std::deque<std::size_t> queue_;   // Those that may be able to pass a chunk.
  std::vector<std::size_t> congested_;
  std::int64_t unfinished_ = 0;  // Stages with chunks to pass, and loans without a receipt.
  std::uint64_t progress_ = 0;

  buffer_pool gpu_buffers_;

  // For the chunk that is being passed.
  std::vector<const std::byte*> terms_;
  std::vector<std::uint8_t> partial_terms_;
  std::vector<const std::atomic<bool>*> seals_;
  std::vector<std::byte*> write_backs_;
  std::vector<int> written_to_;  // Their positions, rising.
  std::vector<std::byte> packed_;
  std::vector<std::byte> combined_;
};

}  // namespace troupe
