#pragma once

#include <troupe/actors/devices/actor/device_actor.hpp>
#include <troupe/actors/devices/cards/card_links.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/shard/record_log.hpp>
#include <troupe/actors/parameters/shard/shard_store.hpp>

namespace troupe {

/// A shard's store together with its device, which does one thing at a time. The functions that take `done`
/// need it to be idle, and may call that before they return.
class piece_holder {
public:
  /// Sends the answers that `serve` has made ready.
  using answers = std::function<void()>;

  struct setup {
    device_manager devices;
    device opened;
    std::shared_ptr<const shard_layout> layout;
    std::vector<row_store> tables;
    std::int64_t remembered;  ///< The depth of the log of records.
  };

  /// It calls `on_idle` whenever the device has finished, after that work's `done`.
  piece_holder(actor_context& self, setup given, std::function<void()> on_idle);

  [[nodiscard]] const shard_layout& layout() const noexcept { return *layout_; }
  [[nodiscard]] std::shared_ptr<const shard_layout> shared_layout() const noexcept { return layout_; }
  [[nodiscard]] shard_store& store() noexcept { return store_; }
  [[nodiscard]] record_log& records() noexcept { return records_; }
  [[nodiscard]] bool is_busy() const noexcept { return is_busy_; }

  /// Starts a generation, in which it owns these pieces. With `lends_sums` a replica is on this host.
  void own(std::vector<int> pieces, bool lends_sums);
  [[nodiscard]] const std::vector<int>& owned() const noexcept { return owned_; }

  /// The GPU that its device is, if any.
  [[nodiscard]] array_copier::place card() const noexcept { return card_; }
  /// Links that with the cards of these shards. Once that is done, sums stay on the card.
  void open_mesh(std::vector<std::uint64_t> nodes);
  [[nodiscard]] bool is_meshed() const { return links_ && links_->carries(mesh_, card_); }
  [[nodiscard]] array copy_of_sum(const range& elements, const array& sum);

  [[nodiscard]] shard_work start_work() const { return {*layout_, devices_.operators()}; }
  void submit(shard_work work, std::function<void()> done);

  /// Memory of its own for the sum of some elements' gradients. The next call for these elements may reuse
  /// it.
  [[nodiscard]] array room_for_sum(const range& elements, element_type type);
  /// More memory of that kind.
  [[nodiscard]] array spare_room(array_spec spec);
  /// Makes `work` add up the stretch's gradients in such memory, which takes their place.
  void sum(stretch& part, shard_work& work);

  void vote(std::span<const piece_update> updates, int voter, std::function<void(proto::Vote)> done);

  /// Applies `updates`, and then does the pulls and saves of `requests`, whose pushes are over.
  void serve(const proto::Record& record, std::span<const piece_update> updates,
             std::vector<held_request> requests, std::function<void(answers)> done);

private:
  [[nodiscard]] result<message<proto::Exchanged>> answer(const exchange& request) const;
  /// `done` gets the arrays that the work has asked for.
  void submit_for_arrays(shard_work work, std::function<void(std::span<const array>)> done);
  /// Gives the pieces their `slots`, which are in order, and saves them.
  void write(const held_request& request, std::vector<piece_values> pieces,
             std::span<const array> slots) const;

  actor_context& self_;
  device_manager devices_;
  device device_;
  array_copier::place card_;
  std::shared_ptr<card_links> links_;  // These two if there is a card.
  card_links::mesh_id mesh_ = 0;
  buffer_pool spare_rooms_;
  std::shared_ptr<const shard_layout> layout_;
  shard_store store_;
  record_log records_;
  std::function<void()> on_idle_;
  std::vector<int> owned_;
  std::vector<int> held_;  // At the start of the generation.
  bool is_busy_ = false;

  bool lends_sums_ = false;
  std::int64_t widest_ = sizeof(float);  // The bytes of a sum's element.
  array sums_;                           // Room for all elements. Only the pages that are used take memory.
};

}  // namespace troupe
