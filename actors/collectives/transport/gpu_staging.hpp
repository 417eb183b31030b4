#pragma once

#include <troupe/actors/collectives/client/request.hpp>
#include <troupe/actors/devices/client/gpu_reducer.hpp>

namespace troupe {

class card_flows;

/// Lets a call whose views are on a GPU run on pinned mirrors of them. The algorithms say which elements they
/// need next and which are final, so the copies overlap the exchange. If the input is on a GPU, that GPU's
/// actor does this rank's share of a reduction. Positions count elements of the views. Where NCCL links
/// the cards of all ranks, the mirrors stay unused.
class gpu_staging {
public:
  /// Null unless a view of `call` is on a GPU. It rewrites the call, to a refusal if it cannot be staged.
  [[nodiscard]] static std::unique_ptr<gpu_staging> begin(node& home, int rank, int ranks, request& call) {
    const auto on_gpu = [](const array_view* view) { return view != nullptr && view->on_gpu(); };
    return on_gpu(call.input) || on_gpu(call.output) ? std::make_unique<gpu_staging>(home, rank, ranks, call)
                                                     : nullptr;
  }

  gpu_staging(node& home, int rank, int ranks, request& call);
  ~gpu_staging();

  gpu_staging(const gpu_staging&) = delete;
  gpu_staging& operator=(const gpu_staging&) = delete;

  /// Calls `resume` with the loop lock when the views' streams are ready, unless they are already, and after
  /// each reduction. Other threads wait for those, so that the node goes on meanwhile.
  void watch_gpu(std::function<void()> resume);

  /// Whether the call may begin. Throws if a stream has failed.
  [[nodiscard]] bool is_ready() const;

  /// Opens the mesh of the group's nodes, if all its views are on one card.
  void open_mesh(std::vector<std::uint64_t> group, std::vector<std::uint64_t> participants,
                 std::uint64_t queue);
  /// Lends the views for that call of the queue, and returns whether it could: the mesh is ready.
  [[nodiscard]] bool offer_cards(int position, std::uint64_t sequence);
  /// If all ranks could. The mirrors are then given up.
  [[nodiscard]] card_flows& use_cards();
  [[nodiscard]] bool is_in_place() const noexcept { return is_in_place_; }

  void need_input(std::int64_t first, std::int64_t count);
  void output_is_final(std::int64_t first, std::int64_t count);

  [[nodiscard]] bool reduces_on_gpu() const noexcept { return reducer_.has_value(); }

  // These are for a call that does.
  [[nodiscard]] bool has_output_on_same_gpu() const noexcept { return output_on_gpu_.has_value(); }
  [[nodiscard]] std::int64_t copy_bytes() const { return reducing_card_->chunk_bytes(); }
  [[nodiscard]] array input_on_gpu(std::int64_t first, std::int64_t count) const;
  /// For the GPU to write. Nothing goes there from the mirror.
  [[nodiscard]] array output_on_gpu(std::int64_t first, std::int64_t count);
  void reduce(const gpu_reduction& work, std::function<void(const result<void>&)> on_end);

  /// A call that has failed may have left reductions or transfers under way, and must not end before they
  /// have.
  [[nodiscard]] future<void> idle() const;

  /// For a call that has succeeded. Returns when its outputs are on the GPU.
  void finish(request& call);

private:
  void stay_on_card(request& call) const;
  void redirect(int rank, request& call);

  array_copier copier_;
  array_copier::place input_place_;
  std::shared_ptr<gpu::mirror> input_;
  std::shared_ptr<gpu::mirror> output_;
  std::optional<gpu_reducer> reducer_;
  std::shared_ptr<gpu::driver> reducing_card_;  // Until the call has succeeded.
  array input_on_gpu_;
  std::optional<array> output_on_gpu_;

  // For NCCL.
  array_copier::place only_card_;
  std::array<array, 2> views_;  // The input and the output.
  bool is_in_place_ = false;
  std::uint64_t mesh_ = 0;
  std::uint64_t queue_ = 0;
  std::vector<std::uint64_t> participants_;
  std::shared_ptr<card_flows> cards_;

  std::function<void()> resume_;
  std::vector<std::function<void()>> waits_;
  std::shared_ptr<std::optional<result<void>>> waited_;  // Null if there is no need to.
};

}  // namespace troupe
