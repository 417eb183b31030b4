#include <troupe/actors/parameters/shard/shard_store.hpp>
#include <troupe/kernels/arithmetic/exact_sum.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

/// Gives arrays of the shard's own to each reader whose memory it cannot write, and to those that ask for the
/// same, the same. Returns the readers whose targets have to be filled.
std::vector<const exchange*> give_targets(std::span<exchange* const> readers, const shard_layout& layout,
                                          buffer_pool& buffers) {
  std::vector<const exchange*> distinct;
  for (exchange* reader : readers) {
    proto::Pull& pull = *reader->body.mutable_pull();
    pull.set_in_place(pull.in_place() && std::ranges::all_of(reader->targets, [](const array& target) {
                        return target.size() == 0 || array_sharing::is_lent(target);
                      }));
    if (!pull.in_place()) {
      reader->targets.clear();
      if (pull.has_table()) {
        reader->targets.push_back(buffers.take(layout.contents.rows_spec(pull.table(), reader->keys.size())));
        continue;
      }
      const auto twin = std::ranges::find_if(distinct, [&](const exchange* other) {
        return !other->body.pull().in_place() && same_spans(other->body.pull().spans(), pull.spans());
      });
      if (twin != distinct.end()) {
        reader->targets = (*twin)->targets;
        continue;
      }
      for (const proto::Span& span : pull.spans()) {
        reader->targets.push_back(
            buffers.take({layout.contents.spec(span.first()).type,
                          {layout.contents.elements(span).within(layout.held).size()}}));
      }
    }
    distinct.push_back(reader);
  }
  return distinct;
}

/// Whether the optimizers write all that a reader pulls, in its own type, so that it needs no pass of its
/// own.
bool rides_on_update(const exchange* reader, const update_plan& planned, const catalog& contents) {
  const auto& spans = reader->body.pull().spans();
  if (!same_spans(spans, reader->body.push().spans())) {
    return false;
  }
  int unwritten = 0;
  for (const proto::Span& span : spans) {
    unwritten += span.end() - span.first();
  }
  for (const stretch& part : planned.stretches) {
    const element_type type = contents.spec(part.first).type;
    if (is_float(type) && master_type(type) == type &&
        std::ranges::any_of(part.spans, [&](const auto& entry) { return entry.first == reader; })) {
      unwritten -= part.end - part.first;
    }
  }
  return unwritten == 0;
}

/// One trainer's rates serve all, since a cosine may differ between machines.
const proto::Push& first_push(const update_round& pushed) {
  return pushed.pushes.front()->body.push();
}

}  // namespace

shard_values<row_store> shard_store::first_values(const shard_layout& layout, std::span<const array> pieces) {
  const catalog& contents = layout.contents;
  shard_values<row_store> values;
  auto piece = pieces.begin();
  for (const shard_layout::segment& home : layout.segments) {
    const array& weights = values.segments.emplace_back().emplace_back(array::allocate(home.spec));
    for (int parameter = home.first; parameter < home.end; ++parameter) {
      const range part = contents.elements(parameter).within(home.elements);
      if (part.size() == 0) {
        continue;
      }
      if (piece == pieces.end() || piece->size() != part.size()) {
        refuse("the first values of '{}' have the wrong size", contents.name(parameter));
      }
      cpu::cast(piece->type(), piece->bytes().data(), weights.type(),
                part.of(weights, home.elements).writable().writable_data(), part.size());
      ++piece;
    }
  }
  for (const proto::Catalog::Table& table : contents.wire().tables()) {
    values.tables.emplace_back(table, layout.slots_of(table.optimizer()).size());
  }
  values.versions.resize(contents.parameters() + values.tables.size());
  return values;
}

result<void> shard_store::reserve_rows(int trainer, const table_update& rows) {
  const proto::Catalog::Table& table = layout_->contents.wire().tables(rows.table);
  const row_store& store = tables_[rows.table];
  if (table.memory_limit() == 0) {
    return {};
  }
  const std::int64_t added = store.count_missing(rows.sums.keys.values<std::uint64_t>());
  std::int64_t count = std::ssize(store.rows().keys());
  for (const auto& [other, reserved] : reserved_[rows.table]) {
    count += reserved;
  }
  if (added > 0 && count + added > table.memory_limit() / store.rows().row_bytes()) {
    return make_error(errc::out_of_memory,
                      "table '{}' is full on shard {}: {} new rows beside {}, at {} bytes each, exceed its "
                      "'memory_limit' of {}; raise that, or add shards",
                      table.name(), layout_->shard, added, count, store.rows().row_bytes(),
                      table.memory_limit());
  }
  reserved_[rows.table][trainer] = added;
  return {};
}

