#pragma once

#include <troupe/actors/parameters/shard/shard_work.hpp>
#include <troupe/messages/arrays/buffer_pool.hpp>

#include <map>
#include <memory>

namespace troupe {

/// A shard's weights, state and versions. The dense ones are on its device, so each operation has two halves:
/// one adds to the device's work, and the function that it returns is called when that is done. Nothing else
/// may come between the two.
class shard_store {
public:
  shard_store(std::shared_ptr<const shard_layout> layout, shared_tables tables,
              std::vector<std::int64_t> versions)
      : layout_{std::move(layout)},
        shared_{std::move(tables)},
        tables_{*shared_},
        versions_{std::move(versions)} {}

  /// What a new service starts with, from this shard's piece of each parameter.
  [[nodiscard]] static shard_values<row_store> first_values(const shard_layout& layout,
                                                            std::span<const array> pieces);

  /// Sets room aside for the round's new rows, until `apply`.
  [[nodiscard]] std::function<proto::Vote()> vote(const update_round& pushed, shard_work& work);

  /// Applies a round unless its outcome forbids, and then reads for `readers`, which may hold its pushes.
  [[nodiscard]] std::function<void()> apply(const update_round& decided,
                                            const result<proto::Outcome>& outcome,
                                            std::span<exchange* const> readers, shard_work& work);

  /// The answer to a request whose pull `apply` has read for.
  [[nodiscard]] message<proto::Exchanged> answer(const exchange& reader) const;

  /// From what `shard_work::read_everything` gave, and without the tables.
  [[nodiscard]] shard_values<row_pages> dense_values(std::span<const array> variables) const;
  [[nodiscard]] const shared_tables& tables() const noexcept { return shared_; }

private:
  [[nodiscard]] update_plan plan(const update_round& pushed) const {
    return {pushed, layout_->contents, layout_->held, versions_};
  }
  [[nodiscard]] std::int64_t& table_version(int table) {
    return versions_[layout_->contents.parameters() + table];
  }
  [[nodiscard]] result<void> reserve_rows(int trainer, const table_update& rows);

  std::shared_ptr<const shard_layout> layout_;
  shared_tables shared_;
  std::vector<row_store>& tables_;
  std::vector<std::int64_t> versions_;
  buffer_pool buffers_;
  std::map<int, std::map<int, std::int64_t>> reserved_;  // By table, then by a round's first trainer.
};

}  // namespace troupe
