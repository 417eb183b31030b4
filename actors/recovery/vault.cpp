#include <troupe/actors/recovery/vault.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <iterator>

namespace troupe {

message<proto::KeepCopy> vault::keep_own(snapshot_id id, const shard_layout& layout,
                                         const shard_values<row_pages>& values, const shared_tables& tables,
                                         std::uint64_t backup) {
  message<proto::KeepCopy> copy;
  *copy.body.mutable_snapshot() = to_proto(id);
  copy.body.set_shard(layout.shard);
  if (!own_.empty()) {
    // No snapshot is started before the last is committed, but the news of that may still be on its way.
    const auto& [last_id, last] = *own_.rbegin();
    if (last.tables == tables && last.backup == backup) {
      *copy.body.mutable_base() = to_proto(last_id);
      commit(last_id);
    }
  }

  own_part made{layout.shard, layout.shards, backup, {.versions = values.versions}, tables};
  for (std::size_t i = 0; i < layout.segments.size(); ++i) {
    made.dense.pieces.push_back({layout.segments[i].elements.first, values.segments[i]});
  }
  image sent = made.dense;
  for (row_store& table : *tables) {
    if (backup != 0) {
      sent.tables.push_back(table.changes(!copy.body.has_base()));
    }
    made.marks.push_back(table.mark());
  }
  own_.insert_or_assign(id, std::move(made));

  message<proto::Image> packed = sent.pack();
  copy.body.mutable_image()->Swap(&packed.body);
  // Lent, they do not count as a backlog, which would pause the shard. Nobody writes to them.
  std::ranges::transform(packed.arrays, std::back_inserter(copy.arrays), array_sharing::lend);
  return copy;
}

void vault::keep_copy(const message<proto::KeepCopy>& copy) {
  copied_part made{image::from(copy.body.image(), copy.arrays)};
  if (copy.body.has_base()) {
    commit(from_proto(copy.body.base()));
    made.rows = copies_.at({from_proto(copy.body.base()), copy.body.shard()}).rows;
  } else {
    made.rows = std::make_shared<std::vector<row_pages>>();
    for (const row_changes& table : made.contents.tables) {
      made.rows->emplace_back(table.values.shape().at(1), 1);
    }
  }
  copies_.insert_or_assign({from_proto(copy.body.snapshot()), copy.body.shard()}, std::move(made));
}

void vault::commit(snapshot_id id) {
  own_.erase(own_.begin(), own_.lower_bound(id));
  copies_.erase(copies_.begin(), copies_.lower_bound({id, 0}));
  if (const auto own = own_.find(id); own != own_.end()) {
    for (std::size_t table = 0; table < own->second.marks.size(); ++table) {
      (*own->second.tables)[table].forget_before(own->second.marks[table]);
    }
  }
  for (auto copy = copies_.begin(); copy != copies_.end() && copy->first.first == id; ++copy) {
    const std::vector<row_changes> changes = std::exchange(copy->second.contents.tables, {});
    for (std::size_t table = 0; table < changes.size(); ++table) {
      (*copy->second.rows)[table].apply(changes[table]);
    }
  }
}

void vault::go_back(std::optional<snapshot_id> id) {
  std::erase_if(own_, [&](const auto& entry) { return entry.first != id; });
  std::erase_if(copies_, [&](const auto& entry) { return entry.first.first != id; });
  if (id) {
    commit(*id);
  }
  for (const auto& [kept, own] : own_) {
    for (std::size_t table = 0; table < own.marks.size(); ++table) {
      (*own.tables)[table].roll_back(own.marks[table]);
    }
  }
}

vault::part vault::read(int shard) const {
  if (!own_.empty() && own_.begin()->second.shard == shard) {
    part found{own_.begin()->second.dense};
    std::ranges::transform(*own_.begin()->second.tables, std::back_inserter(found.rows), &row_store::rows);
    return found;
  }
  const auto copy = std::ranges::find(copies_, shard, [](const auto& entry) { return entry.first.second; });
  if (copy == copies_.end()) {
    fail(errc::invalid_state, "this node does not have shard {}'s part of the snapshot", shard);
  }
  return {copy->second.contents, *copy->second.rows};
}

shared_tables vault::tables_for(const shard_layout& layout) const {
  const bool fits = !own_.empty() && own_.begin()->second.shard == layout.shard &&
                    own_.begin()->second.shards == layout.shards;
  return fits ? own_.begin()->second.tables : nullptr;
}

}  // namespace troupe
