#pragma once

#include <troupe/actors/parameters/tables/shard_tables.hpp>
#include <troupe/messages/arrays/buffer_pool.hpp>

#include <map>
#include <memory>

namespace troupe {

/// The pieces that a shard holds: their weights, state, versions and ledgers. The dense values are on its
/// device, so an operation may have two halves: one adds to the device's work, and the function that it
/// returns is called when that is done. Nothing else may come between the two.
class shard_store {
public:
  shard_store(std::shared_ptr<const shard_layout> layout, std::vector<row_store> tables)
      : layout_{std::move(layout)},
        tables_{layout_, std::move(tables)},
        relays_buffers_{static_cast<std::size_t>(layout_->dense_pieces())} {}

  /// Pieces with no values yet that have applied nothing since `service` started, and empty tables.
  [[nodiscard]] static shard_values<row_store> blank(const shard_layout& layout,
                                                     const proto::Service& service,
                                                     std::span<const int> pieces);
  /// Gives the dense ones their weights from `parts`, which has each parameter's part in each of them in
  /// turn.
  static void fill(const shard_layout& layout, std::span<const array> parts, shard_values<row_store>& values);

  [[nodiscard]] const std::map<int, piece_progress>& pieces() const noexcept { return pieces_; }
  [[nodiscard]] bool has_applied(int piece, const proto::Record& record) const {
    return pieces_.at(piece).ledger.at(record.streams(0)) >= record.number();
  }

  /// It may replace an older copy of a piece that the shard does not own.
  void add(const piece_values& values, shard_work& work);
  void drop(std::span<const int> pieces, shard_work& work);
  /// Its arrays are whole when the work is done.
  [[nodiscard]] piece_values copy_out(int piece, bool with_rows, shard_work& work) const;
  [[nodiscard]] std::vector<table_contents<row_pages>> share_rows() const;
  /// Gives up all that it holds for other values of the same pieces.
  void replace(shard_values<row_store> values, shard_work& work);

  /// Starts a generation. The tables' limits and this shard's votes count only these pieces.
  void own(std::span<const int> pieces);

  /// Sets room aside for the new rows, under `voter`, until that is given to `release`.
  [[nodiscard]] std::function<proto::Vote()> vote(std::span<const piece_update> updates, int voter,
                                                  shard_work& work);
  void release(int voter) { tables_.release(voter); }

  /// Applies `updates` unless the record forbids, and then reads for `readers`.
  [[nodiscard]] std::function<void()> apply(const proto::Record& record,
                                            std::span<const piece_update> updates,
                                            std::span<exchange* const> readers, shard_work& work);

  /// The answer to a request whose pull `apply` has read for.
  [[nodiscard]] message<proto::Exchanged> answer(const exchange& reader) const;

private:
  void start_tables(const piece_update& update, const proto::Record& record, shard_work& work);
  void read_tables(const exchange& reader, message<proto::Exchanged>& answer) const;

  std::shared_ptr<const shard_layout> layout_;
  shard_tables tables_;
  std::map<int, piece_progress> pieces_;
  buffer_pool buffers_;
  buffer_pool relays_buffers_;  // Relays ask for many pieces at once, each by itself.
  std::vector<int> owned_;
};

}  // namespace troupe
