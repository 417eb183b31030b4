#include <troupe/actors/parameters/shard/shard_store.hpp>
#include <troupe/kernels/arithmetic/exact_sum.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

void lower(std::int64_t& least, std::int64_t version) {
  least = least < 0 ? version : std::min(least, version);
}

/// Memory that is to get the weights of some elements.
struct read_target {
  range elements;
  array memory;
  std::int64_t filled_until;
};

/// Gives arrays of the shard's own to each reader whose memory it cannot write, and to those that ask for the
/// same, the same. Returns the dense targets that have to be filled, in rising order for each reader.
std::vector<std::vector<read_target>> give_targets(std::span<exchange* const> readers,
                                                   const catalog& contents, buffer_pool& common,
                                                   buffer_pool& for_relays) {
  std::vector<const exchange*> distinct;
  std::vector<std::vector<read_target>> targets;
  for (exchange* reader : readers) {
    proto::Pull& pull = *reader->body.mutable_pull();
    buffer_pool& buffers = pull.after() > 0 ? for_relays : common;
    pull.set_in_place(reader->can_take_in_place());
    if (!pull.in_place()) {
      reader->targets.clear();
      if (!pull.tables().empty()) {
        reader->targets = carve(reader->specs_of_rows(contents),
                                [&](array_spec all) { return buffers.take(std::move(all)); });
        continue;
      }
      const auto twin = std::ranges::find_if(distinct, [&](const exchange* other) {
        const proto::Pull& earlier = other->body.pull();
        return !earlier.in_place() && same_spans(earlier.spans(), pull.spans()) &&
               std::ranges::equal(earlier.pieces(), pull.pieces());
      });
      if (twin != distinct.end()) {
        reader->targets = (*twin)->targets;
        continue;
      }
      std::vector<array_spec> specs;
      specs.reserve(reader->pulled.size());
      for (const cut& part : reader->pulled) {
        specs.push_back({contents.spec(pull.spans(part.span).first()).type, {part.elements.size()}});
      }
      reader->targets = carve(specs, [&](array_spec all) { return buffers.take(std::move(all)); });
    }
    distinct.push_back(reader);
    std::ranges::transform(reader->pulled, reader->targets, std::back_inserter(targets.emplace_back()),
                           [](const cut& part, const array& memory) {
                             return read_target{part.elements, memory, part.elements.first};
                           });
  }
  return targets;
}

/// The parts of the targets that the optimizer of `part` writes as it goes, so that they need no pass of
/// their own. It notes the gaps that this leaves before them. Stretches come in rising order.
std::vector<array> ride_along(const stretch& part, std::span<std::vector<read_target>> targets,
                              std::vector<read_target>& gaps) {
  std::vector<array> copies;
  for (std::vector<read_target>& own : targets) {
    const auto target = std::ranges::upper_bound(own, part.elements.first, {},
                                                 [](const read_target& one) { return one.elements.end; });
    if (target != own.end() && target->elements.within(part.elements).size() == part.elements.size() &&
        is_float(target->memory.type()) && master_type(target->memory.type()) == target->memory.type()) {
      if (const range gap{target->filled_until, part.elements.first}; gap.size() > 0) {
        gaps.push_back({gap, gap.of(target->memory, target->elements), gap.first});
      }
      target->filled_until = part.elements.end;
      copies.push_back(part.elements.of(target->memory, target->elements));
    }
  }
  return copies;
}

}  // namespace

shard_values<row_store> shard_store::blank(const shard_layout& layout, const proto::Service& service,
                                           std::span<const int> pieces) {
  shard_values<row_store> values;
  for (const int piece : pieces) {
    const auto [first, end] = layout.versioned(piece);
    values.pieces.push_back({piece,
                             {std::vector<std::int64_t>(end - first),
                              std::vector<std::int64_t>(service.streams(), service.first_step())}});
  }
  for (int table = 0; table < layout.contents().wire().tables_size(); ++table) {
    values.tables.push_back(layout.empty_table(table));
  }
  return values;
}

