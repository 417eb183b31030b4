#include <troupe/actors/checkpoints/format/table_file.hpp>
#include <troupe/messages/text/fail.hpp>

#include <cstring>

namespace troupe {
namespace {

/// Keys with their places. They rise, so that the files of several shards can be merged as streams.
using row_order = std::vector<std::pair<std::uint64_t, std::size_t>>;

/// `bytes_of` gives a row's part, from its place.
template <class BytesOf>
tensor_source column(std::string name, array_spec spec, const std::shared_ptr<const row_order>& order,
                     BytesOf bytes_of) {
  spec.shape.insert(spec.shape.begin(), std::ssize(*order));
  return {std::move(name), std::move(spec), [order, bytes_of](const byte_sink& sink) {
            for (const auto& [key, place] : *order) {
              sink(std::as_bytes(bytes_of(place)));
            }
          }};
}

saved_rows add_rows(std::vector<tensor_source>& tensors, const row_names& name, const table_saving& how,
                    const row_pages& rows, bool is_signed) {
  const auto written = std::make_shared<row_order>();
  const auto unchanged = std::make_shared<row_order>();
  for (std::size_t place = 0; place < rows.keys().size(); ++place) {
    if (const std::uint64_t key = rows.keys()[place]; how.is_saved(key)) {
      (how.base_version >= rows.stamps()[place] ? unchanged : written)->emplace_back(key, place);
    }
  }
  std::ranges::sort(*written);
  std::ranges::sort(*unchanged);
  const auto key_at = [&rows](std::size_t place) { return rows.keys().subspan(place, 1); };
  tensors.push_back(column(name(row_names::keys), {key_type(is_signed), {}}, written, key_at));
  if (!unchanged->empty()) {
    tensors.push_back(column(name(row_names::unchanged), {key_type(is_signed), {}}, unchanged, key_at));
  }
  tensors.push_back(column(name(row_names::stamps), {element_type::int64, {}}, written,
                           [&rows](std::size_t place) { return rows.stamps().subspan(place, 1); }));
  for (std::int64_t slot = 0; slot < rows.slots(); ++slot) {
    const std::int64_t width = rows.slot_width(slot);
    tensors.push_back(column(name(how.slots.at(slot)), {element_type::float32, {width}}, written,
                             [&rows, slot, width](auto place) {
                               return std::span{rows.row(place) + (slot * rows.width()),
                                                static_cast<std::size_t>(width)};
                             }));
  }
  return {std::ssize(*written) + std::ssize(*unchanged), std::ssize(*unchanged)};
}

void copy_exactly(std::span<const std::byte> source, void* target, std::int64_t bytes) {
  if (std::ssize(source) != bytes) {
    refuse("a stored row has {} bytes where {} belong", source.size(), bytes);
  }
  std::memcpy(target, source.data(), bytes);
}

/// It calls `now_and_then` at the end too.
void read_rows(const stored_rows& stored, std::vector<std::string> parts, const table_loading& how,
               row_set& set, const std::function<void()>& now_and_then) {
  constexpr std::int64_t lot_bytes = std::int64_t{4} << 20;
  const row_pages& shape = set.pages();
  const std::int64_t slots = std::ssize(parts);
  const bool has_stamps = stored.has(row_names::stamps);
  if (has_stamps) {
    parts.emplace_back(row_names::stamps);
  }
  std::int64_t bytes = 0;
  stored.for_each(parts, [&](std::uint64_t key, const stored_rows::reader& read) {
    if (!how.is_held(key)) {
      return;
    }
    std::int64_t stamp = how.stored_version;
    if (has_stamps) {
      copy_exactly(read(slots), &stamp, sizeof stamp);
    }
    float* row = set.writable_row(set.put(key, stamp - how.stored_version + how.version));
    for (std::int64_t slot = 0; slot < slots; ++slot) {
      copy_exactly(read(slot), row + (slot * shape.width()),
                   shape.slot_width(slot) * std::int64_t{sizeof(float)});
    }
    std::fill(row + std::min(slots * shape.width(), shape.floats()), row + shape.floats(), 0.0F);
    bytes += shape.row_bytes();
    if (bytes > lot_bytes) {
      bytes = 0;
      now_and_then();
    }
  });
  now_and_then();
}

}  // namespace

saved_rows add_table(std::vector<tensor_source>& tensors, const table_saving& how,
                     const table_contents<row_pages>& contents) {
  if (how.table.admit_after() > 0) {
    add_rows(tensors, {how.table.name(), true}, {how.table, {row_names::counts}, how.is_saved},
             contents.candidates, contents.is_signed);
  }
  return add_rows(tensors, {how.table.name()}, how, contents.rows, contents.is_signed);
}

void read_table(const std::function<stored_rows(const row_names&)>& rows_of, const table_loading& how,
                row_store& store) {
  const proto::Catalog::Table& table = how.table;
  const auto keep_limits = [&] {
    store.evict(how.held_buckets, how.version);
    if (table.memory_limit() > 0 &&
        store.count_in(how.owned_buckets) > table.memory_limit() / store.rows().row_bytes()) {
      fail(errc::out_of_memory,
           "the stored rows of table '{}' exceed its 'memory_limit' of {} on a shard; raise that, or add "
           "shards",
           table.name(), table.memory_limit());
    }
  };
  const stored_rows rows = rows_of({table.name()});
  read_rows(rows, how.slots, how, store.rows_to_load(rows.is_signed()), keep_limits);
  if (table.admit_after() > 0) {
    read_rows(rows_of({table.name(), true}), {row_names::counts}, how, store.candidates_to_load(),
              keep_limits);
  }
}

row_store read_whole_table(const stored_model& stored, const std::string& name) {
  const stored_model::weight& entry = stored.tables().at(name);
  proto::Catalog::Table table;
  table.set_name(name);
  table.set_width(entry.spec.shape.at(1));
  table.set_seed(entry.seed);
  table.set_bound(entry.bound);
  row_store store{table, table.width(), 1};
  read_table(std::bind_front(&stored_model::rows_of, &stored),
             {table, {"Weights"}, 0, 0, [](std::uint64_t) { return true; }}, store);
  return store;
}

void add_exported_table(std::vector<tensor_source>& tensors, const stored_model& stored,
                        const std::string& name) {
  const stored_rows rows = stored.rows_of({name});
  const auto write = [rows](const std::string& part, const byte_sink& sink) {
    // The files have the negative keys last.
    for (const bool negative : rows.is_signed() ? std::vector{true, false} : std::vector{false}) {
      rows.for_each({part},
                    [&, is_signed = rows.is_signed()](std::uint64_t key, const stored_rows::reader& read) {
                      if (negative == (is_signed && static_cast<std::int64_t>(key) < 0)) {
                        sink(part == row_names::keys ? std::as_bytes(std::span{&key, 1}) : read(0));
                      }
                    });
    }
  };
  const array_spec& spec = stored.tables().at(name).spec;
  tensors.push_back({name + ".keys",
                     {key_type(rows.is_signed()), {spec.shape.at(0)}},
                     std::bind_front(write, row_names::keys)});
  tensors.push_back({name, spec, std::bind_front(write, "Weights")});
}

}  // namespace troupe