std::function<proto::Vote()> shard_store::vote(const update_round& pushed, shard_work& work) {
  proto::Vote own;
  if (const proto::Failure* objection = objection_in(pushed)) {
    *own.mutable_objection() = *objection;
    return [own] { return own; };
  }
  const bool clipping = layout_->contents.wire().clip_norm() > 0;
  const update_plan planned = plan(pushed);
  std::vector<array> blocks;
  for (const stretch& part : planned.stretches) {
    if (clipping && part.elements.size() > 0 && is_float(part.gradients.front().type())) {
      blocks.push_back(work.measure(part));
    }
  }
  for (const table_update& rows : planned.tables) {
    if (const result<void> room = reserve_rows(pushed.pushes.front()->body.trainer(), rows); !room) {
      *own.mutable_objection() = to_proto(room.failure());
    } else if (clipping && rows.sums.keys.size() > 0) {
      blocks.push_back(work.measure(rows));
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

std::function<void()> shard_store::apply(const update_round& decided, const result<proto::Outcome>& outcome,
                                         std::span<exchange* const> readers, shard_work& work) {
  const catalog& contents = layout_->contents;
  const bool applies = !decided.pushes.empty() && outcome && !outcome.value().skipped();
  const update_plan planned = applies ? plan(decided) : update_plan{};
  const double clipping = applies ? clipping_divisor(outcome.value(), contents) : 1;
  for (auto& [table, rounds] : reserved_) {
    rounds.erase(decided.pushes.empty() ? -1 : decided.pushes.front()->body.trainer());
  }

  std::vector<const exchange*> filled = give_targets(readers, *layout_, buffers_);
  const auto apart = std::ranges::partition(
      filled, [&](const exchange* reader) { return rides_on_update(reader, planned, contents); });
  for (const stretch& part : planned.stretches) {
    std::for_each(&versions_[part.first], &versions_[part.end - 1] + 1,
                  [](std::int64_t& version) { ++version; });
    if (part.elements.size() == 0) {
      continue;
    }
    std::vector<array> copies;
    for (const auto& [push, span] : part.spans) {
      if (std::find(filled.begin(), apart.begin(), push) != apart.begin()) {
        copies.push_back(part.elements.of(
            push->targets[span], contents.elements(push->body.pull().spans(span)).within(layout_->held)));
      }
    }
    work.update(part, {.divisor = part.weight * clipping, .number = versions_[part.first]},
                first_push(decided), copies);
  }
  for (const exchange* reader : apart) {
    for (int span = 0; span < reader->body.pull().spans_size(); ++span) {
      work.read(reader->body.pull().spans(span), reader->targets[span]);
    }
  }

  std::vector<std::pair<int, row_store::batch>> taken;
  for (const table_update& rows : planned.tables) {
    const std::int64_t number = ++table_version(rows.table);
    if (rows.sums.keys.size() > 0) {
      taken.emplace_back(rows.table, tables_[rows.table].take(rows.sums.keys.values<std::uint64_t>()));
      work.update(rows, {.divisor = rows.weight * clipping, .number = number}, first_push(decided),
                  taken.back().second);
    }
  }
  return [this, taken = std::move(taken)] {
    for (const auto& [table, rows] : taken) {
      tables_[table].put_back(rows);
    }
  };
}

message<proto::Exchanged> shard_store::answer(const exchange& reader) const {
  const proto::Pull& pull = reader.body.pull();
  message<proto::Exchanged> made{{}, pull.in_place() ? std::vector<array>{} : reader.targets};
  for (const proto::Span& span : pull.spans()) {
    made.body.mutable_versions()->Add(versions_.begin() + span.first(), versions_.begin() + span.end());
  }
  if (pull.has_table()) {
    made.body.add_versions(versions_[layout_->contents.parameters() + pull.table()]);
    tables_[pull.table()].read(reader.keys.values<std::uint64_t>(),
                               reader.targets.at(0).writable().values<float>());
  }
  return made;
}

shard_values<row_pages> shard_store::dense_values(std::span<const array> variables) const {
  shard_values<row_pages> values{.versions = versions_};
  for (const shard_layout::segment& home : layout_->segments) {
    values.segments.emplace_back(variables.begin(), variables.begin() + std::ssize(home.slots));
    variables = variables.subspan(home.slots.size());
  }
  return values;
}

}  // namespace troupe
