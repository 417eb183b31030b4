// A push or a pull on its way to all shards, and their answers on the way back.

#include <troupe/actors/devices/cards/card_loans.hpp>
#include <troupe/actors/parameters/client/shard_set.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <cstring>

namespace troupe {
namespace {

using row_numbers = std::vector<std::int64_t>;

/// Fewer bytes of rows travel as fast inside the message.
constexpr std::int64_t worth_lending = 64 << 10;

/// Which rows of a batch go to which shard.
struct dealt_rows {
  std::optional<int> only_shard;  // If one holds every bucket, the rows are not listed.
  std::vector<row_numbers> by_shard;

  dealt_rows(const array& keys, std::span<const int> shard_of_bucket, std::size_t shards) : by_shard(shards) {
    if (std::ranges::count(shard_of_bucket, shard_of_bucket.front()) == std::ssize(shard_of_bucket)) {
      only_shard = shard_of_bucket.front();
      return;
    }
    std::int64_t row = 0;
    for (const std::uint64_t key : key_span::of(keys)) {
      by_shard[shard_of_bucket[bucket_of(key, static_cast<int>(shard_of_bucket.size()))]].push_back(row++);
    }
  }
};

void take_least_versions(proto::Exchanged& joined, const proto::Exchanged& part) {
  auto& versions = *joined.mutable_versions();
  versions.Resize(part.versions_size(), -1);
  std::ranges::transform(versions, part.versions(), versions.begin(),
                         [](std::int64_t least, std::int64_t own) {
                           return least < 0 || own < 0 ? std::max(least, own) : std::min(least, own);
                         });
}

}  // namespace

struct shard_set::transfer {
  struct share {
    int shard;
    std::vector<cut> pulled;
    std::vector<array> row_targets;  // Where the shard writes them in place.
    bool is_awaited = false;
    std::optional<message<proto::Exchanged>> answer;
  };

