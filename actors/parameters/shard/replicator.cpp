#include <troupe/actors/devices/cards/card_loans.hpp>
#include <troupe/actors/parameters/shard/replicator.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>

namespace troupe {
namespace {

using follower_actor = actor<takes<proto::Sums>, takes<proto::Copy>>;

/// Copies go in lots of about this size, since a step's messages queue behind them.
constexpr std::size_t lot_bytes = std::size_t{4} << 20U;

/// After a lot, copying rests this many times as long, which leaves most of the links and the processor to
/// training.
constexpr int rest_factor = 2;

void add_update(const piece_update& update, message<proto::Sums>& sums) {
  proto::Sums::Update& entry = *sums.body.add_updates();
  entry.mutable_pieces()->Add(update.pieces.begin(), update.pieces.end());
  for (const stretch& part : update.stretches) {
    proto::Sums::Stretch& added = *entry.add_stretches();
    added.set_first(part.first);
    added.set_end(part.end);
    added.set_weight(part.weight);
    sums.arrays.insert(sums.arrays.end(), part.gradients.begin(), part.gradients.end());
  }
  for (const table_update& rows : update.tables) {
    proto::Sums::Table& added = *entry.add_tables();
    added.set_table(rows.table);
    added.set_weight(rows.weight);
    added.set_edits(static_cast<int>(rows.edits.size()));
    sums.arrays.insert(sums.arrays.end(), {rows.sums.keys, rows.sums.values});
    for (const row_batch& edit : rows.edits) {
      sums.arrays.insert(sums.arrays.end(), {edit.keys, edit.values});
    }
  }
  for (const auto& [elements, values] : update.overwrites) {
    proto::Elements& added = *entry.add_overwritten();
    added.set_first(elements.first);
    added.set_end(elements.end);
    sums.arrays.push_back(values);
  }
}

}  // namespace

replicator::replicator(actor_context& self, piece_holder& holder, const proto::Service& service, int place,
                       std::function<void()> on_change)
    : self_{self},
      holder_{holder},
      service_{service},
      on_change_{std::move(on_change)},
      followers_(service.placement_size()) {
  for (int piece = 0; piece < service.placement_size(); ++piece) {
    if (const proto::Service::Holders& entry = service.placement(piece); entry.holders(0) == place) {
      followers_[piece].assign(entry.holders().begin() + 1, entry.holders().end());
      if (!entry.learners().empty()) {
        uncopied_.push_back(piece);
      }
    }
  }
}

template <class Request>
void replicator::call(int place, message<Request> request, std::function<void()> done) {
  *request.body.mutable_generation() = service_.generation();
  // Lent arrays do not count as a backlog, which would pause the shard.
  std::ranges::transform(request.arrays, request.arrays.begin(), array_sharing::lend);
  ++calls_;
  const proto::ActorAddress& address = service_.places(place).shard();
  const auto follower = handle_at<follower_actor>(self_, address);
  future<void> taken;
  if constexpr (std::is_same_v<Request, proto::Sums>) {
    taken = call_lending_cards(self_.node(), follower, address.node(), std::move(request));
  } else {
    taken = call_async(self_, follower, std::move(request), no_time_limit);
  }
  taken.then_result(self_, [this, done = std::move(done)](const result<void>& outcome) {
    --calls_;
    if (outcome) {
      done();
    } else if (outcome.failure().code() != errc::lost_peer) {
      outcome.value();
    }
    on_change_();
  });
}

std::vector<std::vector<int>> replicator::group_buckets(std::span<const int> pieces) const {
  std::vector<std::vector<int>> groups;
  const std::map<int, piece_progress>& held = holder_.store().pieces();
  for (const int piece : pieces) {
    if (!holder_.layout().is_dense(piece)) {
      const auto alike =
          std::ranges::find_if(groups, [&, &own = held.at(piece)](const std::vector<int>& group) {
            return followers_[group.front()] == followers_[piece] &&
                   held.at(group.front()).versions == own.versions;
          });
      (alike != groups.end() ? *alike : groups.emplace_back()).push_back(piece);
    }
  }
  return groups;
}

void replicator::forward(std::span<const piece_update> updates, const proto::Record* record,
                         std::function<void()> done) {
  std::map<int, message<proto::Sums>> by_place;
  for (const piece_update& update : updates) {
    std::ranges::for_each(followers_[update.pieces.front()],
                          [&](int place) { add_update(update, by_place[place]); });
  }
  const auto count_down = [missing = std::make_shared<std::size_t>(by_place.size() + 1),
                           done = std::move(done)] {
    if (--*missing == 0) {
      done();
    }
  };
  for (auto& [place, sums] : by_place) {
    if (record != nullptr) {
      *sums.body.mutable_record() = *record;
    }
    call(place, std::move(sums), count_down);
  }
  count_down();
}

bool replicator::copy_some(const std::function<bool(int)>& may_copy) {
  if (copies_under_way_ > 0 || is_resting_ || uncopied_.empty() || !may_copy(uncopied_.front())) {
    return false;
  }
  const time_point start = self_.node().now();
  shard_work work = holder_.start_work();
  std::map<int, message<proto::Copy>> by_place;
  for (std::size_t bytes = 0; bytes < lot_bytes && !uncopied_.empty() && may_copy(uncopied_.front());
       uncopied_.pop_front()) {
    const piece_values values = holder_.store().copy_out(uncopied_.front(), true, work);
    for (const int place : service_.placement(values.piece).learners()) {
      bytes += pack(values, by_place[place]);
      followers_[values.piece].push_back(place);
    }
  }
  copies_under_way_ = static_cast<int>(by_place.size());
  holder_.submit(std::move(work), [this, start, by_place = std::move(by_place)]() mutable {
    for (auto& [place, copy] : by_place) {
      holder_.records().write_to(*copy.body.mutable_records());
      call(place, std::move(copy), [this, start] {
        if (--copies_under_way_ == 0 && !uncopied_.empty()) {
          rest(rest_factor * (self_.node().now() - start));
        }
      });
    }
  });
  return true;
}

void replicator::rest(duration length) {
  is_resting_ = true;
  cancel_rest_ = self_.after(length, [this] {
    is_resting_ = false;
    on_change_();
  });
}

std::size_t replicator::pack(const piece_values& values, message<proto::Copy>& copy) {
  proto::Copy::Piece& entry = *copy.body.add_pieces();
  entry.set_piece(values.piece);
  entry.mutable_versions()->Add(values.progress.versions.begin(), values.progress.versions.end());
  entry.mutable_ledger()->Add(values.progress.ledger.begin(), values.progress.ledger.end());
  const std::size_t first = copy.arrays.size();
  for (const std::vector<array>& slots : values.segments) {
    copy.arrays.insert(copy.arrays.end(), slots.begin(), slots.end());
  }
  for (const table_contents<row_copy>& table : values.rows) {
    for (const row_copy* part : {&table.rows, &table.candidates}) {
      copy.arrays.insert(copy.arrays.end(), {part->rows.keys, part->rows.values, part->stamps});
    }
  }
  std::size_t bytes = 0;
  std::ranges::for_each(std::span{copy.arrays}.subspan(first),
                        [&](const array& one) { bytes += one.bytes().size(); });
  return bytes;
}

std::vector<piece_update> replicator::unpack(const message<proto::Sums>& sums, const piece_map& pieces) {
  std::vector<piece_update> updates;
  std::size_t next = 0;
  const auto take_batch = [&] { return row_batch{sums.arrays.at(next++), sums.arrays.at(next++)}; };
  for (const proto::Sums::Update& entry : sums.body.updates()) {
    piece_update& update = updates.emplace_back(std::vector(entry.pieces().begin(), entry.pieces().end()));
    for (const proto::Sums::Stretch& part : entry.stretches()) {
      const range elements =
          pieces.contents().elements(part.first(), part.end()).within(pieces.elements(entry.pieces(0)));
      update.stretches.push_back(
          {.first = part.first(), .end = part.end(), .elements = elements, .weight = part.weight()});
      if (elements.size() > 0) {
        update.stretches.back().gradients = {sums.arrays.at(next++)};
        update.stretches.back().positions = {0};
      }
    }
    for (const proto::Sums::Table& rows : entry.tables()) {
      update.tables.push_back({rows.table(), take_batch(), rows.weight()});
      std::generate_n(std::back_inserter(update.tables.back().edits), rows.edits(), take_batch);
    }
    for (const proto::Elements& part : entry.overwritten()) {
      update.overwrites.emplace_back(range{part.first(), part.end()}, sums.arrays.at(next++));
    }
  }
  return updates;
}

std::vector<piece_values> replicator::unpack(const message<proto::Copy>& copy, const shard_layout& layout) {
  std::vector<piece_values> pieces;
  std::size_t next = 0;
  const auto take = [&] { return copy.arrays.at(next++); };
  for (const proto::Copy::Piece& entry : copy.body.pieces()) {
    piece_values& values =
        pieces.emplace_back(entry.piece(), piece_progress{{entry.versions().begin(), entry.versions().end()},
                                                          {entry.ledger().begin(), entry.ledger().end()}});
    for (const shard_layout::segment& home : layout.segments_of(entry.piece())) {
      std::generate_n(std::back_inserter(values.segments.emplace_back()), home.slots.size(), take);
    }
    std::generate_n(std::back_inserter(values.rows),
                    layout.is_dense(entry.piece()) ? 0 : layout.contents().wire().tables_size(), [&] {
                      const auto take_part = [&] { return row_copy{{take(), take()}, take()}; };
                      const row_copy rows = take_part();
                      return table_contents<row_copy>{rows, take_part(),
                                                      key_span::of(rows.rows.keys).is_signed()};
                    });
  }
  return pieces;
}

}  // namespace troupe