void shard_store::fill(const shard_layout& layout, std::span<const array> parts,
                       shard_values<row_store>& values) {
  const catalog& contents = layout.contents();
  auto given = parts.begin();
  for (piece_values& piece : values.pieces) {
    piece.is_own = true;
    for (const shard_layout::segment& home : layout.segments_of(piece.piece)) {
      const array& weights = piece.segments.emplace_back().emplace_back(array::allocate(home.spec));
      for (int parameter = home.first; parameter < home.end; ++parameter) {
        const range part = contents.elements(parameter).within(home.elements);
        if (part.size() == 0) {
          continue;
        }
        if (given == parts.end() || given->size() != part.size()) {
          refuse("the first values of '{}' have the wrong size", contents.name(parameter));
        }
        cpu::cast(given->type(), given->bytes().data(), weights.type(),
                  part.of(weights, home.elements).writable().writable_data(), part.size());
        ++given;
      }
    }
  }
}

void shard_store::add(const piece_values& values, shard_work& work) {
  const bool is_new = pieces_.insert_or_assign(values.piece, values.progress).second;
  work.load(values);
  for (std::size_t table = 0; table < values.rows.size(); ++table) {
    if (!is_new) {  // The older copy may have rows that have gone since.
      tables_.stores()[table].remove(layout_->keys_of({&values.piece, 1}));
    }
    tables_.stores()[table].adopt(values.rows[table]);
  }
}

void shard_store::replace(shard_values<row_store> values, shard_work& work) {
  std::ranges::move(values.tables, tables_.stores().begin());
  std::ranges::for_each(values.pieces, [&](const piece_values& piece) { add(piece, work); });
}

void shard_store::drop(std::span<const int> pieces, shard_work& work) {
  for (const int piece : pieces) {
    pieces_.erase(piece);
    work.release(piece);
  }
  if (std::ranges::any_of(pieces, [this](int piece) { return !layout_->is_dense(piece); })) {
    std::ranges::for_each(tables_.stores(), [is_dropped = layout_->keys_of(pieces)](row_store& rows) {
      rows.remove(is_dropped);
    });
  }
}

piece_values shard_store::copy_out(int piece, bool with_rows, shard_work& work) const {
  piece_values values{piece, pieces_.at(piece), work.read_slots(piece)};
  if (with_rows && !layout_->is_dense(piece)) {
    std::ranges::transform(
        tables_.stores(), std::back_inserter(values.rows),
        [is_in = layout_->keys_of({&piece, 1})](const row_store& rows) { return rows.copy_out(is_in); });
  }
  return values;
}

std::vector<table_contents<row_pages>> shard_store::share_rows() const {
  std::vector<table_contents<row_pages>> shared;
  std::ranges::transform(tables_.stores(), std::back_inserter(shared), &row_store::snapshot);
  return shared;
}

void shard_store::own(std::span<const int> pieces) {
  owned_.assign(pieces.begin(), pieces.end());
  tables_.own(pieces);
}

std::function<proto::Vote()> shard_store::vote(std::span<const piece_update> updates, int voter,
                                               shard_work& work) {
  proto::Vote own;
  const bool clipping = layout_->contents().wire().clip_norm() > 0;
  std::vector<array> blocks;
  for (const piece_update& update : updates) {
    for (const stretch& part : update.stretches) {
      if (clipping && part.elements.size() > 0 && is_float(part.gradients.front().type()) &&
          std::ranges::binary_search(owned_, update.pieces.front())) {
        blocks.push_back(work.measure(part));
      }
    }
    for (const table_update& held : update.tables) {
      const table_update rows = held.where(tables_.is_owned());
      if (const result<void> room = tables_.reserve(voter, rows); !room) {
        *own.mutable_objection() = to_proto(room.failure());
      } else if (clipping && rows.sums.keys.size() > 0) {
        blocks.push_back(work.measure(rows));
      }
    }
  }
  return [own, blocks]() mutable {
    exact_sum squares;
    for (const array& sums : blocks) {
      std::ranges::for_each(sums.values<double>(), [&](double sum) { squares.add(sum); });
    }
    const std::span digits = squares.digits();
    own.mutable_squares()->Add(digits.begin(), digits.end());
    return own;
  };
}