  exchange content;
  std::shared_ptr<const void> kept;
  std::function<void(reply)> on_end;  // Null once it has been called.
  std::vector<dealt_rows> dealt;      // For each batch of rows, and then for each table of the pull.
  std::vector<array> loans;
  std::vector<share> shares;  // By route.
  std::ptrdiff_t missing = 0;
  std::optional<error> loss;
};

array shard_set::pick_rows(const array& all, std::span<const std::int64_t> rows) {
  array_spec spec = all.spec();
  if (spec.shape.front() == std::ssize(rows)) {
    return all;
  }
  const std::int64_t row_bytes = spec.size_bytes() / spec.shape.front();
  spec.shape.front() = std::ssize(rows);
  array picked = spec.size_bytes() < worth_lending ? array::allocate(std::move(spec))
                                                   : row_buffers_.take(std::move(spec));
  std::byte* next = picked.writable().writable_data();
  for (const std::int64_t row : rows) {
    std::memcpy(std::exchange(next, next + row_bytes), &all.bytes()[row * row_bytes], row_bytes);
  }
  return picked;
}

/// Replaces the parts that are on a GPU which the shard cannot use with copies in one buffer on the host.
std::vector<array> shard_set::stage(const member& shard, std::vector<array> parts, transfer& whole) {
  std::vector<array*> staged;
  std::vector<array_spec> specs;
  for (array& part : parts) {
    if (!is_within_reach(shard, part)) {
      specs.push_back(staged.emplace_back(&part)->spec());
    }
  }
  if (!staged.empty()) {
    const std::vector<array> copies =
        carve(specs, [this](array_spec all) { return gpu_stand_ins_.take(std::move(all)); });
    std::vector<array_copier::copy_request> requests;
    for (std::size_t i = 0; i < copies.size(); ++i) {
      requests.push_back({*staged[i], copies[i].writable()});
      *staged[i] = array_sharing::lend(whole.loans.emplace_back(copies[i]));
    }
    copier_.copy(requests);
  }
  return parts;
}

exchange shard_set::part_for(const route& way, transfer& whole) {
  exchange part{whole.content.body};
  whole.shares.push_back({way.shard});
  part.body.set_shard(way.shard);
  part.body.set_is_relayed(way.is_relayed);
  if (way.is_relayed && part.body.push().stage() == proto::Push::SEAL) {
    part.body.mutable_pull()->set_after(part.body.push().number());
    part.body.clear_push();
  } else if (part.body.push().stage() == proto::Push::SEAL) {
    part.body.mutable_push()->set_relayed_pulls(way.relayed_pulls);
  }
  if (part.body.has_push()) {
    add_push(part, way, whole);
  }
  if (part.body.has_pull()) {
    add_pull(part, way, whole);
  }
  whole.shares.back().is_awaited = concerns(part, way.shard);
  return part;
}

void shard_set::add_push(exchange& part, const route& way, transfer& whole) {
  const int shard = way.shard;
  const exchange& all = whole.content;
  const proto::Push& push = all.body.push();
  std::vector<int> pieces;
  if (comes_early(push)) {
    std::ranges::set_intersection(way.pushed, push.pieces(), std::back_inserter(pieces));
  } else if (push.stage() != proto::Push::SEAL && !contents().wire().shards_weights()) {
    std::ranges::set_difference(way.pushed, push.pieces(), std::back_inserter(pieces));
  }
  part.body.mutable_push()->mutable_pieces()->Assign(pieces.begin(), pieces.end());
  const std::vector<cut> cuts = pieces_->cuts(push.spans(), pieces);
  for (int partial = 0; partial < push.partials_size(); ++partial) {
    for (const auto& [span, elements] : cuts) {
      array lent = array_sharing::lend(elements.of(all.gradients[(partial * push.spans_size()) + span],
                                                   contents().elements(push.spans(span))));
      const bool is_own =
          !borrowed_.empty() && shards_[shard].node == home_->id() && !array_view{lent}.on_gpu();
      part.gradients.push_back(is_own ? beyond_recall(std::move(lent)) : std::move(lent));
    }
  }
  if (push.stage() == proto::Push::TERM && !pieces.empty()) {
    part.gradients = {array_sharing::lend(all.gradients.at(0))};
  }
  part.gradients = stage(shards_[shard], std::move(part.gradients), whole);
  add_overwrites(part, all);
  if (way.is_relayed) {  // The owners get the rest from the trainer itself.
    part.body.mutable_push()->set_stage(proto::Push::EARLY);
    part.body.mutable_push()->clear_rows();
    part.body.mutable_push()->clear_positions();
    part.body.mutable_push()->clear_shared();
    return;
  }
  for (const auto& [keys, values] : all.rows) {
    const dealt_rows& dealt = whole.dealt[part.rows.size()];
    const auto pick = [&](const array& rows) {
      return dealt.only_shard == shard ? rows : pick_rows(rows, dealt.by_shard[shard]);
    };
    part.rows.push_back({pick(keys), array_sharing::lend(whole.loans.emplace_back(pick(values)))});
  }
}

void shard_set::add_overwrites(exchange& part, const exchange& all) const {
  proto::Push& push = *part.body.mutable_push();
  push.clear_overwritten();
  for (int i = 0; i < all.body.push().overwritten_size(); ++i) {
    const range whole{all.body.push().overwritten(i).first(), all.body.push().overwritten(i).end()};
    for (int piece = pieces_->piece_at(whole.first);
         piece < pieces_->dense_pieces() && pieces_->elements(piece).first < whole.end; ++piece) {
      if (const range common = whole.within(pieces_->elements(piece));
          common.size() > 0 && part.has_piece(piece)) {
        proto::Elements& added = *push.add_overwritten();
        added.set_first(common.first);
        added.set_end(common.end);
        part.overwrites.push_back(array_sharing::lend(common.of(all.overwrites[i], whole)));
      }
    }
  }
}

void shard_set::add_pull(exchange& part, const route& way, transfer& whole) {
  const int shard = way.shard;
  const exchange& all = whole.content;
  proto::Pull& pull = *part.body.mutable_pull();
  transfer::share& own = whole.shares.back();
  if (!pull.spans().empty()) {
    const auto& pushed = part.body.push().pieces();
    const std::span<const int> pieces =
        contents().wire().returns_sums() ? std::span{pushed.data(), static_cast<std::size_t>(pushed.size())}
                                         : std::span<const int>{way.pulled};
    // Those that only touch an end count too, since they have the versions of empty parameters.
    const auto first = std::ranges::upper_bound(
        pieces, pull.spans(0).first(), {}, [this](int piece) { return pieces_->parameters(piece).second; });
    const auto end = std::ranges::lower_bound(first, pieces.end(), pull.spans().rbegin()->end(), {},
                                              [this](int piece) { return pieces_->parameters(piece).first; });
    pull.mutable_pieces()->Assign(first, end);
    own.pulled = pieces_->cuts(pull.spans(), {first, end});
  }
  pull.set_in_place(pull.in_place() && std::ranges::all_of(all.targets, [&](const array& target) {
                      const array_view memory = target;
                      return memory.on_gpu() ? is_within_reach(shards_[shard], memory)
                                             : can_lend(shards_[shard], {&target, 1});
                    }));
  for (const auto& [span, elements] : pull.in_place() ? std::span{own.pulled} : std::span<cut>{}) {
    part.targets.push_back(
        array_sharing::lend(elements.of(all.targets[span], contents().elements(pull.spans(span)))));
  }
  if (!pull.tables().empty()) {
    add_tables(part, shard, whole);
  }
}

void shard_set::add_tables(exchange& part, int shard, transfer& whole) {
  std::int64_t bytes = 0;
  for (const array& keys : whole.content.keys) {
    const dealt_rows& dealt = whole.dealt[whole.content.rows.size() + part.keys.size()];
    part.keys.push_back(dealt.only_shard == shard ? keys : pick_rows(keys, dealt.by_shard[shard]));
  }
  const std::vector<array_spec> specs = part.specs_of_rows(contents());
  std::ranges::for_each(specs, [&](const array_spec& spec) { bytes += spec.size_bytes(); });
  if (bytes >= worth_lending && can_lend(shards_[shard], {})) {
    std::vector<array> targets =
        carve(specs, [this](array_spec all) { return row_buffers_.take(std::move(all)); });
    if (can_lend(shards_[shard], targets)) {
      part.body.mutable_pull()->set_in_place(true);
      std::ranges::transform(targets, std::back_inserter(part.targets), array_sharing::lend);
      whole.shares.back().row_targets = std::move(targets);
    }
  }
}

bool shard_set::concerns(const exchange& part, int shard) const {
  if (comes_early(part.body.push())) {
    return !part.body.push().pieces().empty();
  }
  if (part.body.is_relayed() ||
      (contents().wire().shards_weights() && trainer_ >= 0 && !part.body.pull().spans().empty())) {
    return !part.body.pull().pieces().empty();
  }
  if (!part.keys.empty() && service_.body.slices() > 0 &&
      trainer_ >= 0) {  // A training loop needs no versions.
    return std::ranges::any_of(part.keys, [](const array& keys) { return keys.size() > 0; });
  }
  return service_.body.commits_steps() || std::ranges::binary_search(owners_, shard);
}

void shard_set::take_answer(transfer& whole, int way, reply answer) const {
  --whole.missing;
  whole.shares[way].is_awaited = false;
  if (!answer && answer.failure().code() == errc::lost_peer && service_.body.has_controller()) {
    whole.loss = whole.loss.value_or(answer.failure());
  } else if (!answer) {
    if (whole.on_end) {
      std::exchange(whole.on_end, nullptr)(answer.failure());
    }
  } else if (whole.content.body.generation().number() != generation()) {
    whole.loss = generation_over();  // Its targets have other uses by now.
  } else {
    whole.shares[way].answer = std::move(answer).value();
  }
}

std::function<std::string()> shard_set::start(exchange whole, std::shared_ptr<const void> kept,
                                              std::function<void(reply)> on_end) {
  const auto shards = static_cast<int>(shards_.size());
  const auto moving = std::make_shared<transfer>(std::move(whole), std::move(kept), std::move(on_end));
  exchange& content = moving->content;
  *content.body.mutable_generation() = service_.body.generation();
  content.body.set_trainer(trainer_);
  for (const row_batch& batch : content.rows) {
    moving->dealt.emplace_back(batch.keys, routes_.pushed_buckets, shards);
  }
  for (const array& keys : content.keys) {
    moving->dealt.emplace_back(keys, routes_.pulled_buckets, shards);
  }
  std::vector<exchange> parts;  // All before any is sent, since staging may fail.
  const std::vector<route>& ways = content.is_common ? routes_.shared : routes_.direct;
  parts.reserve(ways.size());
  moving->shares.reserve(ways.size());
  std::ranges::transform(ways, std::back_inserter(parts),
                         [&](const route& way) { return part_for(way, *moving); });
  moving->missing = std::ranges::count(moving->shares, true, &transfer::share::is_awaited);

  const auto self = shared_from_this();
  const auto end_if_due = [self, moving] {
    if (moving->missing == 0 && moving->on_end) {
      std::exchange(moving->on_end, nullptr)(
          moving->loss ? reply{*moving->loss} : detail::attempt([&] { return self->join(*moving); }));
    }
  };
  end_if_due();
  const auto relays = static_cast<int>(parts.size()) - shards;
  for (int turn = 0; turn < std::ssize(parts); ++turn) {
    // What has the longest way goes first, and not all trainers start with the same shard.
    const int way = turn < relays ? shards + turn : (std::max(trainer_, 0) + turn - relays + 1) % shards;
    if (!moving->shares[way].is_awaited) {
      continue;
    }
    // The calls have no limit of their own and cannot be cancelled, so that their end is the end of the
    // loans.
    const target_positions targets = parts[way].packed_targets();
    const member& shard = shards_[moving->shares[way].shard];
    call_lending_cards(home(), shard.actor, shard.node, std::move(parts[way]).pack(), targets)
        .on_ready([self, moving, way, end_if_due](reply answer) {
          self->take_answer(*moving, way, std::move(answer));
          end_if_due();
        });
  }
  if (const proto::Push& push = content.body.push();
      !push.streams().empty() && push.stage() == proto::Push::WHOLE && contents().needs_votes()) {
    carry_votes(push);
  }
  return [self, watched = std::weak_ptr{moving}, is_push = content.body.has_push()] {
    const auto alive = watched.lock();
    std::size_t silent = 0;
    if (alive) {
      const auto share = std::ranges::find(alive->shares, true, &transfer::share::is_awaited);
      silent = share != alive->shares.end() ? share->shard : 0;
    }
    return fmt::format("{} the shard on {}{}", is_push ? "pushing to" : "pulling from",
                       self->shards_.at(silent % self->shards_.size()).label,
                       is_push ? ", which may be waiting for another trainer" : "");
  };
}

future<message<proto::Exchanged>> shard_set::send(exchange whole, std::shared_ptr<const void> kept) {
  const promise<message<proto::Exchanged>> done{*home_};
  future<message<proto::Exchanged>> answer = done.get_future();
  const auto activity = std::make_shared<std::function<std::string()>>();
  // A training run's director finds out whom a push waits for.
  if (service_.body.slices() == 0 || !whole.body.has_push()) {
    done.set_default_limit(home_->options().timeout, [activity] { return (*activity)(); });
  }
  *activity =
      start(std::move(whole), std::move(kept), [done](reply outcome) { done.complete(std::move(outcome)); });
  return answer;
}

void shard_set::carry_votes(const proto::Push& push) {
  message<proto::AskVote> request;
  *request.body.mutable_generation() = service_.body.generation();
  request.body.set_trainer(trainer_);
  request.body.set_stream(push.streams(0));
  request.body.set_number(push.number());
  std::vector<future<message<proto::Vote>>> votes;
  votes.reserve(owners_.size());
  ++votes_under_way_;
  for (const int shard : owners_) {
    votes.push_back(call_async(home(), shards_[shard].actor, request, no_time_limit));
  }
  when_all(std::move(votes)).on_ready([self = shared_from_this(), asked = request.body](const auto& all) {
    message<proto::Verdict> verdict;
    *verdict.body.mutable_push() = asked;
    proto::Vote& sum = *verdict.body.mutable_votes();
    if (all) {
      std::ranges::for_each(all.value(), [&](const message<proto::Vote>& vote) { add_vote(sum, vote.body); });
    } else {  // A shard is lost, and the others must not wait for it. A controller would halt them.
      *sum.mutable_objection() = to_proto(all.failure());
    }
    if (all || !self->service_.body.has_controller()) {
      std::ranges::for_each(self->owners(),
                            [&](const member& shard) { troupe::send(self->home(), shard.actor, verdict); });
    }
    if (--self->votes_under_way_ == 0) {
      std::ranges::for_each(std::exchange(self->awaiting_votes_, {}),
                            [](const auto& done) { done.complete(); });
    }
  });
}

future<void> shard_set::votes_carried() {
  return votes_under_way_ == 0 ? ready_future() : awaiting_votes_.emplace_back(*home_).get_future();
}

message<proto::Exchanged> shard_set::join(const transfer& whole) const {
  const proto::Pull& pull = whole.content.body.pull();
  message<proto::Exchanged> joined{{}, whole.content.targets};
  std::vector<array_copier::copy_request> requests;
  for (const transfer::share& own : whole.shares) {
    if (!own.answer) {
      continue;
    }
    const auto& [body, arrived] = *own.answer;
    if (body.has_outcome() && !joined.body.has_outcome()) {
      *joined.body.mutable_outcome() = body.outcome();
    }
    if (!body.shared().empty()) {
      joined.body.set_shared(body.shared());
    }
    joined.body.mutable_positions()->insert(body.positions().begin(), body.positions().end());
    joined.body.mutable_omitted()->MergeFrom(body.omitted());
    joined.body.mutable_non_finite()->MergeFrom(body.non_finite());
    if (body.has_vote()) {
      add_vote(*joined.body.mutable_vote(), body.vote());
    }
    take_least_versions(joined.body, body);
    if (pull.has_listed()) {
      joined.arrays.push_back(arrived.at(0));
    }
    for (std::size_t i = 0; i < own.pulled.size() && !arrived.empty(); ++i) {
      const auto& [span, elements] = own.pulled[i];
      const range all = contents().elements(pull.spans(span));
      if (elements.size() == all.size() && !array_view{joined.arrays[span]}.on_gpu()) {
        joined.arrays[span] = arrived.at(i);
      } else {
        requests.push_back({arrived.at(i), elements.of(joined.arrays[span], all).writable()});
      }
    }
  }
  copier_.copy(requests);
  if (pull.has_listed()) {
    joined.arrays = {sorted_keys(joined.arrays)};
  }
  for (int number = 0; number < pull.tables_size(); ++number) {
    joined.arrays.push_back(join_rows(whole, number));
  }
  return joined;
}

array shard_set::join_rows(const transfer& whole, int number) const {
  const array_spec spec =
      contents().rows_spec(whole.content.body.pull().tables(number), whole.content.keys[number].size());
  const dealt_rows& dealt = whole.dealt[whole.content.rows.size() + number];
  const std::int64_t width = spec.shape[1];
  std::optional<array> joined;
  for (int shard = 0; shard < std::ssize(whole.shares) && spec.size() > 0; ++shard) {
    const row_numbers& rows = dealt.by_shard[shard];
    if (rows.empty() && dealt.only_shard != shard) {
      continue;
    }
    const std::vector<array>& arrived = whole.shares[shard].answer.value().arrays;
    const array& part = (arrived.empty() ? whole.shares[shard].row_targets : arrived).at(number);
    if (part.spec() == spec) {
      return part;
    }
    const std::span all =
        (joined ? *joined : joined.emplace(array::allocate(spec))).writable().values<float>();
    const float* next = part.values<float>().data();
    for (const std::int64_t row : rows) {
      std::copy_n(std::exchange(next, next + width), width, &all[row * width]);
    }
  }
  return joined ? *joined : array::allocate(spec);
}

}  // namespace troupe
