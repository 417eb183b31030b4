#include <troupe/actors/checkpoints/format/shard_file.hpp>
#include <troupe/actors/checkpoints/format/stored_tensors.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

/// Calls `visit(parameter, its first element here, its part of a variable of the segment)`.
template <class Visit>
void for_each_piece(const catalog& contents, const shard_layout::segment& home, const array& variable,
                    const Visit& visit) {
  for (int parameter = home.first; parameter < home.end; ++parameter) {
    const range whole = contents.elements(parameter);
    if (const range piece = whole.within(home.elements); piece.size() > 0) {
      visit(contents.name(parameter), piece.first - whole.first, piece.of(variable, home.elements));
    }
  }
}

/// In order of their keys, so that the files of several shards can be merged as streams.
void add_rows(std::vector<tensor_source>& tensors, const std::string& table,
              const std::vector<std::string>& slots, const row_pages& rows) {
  const auto order = std::make_shared<std::vector<std::pair<std::uint64_t, std::size_t>>>();
  order->reserve(rows.keys().size());
  for (const std::uint64_t key : rows.keys()) {
    order->emplace_back(key, order->size());
  }
  std::ranges::sort(*order);
  tensors.push_back({stored_tensors::keys_name(table),
                     {element_type::uint64, {std::ssize(*order)}},
                     [order](const byte_sink& sink) {
                       for (const auto& [key, place] : *order) {
                         sink(std::as_bytes(std::span{&key, 1}));
                       }
                     }});
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    tensors.push_back({stored_tensors::rows_name(slots[slot], table),
                       {element_type::float32, {std::ssize(*order), rows.width()}},
                       [order, slot, &rows](const byte_sink& sink) {
                         for (const auto& [key, place] : *order) {
                           sink(std::as_bytes(std::span{rows.row(place) + (slot * rows.width()),
                                                        static_cast<std::size_t>(rows.width())}));
                         }
                       }});
  }
}

void read_rows(const tensor_file& file, const shard_layout& layout, const proto::Catalog::Table& table,
               row_store& store) {
  const std::vector<std::string> slots = layout.slots_of(table.optimizer());
  const std::int64_t width = table.width();
  const std::int64_t count = file.spec(stored_tensors::keys_name(table.name())).size();
  const std::int64_t chunk = std::max<std::int64_t>((std::int64_t{1} << 20) / width, 1);
  std::vector<float> values;
  for (std::int64_t first = 0; first < count; first += chunk) {
    std::vector<std::uint64_t> keys(std::min(chunk, count - first));
    file.read(stored_tensors::keys_name(table.name()), first, keys);
    const auto is_foreign = [&](std::uint64_t key) {
      return shard_of_key(key, layout.shards) != layout.shard;
    };
    std::vector<std::uint64_t> own;
    std::ranges::remove_copy_if(keys, std::back_inserter(own), is_foreign);
    const row_store::batch taken = store.take(own);
    values.resize(keys.size() * width);
    for (std::size_t slot = 0; slot < slots.size() && !own.empty(); ++slot) {
      file.read(stored_tensors::rows_name(slots[slot], table.name()), first * width, values);
      float* next = taken.slots[slot].writable().values<float>().data();
      for (std::size_t row = 0; row < keys.size(); ++row) {
        next = is_foreign(keys[row]) ? next : std::copy_n(&values[row * width], width, next);
      }
    }
    store.put_back(taken);
    if (table.memory_limit() > 0 &&
        std::ssize(store.rows().keys()) > table.memory_limit() / store.rows().row_bytes()) {
      fail(errc::out_of_memory,
           "the stored rows of table '{}' exceed its 'memory_limit' of {} on shard {}; raise that, or add "
           "shards",
           table.name(), table.memory_limit(), layout.shard);
    }
  }
}

}  // namespace

proto::Saved write_shard(disk& files, const std::filesystem::path& file, const shard_layout& layout,
                         const shard_values<row_pages>& snapshot) {
  proto::Saved saved;
  std::vector<tensor_source> tensors;
  for (std::size_t i = 0; i < layout.segments.size(); ++i) {
    const shard_layout::segment& home = layout.segments[i];
    for (std::size_t slot = 0; slot < home.slots.size(); ++slot) {
      for_each_piece(
          layout.contents, home, snapshot.segments[i][slot],
          [&](const std::string& name, std::int64_t first, const array& piece) {
            tensors.push_back(tensor_of(stored_tensors::piece_name(home.slots[slot], first, name), piece));
          });
    }
  }
  for (int i = 0; i < std::ssize(snapshot.tables); ++i) {
    const proto::Catalog::Table& table = layout.contents.wire().tables(i);
    add_rows(tensors, table.name(), layout.slots_of(table.optimizer()), snapshot.tables[i]);
    saved.add_rows(std::ssize(snapshot.tables[i].keys()));
  }
  const file_digest digest = save_tensors(files, file, std::move(tensors));
  saved.set_bytes(digest.bytes);
  saved.set_checksum(digest.checksum);
  saved.mutable_versions()->Add(snapshot.versions.begin(), snapshot.versions.end());
  return saved;
}

shard_values<row_store> read_shard(disk& files, const shard_layout& layout, const proto::Stage& source) {
  const stored_tensors stored{files, {source.files().begin(), source.files().end()}};
  shard_values<row_store> values{.versions = {source.versions().begin(), source.versions().end()}};
  for (const shard_layout::segment& home : layout.segments) {
    std::vector<array>& variables = values.segments.emplace_back();
    for (const std::string& slot : home.slots) {
      variables.push_back(layout.contents.has_gaps() ? array::zeros(home.spec) : array::allocate(home.spec));
      for_each_piece(layout.contents, home, variables.back(),
                     [&](const std::string& name, std::int64_t first, const array& piece) {
                       stored.read(slot, name, first, piece);
                     });
    }
  }
  for (const proto::Catalog::Table& table : layout.contents.wire().tables()) {
    row_store& store = values.tables.emplace_back(table, layout.slots_of(table.optimizer()).size());
    for (const tensor_file& file : stored.files()) {
      read_rows(file, layout, table, store);
    }
  }
  return values;
}

}  // namespace troupe
