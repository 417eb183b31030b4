// A push or a pull on its way to all shards, and their answers on the way back.

#include <troupe/actors/parameters/client/shard_set.hpp>
#include <troupe/kernels/arithmetic/exact_sum.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <cstring>

namespace troupe {
namespace {

using row_numbers = std::vector<std::int64_t>;

/// Fewer bytes of rows travel as fast inside the message.
constexpr std::int64_t worth_lending = 64 << 10;

/// For each shard, which of `keys` it holds.
std::vector<row_numbers> deal(const array& keys, int shards) {
  std::vector<row_numbers> dealt(shards);
  std::int64_t row = 0;
  for (const std::uint64_t key : keys.values<std::uint64_t>()) {
    dealt[shard_of_key(key, shards)].push_back(row++);
  }
  return dealt;
}

}  // namespace

struct shard_set::transfer {
  exchange content;
  std::shared_ptr<const void> kept;
  std::vector<std::vector<row_numbers>> dealt;  // For each batch of rows, and then for the keys of the pull.
  std::vector<array> row_targets;               // By shard, where it writes them in place.
  std::vector<array> loans;
  std::vector<std::optional<message<proto::Exchanged>>> replies;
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

/// Replaces the pieces that are on a GPU which the shard cannot use with copies in one buffer on the host.
std::vector<array> shard_set::stage(const member& shard, std::vector<array> pieces, transfer& whole) {
  std::vector<array*> staged;
  std::vector<array_spec> specs;
  for (array& piece : pieces) {
    if (!is_within_reach(shard, piece)) {
      specs.push_back(staged.emplace_back(&piece)->spec());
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
  return pieces;
}

exchange shard_set::piece_for(int shard, transfer& whole) {
  const exchange& all = whole.content;
  exchange piece{all.body};
  piece.body.set_shard(shard);
  if (shard > 0 && piece.body.has_push()) {
    piece.body.mutable_push()->clear_shared();
  }
  const auto part_of = [&](const proto::Span& span, const array& values) {
    const range elements = contents_->elements(span);
    return array_sharing::lend(elements.within(held_[shard]).of(values, elements));
  };
  const auto& pushed = all.body.push().spans();
  for (int i = 0; i < std::ssize(all.gradients); ++i) {
    array part = part_of(pushed[i % pushed.size()], all.gradients[i]);
    const bool is_own =
        !borrowed_.empty() && shards_[shard].node == home_->id() && !array_view{part}.on_gpu();
    piece.gradients.push_back(is_own ? beyond_recall(std::move(part)) : std::move(part));
  }
  piece.gradients = stage(shards_[shard], std::move(piece.gradients), whole);
  for (std::size_t i = 0; i < all.rows.size(); ++i) {
    const row_numbers& rows = whole.dealt[i][shard];
    piece.rows.push_back({pick_rows(all.rows[i].keys, rows), array_sharing::lend(whole.loans.emplace_back(
                                                                 pick_rows(all.rows[i].values, rows)))});
  }
  if (all.body.pull().in_place()) {
    piece.body.mutable_pull()->set_in_place(can_lend(shards_[shard], all.targets) &&
                                            std::ranges::all_of(all.targets, [&](const array& target) {
                                              return is_within_reach(shards_[shard], target);
                                            }));
    for (int i = 0; piece.body.pull().in_place() && i < all.body.pull().spans_size(); ++i) {
      piece.targets.push_back(part_of(all.body.pull().spans(i), all.targets[i]));
    }
  }
  if (all.body.pull().has_table()) {
    piece.keys = pick_rows(all.keys, whole.dealt.back()[shard]);
    const array_spec spec = contents_->rows_spec(all.body.pull().table(), piece.keys.size());
    if (spec.size_bytes() >= worth_lending && can_lend(shards_[shard], {})) {
      const std::array target{row_buffers_.take(spec)};
      if (can_lend(shards_[shard], target)) {
        piece.body.mutable_pull()->set_in_place(true);
        piece.targets = {array_sharing::lend(whole.row_targets[shard] = target[0])};
      }
    }
  }
  return piece;
}

future<message<proto::Exchanged>> shard_set::send(exchange whole, std::shared_ptr<const void> kept) {
  const auto shards = static_cast<int>(shards_.size());
  const auto moving = std::make_shared<transfer>(std::move(whole), std::move(kept));
  exchange& content = moving->content;
  content.body.set_service(service_.body.id());
  content.body.set_trainer(trainer_);
  for (const row_batch& batch : content.rows) {
    moving->dealt.push_back(deal(batch.keys, shards));
  }
  if (content.body.pull().has_table()) {
    moving->dealt.push_back(deal(content.keys, shards));
  }
  moving->replies.resize(shards);
  moving->row_targets.resize(shards);
  std::vector<exchange> pieces;  // All before any is sent, since staging may fail.
  pieces.reserve(shards);
  for (int shard = 0; shard < shards; ++shard) {
    pieces.push_back(piece_for(shard, *moving));
  }

  // The calls have no limit of their own and cannot be cancelled, so that their end is the end of the loans.
  const promise<message<proto::Exchanged>> done{*home_};
  const auto self = shared_from_this();
  done.set_default_limit(home_->options().timeout, [self, moving] {
    const auto silent =
        std::ranges::find(moving->replies, false, &std::optional<message<proto::Exchanged>>::has_value);
    return fmt::format("{} the shard on {}{}",
                       moving->content.body.has_push() ? "pushing to" : "pulling from",
                       self->shards_.at((silent - moving->replies.begin()) % self->shards_.size()).label,
                       moving->content.body.has_push() ? ", which may be waiting for another trainer" : "");
  });
  const auto missing = std::make_shared<int>(shards);
  for (int turn = 1; turn <= shards; ++turn) {
    const int shard =
        (std::max(trainer_, 0) + turn) % shards;  // So that not all trainers start with the same.
    call_async(home(), shards_[shard].actor, std::move(pieces[shard]).pack(), no_time_limit)
        .on_ready([self, moving, done, missing, shard](result<message<proto::Exchanged>> reply) {
          if (!reply) {
            done.complete(reply.failure());
            return;
          }
          if (moving->content.body.service() !=
              self->service_.body.id()) {  // Its targets have other uses by now.
            done.complete(generation_over());
            return;
          }
          moving->replies[shard] = std::move(reply).value();
          if (--*missing == 0) {
            done.complete(detail::attempt([&] { return self->join(*moving); }));
          }
        });
  }
  if (content.body.has_push() && contents_->needs_votes()) {
    carry_votes(content.body.push().id());
  }
  return done.get_future();
}

void shard_set::carry_votes(std::int64_t push) {
  message<proto::AskVote> request;
  request.body.set_trainer(trainer_);
  request.body.set_push(push);
  request.body.set_service(service_.body.id());
  std::vector<future<message<proto::Vote>>> votes;
  votes.reserve(shards_.size());
  ++votes_under_way_;
  for (const member& shard : shards_) {
    votes.push_back(call_async(home(), shard.actor, request, no_time_limit));
  }
  when_all(std::move(votes)).on_ready([self = shared_from_this(), asked = request.body](const auto& all) {
    message<proto::Verdict> verdict;
    verdict.body.set_trainer(asked.trainer());
    verdict.body.set_push(asked.push());
    verdict.body.set_service(asked.service());
    proto::Vote& sum = *verdict.body.mutable_votes();
    if (!all) {  // A shard is lost, and the others must not wait for it.
      *sum.mutable_objection() = to_proto(all.failure());
    } else {
      exact_sum squares;
      for (const message<proto::Vote>& vote : all.value()) {
        squares.add({vote.body.squares().data(), static_cast<std::size_t>(vote.body.squares_size())});
        if (vote.body.has_objection() && !sum.has_objection()) {
          *sum.mutable_objection() = vote.body.objection();
        }
      }
      const std::span digits = squares.digits();
      sum.mutable_squares()->Add(digits.begin(), digits.end());
    }
    for (const member& shard : self->shards_) {
      troupe::send(self->home(), shard.actor, verdict);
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
  message<proto::Exchanged> joined{whole.replies.front()->body, whole.content.targets};
  const auto rows_from = [&](std::size_t shard) {
    const std::vector<array>& arrived = whole.replies[shard]->arrays;
    return arrived.empty() ? whole.row_targets[shard] : arrived.front();
  };
  if (pull.has_table()) {
    joined.arrays = {shards_.size() == 1
                         ? rows_from(0)
                         : array::allocate(contents_->rows_spec(pull.table(), whole.content.keys.size()))};
  }
  std::vector<array_copier::copy_request> requests;
  for (std::size_t shard = 0; shard < shards_.size(); ++shard) {
    const message<proto::Exchanged>& reply = *whole.replies[shard];
    auto& versions = *joined.body.mutable_versions();
    std::ranges::transform(versions, reply.body.versions(), versions.begin(), std::ranges::min);
    for (int i = 0; i < pull.spans_size() && !reply.arrays.empty(); ++i) {
      const range elements = contents_->elements(pull.spans(i));
      const range piece = elements.within(held_[shard]);
      if (piece.size() == elements.size() && !array_view{joined.arrays[i]}.on_gpu()) {
        joined.arrays[i] = reply.arrays.at(i);
      } else if (piece.size() > 0) {
        requests.push_back({reply.arrays.at(i), piece.of(joined.arrays[i], elements).writable()});
      }
    }
    if (pull.has_table() && shards_.size() > 1) {
      const std::span all = joined.arrays.front().writable().values<float>();
      const std::int64_t width = joined.arrays.front().shape()[1];
      const float* next = rows_from(shard).values<float>().data();
      for (const std::int64_t row : whole.dealt.back()[shard]) {
        std::copy_n(std::exchange(next, next + width), width, &all[row * width]);
      }
    }
  }
  copier_.copy(requests);
  return joined;
}

}  // namespace troupe
