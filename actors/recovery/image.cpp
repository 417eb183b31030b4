#include <troupe/actors/recovery/image.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <iterator>
#include <utility>

namespace troupe {
namespace {

std::vector<array> assemble_segment(const shard_layout::segment& home, std::span<const image> parts) {
  std::vector<array> slots;
  std::int64_t found = 0;
  for (const image& part : parts) {
    for (const image::piece& piece : part.dense_part(home.elements).pieces) {
      if (piece.elements().size() == home.elements.size()) {
        return piece.slots;
      }
      slots.reserve(piece.slots.size());
      while (slots.size() < piece.slots.size()) {
        slots.push_back(array::allocate(home.spec));
      }
      for (std::size_t slot = 0; slot < piece.slots.size(); ++slot) {
        array_view{piece.slots[slot]}.copy_to(piece.elements().of(slots[slot], home.elements).writable());
      }
      found += piece.elements().size();
    }
  }
  if (found != home.elements.size()) {
    fail(errc::invalid_state, "the snapshot has {} of the {} elements from position {} on", found,
         home.elements.size(), home.elements.first);
  }
  return slots;
}

}  // namespace

image image::from(const proto::Image& body, std::span<const array> arrays) {
  image made{.versions = {body.versions().begin(), body.versions().end()}};
  for (const proto::Image::Piece& piece : body.pieces()) {
    made.pieces.push_back({piece.first(), {arrays.begin(), arrays.begin() + piece.slots()}});
    arrays = arrays.subspan(piece.slots());
  }
  for (; !arrays.empty(); arrays = arrays.subspan(3)) {
    made.tables.push_back({arrays[0], arrays[1], arrays[2]});
  }
  return made;
}

message<proto::Image> image::pack() const {
  message<proto::Image> packed;
  packed.body.mutable_versions()->Add(versions.begin(), versions.end());
  for (const auto& [first, slots] : pieces) {
    proto::Image::Piece& entry = *packed.body.add_pieces();
    entry.set_first(first);
    entry.set_slots(static_cast<int>(slots.size()));
    std::ranges::copy(slots, std::back_inserter(packed.arrays));
  }
  for (const auto& [places, keys, values] : tables) {
    packed.arrays.insert(packed.arrays.end(), {places, keys, values});
  }
  return packed;
}

image image::dense_part(const range& wanted) const {
  image part{.versions = versions};
  for (const piece& whole : pieces) {
    if (const range common = whole.elements().within(wanted); common.size() > 0) {
      std::ranges::transform(whole.slots, std::back_inserter(part.pieces.emplace_back(common.first).slots),
                             [&](const array& slot) { return common.of(slot, whole.elements()); });
    }
  }
  return part;
}

row_changes rows_for(const row_pages& rows, int shard, int shards) {
  std::vector<std::size_t> places;
  for (std::size_t place = 0; place < rows.keys().size(); ++place) {
    if (shard_of_key(rows.keys()[place], shards) == shard) {
      places.push_back(place);
    }
  }
  buffer_pool once;
  return rows.gather({}, places, once);
}

shard_values<row_store> assemble(const shard_layout& layout, std::vector<image> parts) {
  shard_values<row_store> values{.versions = parts.at(0).versions};
  const auto& tables = layout.contents.wire().tables();
  values.versions.resize(layout.contents.parameters() + tables.size());  // First weights come with none.
  values.segments.reserve(layout.segments.size());
  for (const shard_layout::segment& home : layout.segments) {
    values.segments.push_back(assemble_segment(home, parts));
  }
  for (const proto::Catalog::Table& table : tables) {
    values.tables.emplace_back(table, layout.slots_of(table.optimizer()).size());
  }
  for (image& part : parts) {
    for (std::size_t table = 0; table < part.tables.size(); ++table) {
      values.tables[table].adopt(std::exchange(part.tables[table], {}));
    }
  }
  return values;
}

}  // namespace troupe
