#include <troupe/actors/parameters/tables/shard_tables.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

/// A matrix for each slot.
std::vector<array> gather(std::span<float* const> rows, const row_pages& shape) {
  std::vector<array> slots;
  for (std::int64_t slot = 0; slot < shape.slots(); ++slot) {
    slots.push_back(array::allocate({element_type::float32, {std::ssize(rows), shape.width()}}));
    float* next = slots.back().writable().values<float>().data();
    for (const float* row : rows) {
      next = std::copy_n(row + (slot * shape.width()), shape.width(), next);
    }
  }
  return slots;
}

void scatter(std::span<const array> slots, std::span<float* const> rows, std::int64_t width) {
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    const float* next = slots[slot].values<float>().data();
    for (float* row : rows) {
      std::copy_n(std::exchange(next, next + width), width, row + (slot * width));
    }
  }
}

}  // namespace

void shard_tables::own(std::span<const int> pieces) {
  reserved_.clear();
  owned_buckets_ = layout_->buckets_in(pieces);
  is_owned_ = layout_->keys_of(pieces);
}

result<void> shard_tables::reserve(int voter, const table_update& rows) {
  const proto::Catalog::Table& limits = layout_->contents().wire().tables(rows.table);
  const row_store& store = stores_[rows.table];
  if (limits.memory_limit() == 0) {
    return {};
  }
  std::int64_t added = store.count_due(key_span::of(rows.sums.keys));
  for (const row_batch& edit : rows.edits) {
    added += edit.values.size() > 0 ? store.count_missing(key_span::of(edit.keys)) : 0;
  }
  std::int64_t count = store.count_in(owned_buckets_);
  for (const auto& [other, reserved] : reserved_[rows.table]) {
    count += reserved;
  }
  if (added > 0 && count + added > limits.memory_limit() / store.rows().row_bytes()) {
    return make_error(errc::out_of_memory,
                      "table '{}' is full on a shard: {} new rows beside {}, at {} bytes each, exceed its "
                      "'memory_limit' of {}; raise that, or add shards",
                      limits.name(), added, count, store.rows().row_bytes(), limits.memory_limit());
  }
  reserved_[rows.table][voter] += added;
  return {};
}

void shard_tables::release(int voter) {
  for (auto& [table, voters] : reserved_) {
    voters.erase(voter);
  }
}

void shard_tables::start(const table_update& rows, std::span<const int> pieces, const optimizer_step& step,
                         const proto::Record& record, shard_work& work) {
  open_update& update = open_.emplace_back(rows, layout_->buckets_in(pieces), step.number);
  if (!changes_values(record) || rows.sums.keys.size() == 0) {
    return;
  }
  row_store& store = stores_[rows.table];
  const row_batch& sums = update.rows.sums = store.admit(rows.sums, step.number);
  const std::vector<float*> opened = store.open(key_span::of(sums.keys), step.number);
  const int optimizer = layout_->contents().wire().tables(rows.table).optimizer();
  if (const cpu::row_update* rule = work.row_update_of(optimizer, step, record)) {
    cpu::update_rows(*rule, opened, sums.values.values<float>().data(), store.rows().width());
  } else if (!opened.empty()) {
    update.slots = gather(opened, store.rows());
    work.update(optimizer, update.slots, sums.values, step, record);
  }
}

void shard_tables::finish() {
  for (const auto& [rows, buckets, version, slots] : std::exchange(open_, {})) {
    row_store& store = stores_[rows.table];
    if (!slots.empty()) {
      scatter(slots, store.open(key_span::of(rows.sums.keys), version), store.rows().width());
    }
    for (const row_batch& edit : rows.edits) {
      store.edit(edit, version);
    }
    store.evict(buckets, version);
  }
}

}  // namespace troupe