std::function<void()> shard_store::apply(const proto::Record& record, std::span<const piece_update> updates,
                                         std::span<exchange* const> readers, shard_work& work) {
  for (const piece_update& update : updates) {
    for (const int piece : update.pieces) {
      std::ranges::for_each(record.streams(), [&, &ledger = pieces_.at(piece).ledger](int stream) {
        ledger.at(stream) = record.number();
      });
    }
    for (const auto& [elements, values] : update.overwrites) {
      work.write(elements, values);
    }
  }
  const double clipping = clipping_divisor(record.outcome(), layout_->contents());
  std::vector<std::vector<read_target>> targets =
      give_targets(readers, layout_->contents(), buffers_, relays_buffers_);
  std::vector<read_target> unfilled;
  for (const piece_update& update : changes_values(record) ? updates : updates.first(0)) {
    for (const stretch& part : update.stretches) {
      const int piece = update.pieces.front();
      const std::span versions = std::span{pieces_.at(piece).versions}.subspan(
          part.first - layout_->parameters(piece).first, part.end - part.first);
      std::ranges::for_each(versions, [](std::int64_t& version) { ++version; });
      if (part.elements.size() > 0) {
        work.update(part, {.divisor = part.weight * clipping, .number = versions.front()}, record,
                    ride_along(part, targets, unfilled));
      }
    }
  }
  for (const piece_update& update : record.has_failure() ? updates.first(0) : updates) {
    start_tables(update, record, work);
  }
  std::ranges::for_each(targets,
                        [&](const auto& own) { unfilled.insert(unfilled.end(), own.begin(), own.end()); });
  for (const auto& [elements, memory, filled_until] : unfilled) {
    const range rest{filled_until, elements.end};
    work.read(rest, rest.of(memory, elements));
  }
  return [this] { tables_.finish(); };
}

void shard_store::start_tables(const piece_update& update, const proto::Record& record, shard_work& work) {
  const double clipping = clipping_divisor(record.outcome(), layout_->contents());
  std::vector<std::int64_t*> versions;
  for (const int piece : update.tables.empty() ? std::span<const int>{} : update.pieces) {
    versions.push_back(pieces_.at(piece).versions.data());
  }
  for (const table_update& rows : update.tables) {
    if (changes_values(record) || !rows.edits.empty()) {
      std::ranges::for_each(versions, [&](std::int64_t* own) { ++own[rows.table]; });
      tables_.start(rows, update.pieces,
                    {.divisor = rows.weight * clipping, .number = versions.front()[rows.table]}, record,
                    work);
    }
  }
}

void shard_store::read_tables(const exchange& reader, message<proto::Exchanged>& answer) const {
  const proto::Pull& pull = reader.body.pull();
  if (pull.has_listed()) {
    answer.arrays = {tables_.stores()[pull.listed()].keys_where(tables_.is_owned())};
  }
  if (pull.tables().empty()) {
    return;
  }
  auto& versions = *answer.body.mutable_versions();
  versions.Resize(pull.tables_size(), -1);
  for (auto bucket = pieces_.lower_bound(layout_->dense_pieces()); bucket != pieces_.end(); ++bucket) {
    if (owned_.empty() || std::ranges::binary_search(owned_, bucket->first)) {  // A replica may be behind.
      for (int i = 0; i < pull.tables_size(); ++i) {
        lower(versions[i], bucket->second.versions[pull.tables(i)]);
      }
    }
  }
  for (int i = 0; i < pull.tables_size(); ++i) {
    tables_.stores()[pull.tables(i)].read(key_span::of(reader.keys[i]),
                                          reader.targets.at(i).writable().values<float>());
  }
}

message<proto::Exchanged> shard_store::answer(const exchange& reader) const {
  const proto::Pull& pull = reader.body.pull();
  message<proto::Exchanged> made = reader.answer();
  if (pull.after() > 0) {  // A relay needs no versions.
    return made;
  }
  auto& versions = *made.body.mutable_versions();
  auto first_piece = pull.pieces().begin();
  for (const proto::Span& span : pull.spans()) {
    const int offset = versions.size() - span.first();
    versions.Resize(offset + span.end(), -1);
    first_piece = std::find_if(first_piece, pull.pieces().end(),
                               [&](int piece) { return layout_->parameters(piece).second > span.first(); });
    for (auto piece = first_piece;
         piece != pull.pieces().end() && layout_->parameters(*piece).first < span.end(); ++piece) {
      const auto [first, end] = layout_->parameters(*piece);
      const std::vector<std::int64_t>& own = pieces_.at(*piece).versions;
      for (int parameter = std::max(first, span.first()); parameter < std::min(end, span.end());
           ++parameter) {
        lower(versions[offset + parameter], own[parameter - first]);
      }
    }
  }
  read_tables(reader, made);
  return made;
}

}  // namespace troupe
