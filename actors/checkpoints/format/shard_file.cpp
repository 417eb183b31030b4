#include <troupe/actors/checkpoints/format/shard_file.hpp>
#include <troupe/actors/checkpoints/format/table_file.hpp>
#include <troupe/runtime/loop/future_state.hpp>

namespace troupe {
namespace {

constexpr std::int64_t key_and_stamp_bytes = 16;

/// The folder may have been moved, or another client may have saved that step again.
bool finds_base(disk& files, const proto::Save& order) {
  if (order.base().empty()) {
    return false;
  }
  const auto found = detail::attempt([&] { return checksum_of(files.read_all(order.base())); });
  return found && found.value() == order.base_checksum();
}

/// Calls `visit(parameter, its first element here, its part of a variable of the segment)`.
template <class Visit>
void for_each_part(const catalog& contents, const shard_layout::segment& home, const array& variable,
                   const Visit& visit) {
  for (int parameter = home.first; parameter < home.end; ++parameter) {
    const range whole = contents.elements(parameter);
    if (const range piece = whole.within(home.elements); piece.size() > 0) {
      visit(contents.name(parameter), piece.first - whole.first, piece.of(variable, home.elements));
    }
  }
}

std::vector<int> pieces_in(std::span<const piece_values> values) {
  std::vector<int> pieces;
  std::ranges::transform(values, std::back_inserter(pieces), &piece_values::piece);
  return pieces;
}

table_loading loading_of(const shard_layout& layout, int table, std::span<const int> owned,
                         std::span<const piece_values> values) {
  const std::vector<int> held = pieces_in(values);
  const proto::Catalog::Table& entry = layout.contents().wire().tables(table);
  // The buckets come last, and start with one version.
  const std::int64_t version =
      held.empty() || layout.is_dense(held.back()) ? 0 : values.back().progress.versions[table];
  return {entry,
          layout.slots_of(entry.optimizer()),
          version,
          version,
          layout.keys_of(held),
          layout.buckets_in(held),
          layout.buckets_in(owned)};
}

void warm_up_segment(const stored_model& stored, const proto::WarmStart& plan, const catalog& contents,
                     const shard_layout::segment& home, std::vector<array>& variables) {
  variables.front() = array::copy_of(variables.front());
  while (plan.optimizer_state() && variables.size() < home.slots.size()) {
    variables.push_back(array::zeros(home.spec));
  }
  for (std::size_t slot = 0; slot < variables.size(); ++slot) {
    const int least_use = slot == 0 ? proto::WarmStart::WEIGHTS : proto::WarmStart::ALL_SLOTS;
    for_each_part(contents, home, variables[slot],
                  [&](const std::string& name, std::int64_t first, const array& part) {
                    if (plan.uses(contents.parameter_named(name)) >= least_use) {
                      stored.read(home.slots[slot], stored.weights().at(name), first, part);
                    }
                  });
  }
}

}  // namespace

proto::Saved write_shard(disk& files, const proto::Save& order, const shard_layout& layout,
                         shard_snapshot copied) {
  const catalog& contents = layout.contents();
  proto::Saved saved;
  saved.mutable_versions()->Resize(contents.parameters() + contents.wire().tables_size(), 0);
  std::vector<tensor_source> tensors;
  for (const piece_values& values : copied.pieces) {
    auto slots = values.segments.begin();
    for (const shard_layout::segment& home : layout.segments_of(values.piece)) {
      for (std::size_t slot = 0; slot < home.slots.size(); ++slot) {
        for_each_part(
            contents, home, (*slots)[slot],
            [&](const std::string& name, std::int64_t first, const array& part) {
              tensors.push_back(tensor_of(stored_tensors::piece_name(home.slots[slot], first, name), part));
            });
      }
      ++slots;
    }
    const auto versions = saved.mutable_versions()->begin() + layout.versioned(values.piece).first;
    std::ranges::transform(values.progress.versions,
                           std::ranges::subrange{versions, saved.mutable_versions()->end()}, versions,
                           std::ranges::max);
    for (int table = 0; !layout.is_dense(values.piece) && table < std::ssize(copied.tables); ++table) {
      const std::int64_t own = values.progress.versions[table];
      std::int64_t& least = saved.mutable_least_versions()->insert({table, own}).first->second;
      least = std::min(least, own);
    }
    saved.set_last_number(std::max(saved.last_number(), std::ranges::max(values.progress.ledger)));
  }
  const key_filter is_saved = layout.keys_of(pieces_in(copied.pieces));
  copied.pieces.clear();  // Each array goes once it is written, which spares its device a copy.
  const bool has_base = finds_base(files, order);
  for (int i = 0; i < std::ssize(copied.tables); ++i) {
    const proto::Catalog::Table& table = contents.wire().tables(i);
    const auto [all, unchanged] =
        add_table(tensors,
                  {table, layout.slots_of(table.optimizer()), is_saved,
                   has_base ? std::optional{order.base_versions().at(i)} : std::nullopt},
                  copied.tables[i]);
    saved.add_rows(all);
    saved.set_row_bytes(saved.row_bytes() +
                        (all * (copied.tables[i].rows.row_bytes() + key_and_stamp_bytes)));
    saved.set_needs_base(saved.needs_base() || unchanged > 0);
  }
  const file_digest digest = save_tensors(files, order.file(), std::move(tensors));
  saved.set_bytes(digest.bytes);
  saved.set_checksum(digest.checksum);
  return saved;
}

void read_shard(disk& files, const shard_layout& layout, const proto::StoredValues& source,
                std::span<const int> owned, shard_values<row_store>& values) {
  const catalog& contents = layout.contents();
  const stored_tensors stored{files, {source.files().begin(), source.files().end()}};
  for (piece_values& piece : values.pieces) {
    piece.is_own = true;
    const auto [first_version, end] = layout.versioned(piece.piece);
    piece.progress.versions.assign(source.versions().begin() + first_version,
                                   source.versions().begin() + end);
    for (const shard_layout::segment& home : layout.segments_of(piece.piece)) {
      std::vector<array>& variables = piece.segments.emplace_back();
      for (const std::string& slot : home.slots) {
        variables.push_back(contents.has_gaps() ? array::zeros(home.spec) : array::allocate(home.spec));
        for_each_part(contents, home, variables.back(),
                      [&](const std::string& name, std::int64_t first, const array& part) {
                        stored.read(slot, name, first, part);
                      });
      }
    }
  }
  for (int i = 0; i < contents.wire().tables_size(); ++i) {
    read_table(std::bind_front(&stored_tensors::rows_of, &stored),
               loading_of(layout, i, owned, values.pieces), values.tables[i]);
  }
}

void warm_up_shard(disk& files, const shard_layout& layout, const proto::WarmStart& plan,
                   std::span<const int> owned, shard_values<row_store>& values) {
  const catalog& contents = layout.contents();
  const stored_model stored{files, plan.source()};
  for (piece_values& piece : values.pieces) {
    const auto [first, end] = layout.versioned(piece.piece);
    for (int number = first; number < end; ++number) {
      if (plan.uses(number) == proto::WarmStart::ALL_SLOTS) {
        const int table = number - contents.parameters();
        piece.progress.versions[number - first] =
            table < 0 ? stored.weights().at(contents.name(number)).version
                      : stored.tables().at(contents.wire().tables(table).name()).version;
      }
    }
    piece.is_own = true;
    auto variables = piece.segments.begin();
    for (const shard_layout::segment& home : layout.segments_of(piece.piece)) {
      warm_up_segment(stored, plan, contents, home, *variables++);
    }
  }
  for (int i = 0; i < contents.wire().tables_size(); ++i) {
    if (const int use = plan.uses(contents.parameters() + i); use != proto::WarmStart::NOTHING) {
      table_loading how = loading_of(layout, i, owned, values.pieces);
      how.stored_version = stored.tables().at(how.table.name()).version;
      how.slots.resize(use == proto::WarmStart::ALL_SLOTS ? how.slots.size() : 1);
      read_table(std::bind_front(&stored_model::rows_of, &stored), how, values.tables[i]);
    }
  }
}

void read_served(disk& files, const shard_layout& layout, const std::filesystem::path& place,
                 shard_values<row_store>& values) {
  for (piece_values& piece : values.pieces) {
    for (const shard_layout::segment& home : layout.segments_of(piece.piece)) {
      piece.segments.push_back({array::zeros(home.spec)});
    }
  }
  proto::WarmStart all;  // The catalog's optimizers have only the one slot.
  all.set_source(place);
  all.mutable_uses()->Resize(layout.contents().parameters() + layout.contents().wire().tables_size(),
                             proto::WarmStart::ALL_SLOTS);
  warm_up_shard(files, layout, all, {}, values);
}

}  // namespace troupe
