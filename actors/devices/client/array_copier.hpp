#pragma once

#include <troupe/actors/devices/device.hpp>
#include <troupe/kernels/gpu/backend.hpp>
#include <troupe/messages/array.hpp>
#include <troupe/runtime/node.hpp>

#include <mutex>

namespace troupe {

class device_manager;

namespace gpu {
class mirror;
}

/// Copies, clears and inspects the arrays of clients' callers, wherever those are. On a GPU it has streams of
/// its own, beside the device actor's. Each function waits for the views' streams, and has finished when it
/// returns. Any thread may call, with or without the loop lock. It leaves the devices alone until it meets a
/// GPU's memory.
class array_copier {
public:
  /// One of a node's GPUs. The device manager has the list.
  struct card {
    explicit card(std::shared_ptr<gpu::driver> driver) : queue{std::move(driver)} {}

    /// Takes the card for one thread. Throws if it is unfit, as the first call finds out.
    [[nodiscard]] std::unique_lock<std::mutex> take();

    gpu::backend queue;
    std::function<device(node&)> open;  ///< A new workspace of its actor.

  private:
    std::mutex mutex_;
    std::optional<result<void>> verdict_;
  };
  using cards = std::vector<std::shared_ptr<card>>;

  /// A GPU's number, or nothing for the host.
  using place = std::optional<int>;

  struct copy_request {
    array_view source;
    array_view target;
  };

  explicit array_copier(node& home);

  /// Throws if the view claims to be on a GPU, and is strided or on none of this node's.
  [[nodiscard]] place place_of(const array_view& view) const;

  /// Where a device of this node keeps arrays.
  [[nodiscard]] place place_of(const device_name& device) const;

  /// Where this node's best device of that name, with these kernels, keeps arrays. Throws if there is none.
  [[nodiscard]] place place_of_device(std::string_view name,
                                      const std::vector<std::string>& operator_types) const;

  /// For the option `arrays_on`, where an empty name means the host.
  [[nodiscard]] place place_named(std::string_view name) const;

  [[nodiscard]] array allocate(place where, array_spec spec) const;
  [[nodiscard]] array copy_of(const array_view& source, place where = std::nullopt) const;

  /// As `array_view::copy_to`. Many small copies to or from a GPU cost little more than one.
  void copy(std::span<const copy_request> requests) const;
  void copy(const array_view& source, const array_view& target) const {
    copy(std::array{copy_request{source, target}});
  }

  /// Waits for the view's stream.
  void wait_for(const array_view& view) const;

  /// For a contiguous view.
  void zero(const array_view& target) const;

  /// The position and the value of the first infinity or NaN, if there is one.
  [[nodiscard]] std::optional<std::pair<std::int64_t, double>> find_non_finite(
      const array_view& values) const;

  /// Unlike the rest, it does not wait. Use it while the node lives.
  [[nodiscard]] std::unique_ptr<gpu::mirror> mirror(const array_view& original, std::int64_t first,
                                                    std::int64_t end) const;

  /// The actor of a GPU.
  [[nodiscard]] device open(int number) const;

  [[nodiscard]] std::shared_ptr<gpu::driver> driver_of(int number) const;

  /// Keeps `owner` until the result has gone, and then until all streams of that GPU have run dry.
  [[nodiscard]] std::shared_ptr<const void> outlasting_kernels(int number,
                                                               std::shared_ptr<const void> owner) const;

  [[nodiscard]] node& home() const;

private:
  [[nodiscard]] static const cards& cards_of(const device_manager& devices);
  [[nodiscard]] cards all_cards() const;
  void copy_through(int number, std::span<const copy_request> requests) const;

  /// Calls `work(queue)` with the card to itself, and waits for what that has queued.
  template <class Work>
  void on_card(int number, const Work& work) const;

  std::shared_ptr<node> home_;
};

}  // namespace troupe
