#include <troupe/actors/training/loop/term_stream.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

/// A loop that may block waits rather than have more terms on their way. Owners answer without waiting for
/// any other trainer.
constexpr std::size_t most_under_way = 4;

}  // namespace

term_stream::term_stream(const push_builder::setup& loop, push_builder& checks, setup given)
    : loop_{loop}, checks_{checks}, setup_{std::move(given)}, gradients_{[&loop](std::int64_t bytes) {
        return loop.carrier.allocate(loop.gpu, {element_type::uint8, {bytes}});
      }} {}

void term_stream::start(const piece_map& pieces, std::int64_t slices) {
  pieces_ = &pieces;
  slices_ = slices;
  open_.clear();
}

term_stream::open_slice& term_stream::open(std::int64_t slice) {
  const auto found = open_.find(slice);
  return found != open_.end() ? found->second
                              : open_.emplace(slice, open_slice{early_pieces{*pieces_}}).first->second;
}

void term_stream::check_unfinished(std::int64_t slice, int parameter) {
  if (open(slice).progress.is_done(parameter)) {
    fail(errc::invalid_state, "slice {}: the gradient of '{}' is done, and has left for its shard", slice,
         loop_.layout.name(parameter));
  }
}

const array& term_stream::gradient(std::int64_t slice, int parameter, bool zeroed) {
  check_unfinished(slice, parameter);
  std::map<int, array>& own = open(slice).gradients;
  if (!own.contains(parameter)) {
    const array made =
        gradients_.take({loop_.layout.gradient_type(parameter), loop_.layout.spec(parameter).shape});
    if (zeroed) {
      loop_.carrier.zero(made.writable());
    }
    own.emplace(parameter, made);
  }
  return own.at(parameter);
}

void term_stream::fill(open_slice& own, int piece, int parameter, const std::optional<array>& values) {
  const range& all = pieces_->elements(piece);
  const range whole = loop_.layout.elements(parameter);
  const range with_gap = loop_.layout.elements(parameter, parameter + 1).within(all);
  if (with_gap.size() == 0) {
    return;
  }
  if (!own.pieces.contains(piece)) {
    own.pieces.emplace(piece, setup_.take_room({loop_.layout.gradient_type(parameter), {all.size()}}));
  }
  const array& room = own.pieces.at(piece);
  const range copied = values ? with_gap.within(whole) : range{with_gap.first, with_gap.first};
  if (copied.size() > 0) {
    loop_.carrier.copy(copied.of(values.value(), whole), copied.of(room, all).writable());
  }
  if (const range rest{copied.end, with_gap.end}; rest.size() > 0) {
    loop_.carrier.zero(rest.of(room, all).writable());
  }
}

void term_stream::finish(std::int64_t slice, int parameter, const std::optional<array_view>& given) {
  if (given) {
    check_unfinished(slice, parameter);
  }
  open_slice& own = open(slice);
  if (own.progress.is_done(parameter)) {
    return;
  }
  std::optional<array> values;
  if (const auto asked_for = own.gradients.extract(parameter); asked_for && !given) {
    checks_.wait_for_stream();
    values = asked_for.mapped();
  } else if (given) {
    loop_.carrier.wait_for(*given);
    values = given->contiguous() ? array::adopt(*given, nullptr) : loop_.carrier.copy_of(*given);
  }
  if (values) {
    checks_.check_gradient(slice, loop_.layout.name(parameter), *values);
  }
  const range elements = loop_.layout.elements(parameter, parameter + 1);
  const std::vector<int> complete = own.progress.finish(parameter);
  for (int piece = pieces_->piece_at(elements.first);
       piece < pieces_->dense_pieces() && pieces_->elements(piece).first < elements.end; ++piece) {
    fill(own, piece, parameter, values);
    if (std::ranges::binary_search(complete, piece)) {
      send(slice, piece, std::move(own.pieces.extract(piece).mapped()));
    }
  }
}

void term_stream::finish(std::int64_t slice) {
  for (int parameter = 0; parameter < loop_.layout.parameters(); ++parameter) {
    finish(slice, parameter);
  }
  for (int piece = 0; piece < pieces_->dense_pieces(); ++piece) {
    if (pieces_->elements(piece).size() == 0) {  // No parameter completes it.
      send(slice, piece, array::allocate({loop_.layout.gradient_type(0), {0}}));
    }
  }
  open_.erase(slice);
}

void term_stream::send(std::int64_t slice, int piece, array values) {
  exchange term;
  proto::Push& push = *term.body.mutable_push();
  push.set_stage(proto::Push::TERM);
  push.set_slices(slices_);
  push.add_pieces(piece);
  push.add_partials()->set_position(slice);
  term.gradients = {array_sharing::lend(std::move(values))};
  under_way_.push_back(setup_.send(std::move(term)));
  for (; under_way_.size() > most_under_way; under_way_.pop_front()) {
    if (detail::check_may_block()) {
      under_way_.front().get();
    }
  }
}

}  // namespace troupe
