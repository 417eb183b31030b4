#include <troupe/actors/checkpoints/format/shard_file.hpp>
#include <troupe/actors/checkpoints/format/stored_model.hpp>
#include <troupe/actors/checkpoints/format/stored_tensors.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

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

/// In order of their keys, so that the files of several shards can be merged as streams.
std::int64_t add_rows(std::vector<tensor_source>& tensors, const std::string& table,
                      const std::vector<std::string>& slots, const row_pages& rows,
                      const key_filter& is_saved) {
  const auto order = std::make_shared<std::vector<std::pair<std::uint64_t, std::size_t>>>();
  order->reserve(rows.keys().size());
  for (std::size_t place = 0; place < rows.keys().size(); ++place) {
    if (is_saved(rows.keys()[place])) {
      order->emplace_back(rows.keys()[place], place);
    }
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
  return std::ssize(*order);
}

/// Reads the first of a row's slots. It calls `on_chunk` with the keys of each lot.
void read_rows(const stored_tensors::row_source& source, std::span<const std::string> slots,
               const key_filter& is_held, row_store& store,
               const std::function<void(std::span<const std::uint64_t>)>& on_chunk) {
  const tensor_file& file = *source.file;
  const std::int64_t width = store.rows().width();
  const std::int64_t count = file.spec(source.keys).size();
  const std::int64_t chunk = std::max<std::int64_t>((std::int64_t{1} << 20) / width, 1);
  std::vector<float> values;
  for (std::int64_t first = 0; first < count; first += chunk) {
    std::vector<std::uint64_t> keys(std::min(chunk, count - first));
    file.read(source.keys, first, keys);
    std::vector<std::uint64_t> own;
    std::ranges::copy_if(keys, std::back_inserter(own), is_held);
    const row_store::batch taken = store.take(own);
    values.resize(keys.size() * width);
    for (std::size_t slot = 0; slot < slots.size() && !own.empty(); ++slot) {
      file.read(source.rows(slots[slot]), first * width, values);
      float* next = taken.slots[slot].writable().values<float>().data();
      for (std::size_t row = 0; row < keys.size(); ++row) {
        next = is_held(keys[row]) ? std::copy_n(&values[row * width], width, next) : next;
      }
    }
    store.put_back(taken);
    on_chunk(own);
  }
}

std::vector<int> pieces_in(std::span<const piece_values> values) {
  std::vector<int> pieces;
  std::ranges::transform(values, std::back_inserter(pieces), &piece_values::piece);
  return pieces;
}

void read_table(std::span<const stored_tensors::row_source> sources, const shard_layout& layout, int number,
                std::span<const std::string> slots, std::span<const int> owned,
                shard_values<row_store>& values) {
  const proto::Catalog::Table& table = layout.contents().wire().tables(number);
  row_store& store = values.tables[number];
  const key_filter is_held = layout.keys_of(pieces_in(values.pieces));
  const key_filter is_owned = layout.keys_of(owned);
  std::int64_t count = 0;
  const auto check_limit = [&](std::span<const std::uint64_t> keys) {
    count += std::ranges::count_if(keys, is_owned);
    if (table.memory_limit() > 0 && count > table.memory_limit() / store.rows().row_bytes()) {
      fail(errc::out_of_memory,
           "the stored rows of table '{}' exceed its 'memory_limit' of {} on a shard; raise that, or add "
           "shards",
           table.name(), table.memory_limit());
    }
  };
  for (const stored_tensors::row_source& source : sources) {
    read_rows(source, slots, is_held, store, check_limit);
  }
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

proto::Saved write_shard(disk& files, const std::filesystem::path& file, const shard_layout& layout,
                         const shard_values<row_pages>& copied) {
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
    saved.set_last_number(std::max(saved.last_number(), std::ranges::max(values.progress.ledger)));
  }
  const key_filter is_saved = layout.keys_of(pieces_in(copied.pieces));
  for (int i = 0; i < std::ssize(copied.tables); ++i) {
    const proto::Catalog::Table& table = contents.wire().tables(i);
    saved.add_rows(
        add_rows(tensors, table.name(), layout.slots_of(table.optimizer()), copied.tables[i], is_saved));
  }
  const file_digest digest = save_tensors(files, file, std::move(tensors));
  saved.set_bytes(digest.bytes);
  saved.set_checksum(digest.checksum);
  return saved;
}

void read_shard(disk& files, const shard_layout& layout, const proto::StoredValues& source,
                std::span<const int> owned, shard_values<row_store>& values) {
  const catalog& contents = layout.contents();
  const stored_tensors stored{files, {source.files().begin(), source.files().end()}};
  for (piece_values& piece : values.pieces) {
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
    const proto::Catalog::Table& table = contents.wire().tables(i);
    read_table(stored.rows_of(table.name()), layout, i, layout.slots_of(table.optimizer()), owned, values);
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
    auto variables = piece.segments.begin();
    for (const shard_layout::segment& home : layout.segments_of(piece.piece)) {
      warm_up_segment(stored, plan, contents, home, *variables++);
    }
  }
  for (int i = 0; i < contents.wire().tables_size(); ++i) {
    const proto::Catalog::Table& table = contents.wire().tables(i);
    if (const int use = plan.uses(contents.parameters() + i); use != proto::WarmStart::NOTHING) {
      read_table(stored.rows_of(table.name()), layout, i,
                 layout.slots_of(use == proto::WarmStart::ALL_SLOTS ? table.optimizer() : -1), owned, values);
    }
  }
}

}  // namespace troupe
