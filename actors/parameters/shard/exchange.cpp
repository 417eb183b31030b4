#include <troupe/actors/parameters/shard/exchange.hpp>
#include <troupe/kernels/arithmetic/exact_sum.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/text/fail.hpp>

#include <cmath>

namespace troupe {
namespace {

void expect(bool holds, std::string_view what) {
  if (!holds) {
    refuse("a request does not fit the shard's catalog: {}", what);
  }
}

template <class Part>
std::vector<cut> checked_cuts(const Part& part, const piece_map& pieces) {
  int last_end = 0;
  for (const proto::Span& span : part.spans()) {
    expect(
        last_end <= span.first() && span.first() < span.end() && span.end() <= pieces.contents().parameters(),
        "its spans are out of order");
    last_end = span.end();
  }
  int last_piece = -1;
  for (const int piece : part.pieces()) {
    expect(std::exchange(last_piece, piece) < piece && pieces.is_dense(piece), "its pieces are out of order");
  }
  return pieces.cuts(part.spans(), {part.pieces().data(), static_cast<std::size_t>(part.pieces_size())});
}

/// `arrays` has one for each cut, any number of times over.
void check_arrays(const span_list& spans, std::span<const cut> cuts, std::span<const array> arrays,
                  const catalog& contents, bool are_gradients) {
  for (std::size_t i = 0; i < arrays.size() && !cuts.empty(); ++i) {
    const cut& part = cuts[i % cuts.size()];
    const int first = spans.empty() ? 0 : spans[part.span].first();
    expect(arrays[i].type() == (are_gradients ? contents.gradient_type(first) : contents.spec(first).type) &&
               arrays[i].size() == part.elements.size(),
           "an array has the wrong type or size");
  }
}

cut cut_of_term(const proto::Push& push, const piece_map& pieces) {
  expect(pieces.contents().wire().shards_weights() && push.pieces_size() == 1 && push.partials_size() == 1 &&
             push.partials(0).position() >= 0 && push.partials(0).position() < push.slices(),
         "a term has one piece of one slice");
  return {0, pieces.elements(push.pieces(0))};
}

void check_rows(const exchange& opened, const catalog& contents) {
  const proto::Push& push = opened.body.push();
  const proto::Pull& pull = opened.body.pull();
  const auto is_table = [&](int table) { return table >= 0 && table < contents.wire().tables_size(); };
  const auto are_keys = [](const array& keys) {
    return keys.type() == element_type::uint64 || keys.type() == element_type::int64;
  };
  for (int i = 0; i < push.rows_size(); ++i) {
    const int table = push.rows(i).table();
    const auto& [keys, values] = opened.rows[i];
    expect(is_table(table) && are_keys(keys) &&
               (values.spec() == contents.rows_spec(table, keys.size()) ||
                (push.rows(i).is_edit() &&
                 values.spec() == array_spec{element_type::float32, {keys.size(), 0}})),
           "its rows have the wrong type or size");
  }
  expect(std::ranges::all_of(push.tables(), is_table) && std::ranges::all_of(pull.tables(), is_table) &&
             std::ranges::all_of(opened.keys, are_keys) && (!pull.has_listed() || is_table(pull.listed())),
         "there is no such table");
  expect(pull.tables().empty() ||
             (pull.spans().empty() &&
              (opened.targets.empty() ||
               std::ranges::equal(opened.targets, opened.specs_of_rows(contents), {}, &array::spec))),
         "the target of its rows has the wrong type or size");
}

void take_arrays(exchange& opened, std::vector<array> arrays, std::size_t pushed, std::size_t pulled) {
  const proto::Push& push = opened.body.push();
  const proto::Pull& pull = opened.body.pull();
  auto next = arrays.begin();
  const auto take = [&] {
    expect(next != arrays.end(), "an array is missing");
    return std::move(*next++);
  };
  std::generate_n(std::back_inserter(opened.gradients), push.partials_size() * pushed, take);
  std::generate_n(std::back_inserter(opened.overwrites), push.overwritten_size(), take);
  std::generate_n(std::back_inserter(opened.rows), push.rows_size(),
                  [&] { return row_batch{take(), take()}; });
  std::generate_n(std::back_inserter(opened.targets), pull.in_place() ? pulled + pull.tables_size() : 0,
                  take);
  std::generate_n(std::back_inserter(opened.keys), pull.tables_size(), take);
}

}  // namespace

exchange exchange::from(message<proto::Exchange> packed) {
  exchange opened{std::move(packed.body)};
  const proto::Push& push = opened.body.push();
  take_arrays(opened, std::move(packed.arrays), push.stage() == proto::Push::TERM ? 1 : push.spans_size(),
              opened.body.pull().spans_size());
  return opened;
}

exchange exchange::from(message<proto::Exchange> packed, const piece_map& pieces) {
  exchange opened{std::move(packed.body)};
  const catalog& contents = pieces.contents();
  const proto::Push& push = opened.body.push();
  opened.pushed = checked_cuts(push, pieces);
  if (push.stage() == proto::Push::TERM) {
    opened.pushed = {cut_of_term(push, pieces)};
  }
  opened.pulled = checked_cuts(opened.body.pull(), pieces);
  take_arrays(opened, std::move(packed.arrays), opened.pushed.size(), opened.pulled.size());
  check_arrays(push.spans(), opened.pushed, opened.gradients, contents, true);
  check_arrays(opened.body.pull().spans(), opened.pulled, opened.targets, contents,
               contents.wire().returns_sums());
  check_rows(opened, contents);
  for (int i = 0; i < push.overwritten_size(); ++i) {
    const range part{push.overwritten(i).first(), push.overwritten(i).end()};
    expect(part.size() > 0 && contents.all_elements().within(part).size() == part.size() &&
               opened.overwrites[i].spec() ==
                   array_spec{contents.spec(contents.parameter_at(part.first)).type, {part.size()}},
           "the weights that it overwrites have the wrong type or size");
  }
  expect(!opened.body.has_push() || (contents.wire().returns_sums() && pieces.buckets() == 0) ||
             comes_early(push) || push.stage() == proto::Push::CLOSING ||
             push.settings_size() == contents.wire().optimizers_size(),
         "it lacks an optimizer's settings");
  return opened;
}

bool exchange::can_take_in_place() const {
  return body.pull().in_place() && std::ranges::all_of(targets, [](const array& target) {
           return target.size() == 0 || array_sharing::is_lent(target);
         });
}

std::vector<array_spec> exchange::specs_of_rows(const catalog& contents) const {
  std::vector<array_spec> specs;
  specs.reserve(keys.size());
  for (const int table : body.pull().tables()) {
    specs.push_back(contents.rows_spec(table, keys[specs.size()].size()));
  }
  return specs;
}

std::size_t cut_with(std::span<const cut> cuts, const range& elements) {
  const auto found =
      std::ranges::upper_bound(cuts, elements.first, {}, [](const cut& part) { return part.elements.end; });
  expect(found != cuts.end() && found->elements.within(elements).size() == elements.size(),
         "it lacks a piece that this shard owns");
  return found - cuts.begin();
}

array exchange::gradient(int partial, const range& elements) const {
  const std::size_t position = cut_with(pushed, elements);
  return elements.of(gradients[(partial * pushed.size()) + position], pushed[position].elements);
}

void tell_record(const proto::Record& record, const proto::Exchange& request, proto::Exchanged& answer) {
  *answer.mutable_outcome() = record.outcome();
  if (request.shard() == 0) {
    answer.set_shared(record.shared());
    *answer.mutable_positions() = record.positions();
    *answer.mutable_omitted() = record.omitted();
  }
}

message<proto::Exchange> exchange::pack() && {
  message<proto::Exchange> packed{std::move(body), std::move(gradients)};
  std::ranges::move(overwrites, std::back_inserter(packed.arrays));
  for (row_batch& batch : rows) {
    packed.arrays.push_back(std::move(batch.keys));
    packed.arrays.push_back(std::move(batch.values));
  }
  std::ranges::move(targets, std::back_inserter(packed.arrays));
  std::ranges::move(keys, std::back_inserter(packed.arrays));
  return packed;
}

void add_vote(proto::Vote& sum, const proto::Vote& vote) {
  if (sum.is_verdict() || vote.is_verdict()) {
    sum = sum.is_verdict() ? sum : vote;
    return;
  }
  if (!vote.squares().empty()) {
    exact_sum squares;
    for (const proto::Vote* term : {&std::as_const(sum), &vote}) {
      squares.add({term->squares().data(), static_cast<std::size_t>(term->squares_size())});
    }
    const std::span digits = squares.digits();
    sum.mutable_squares()->Assign(digits.begin(), digits.end());
  }
  if (vote.has_objection() && !sum.has_objection()) {
    *sum.mutable_objection() = vote.objection();
  }
}

bool same_spans(const span_list& left, const span_list& right) {
  return std::ranges::equal(left, right, [](const proto::Span& one, const proto::Span& other) {
    return one.first() == other.first() && one.end() == other.end();
  });
}

void check_weight(std::string_view owner, double weight) {
  if (std::isnan(weight) || (weight != 0 && (weight < 1e-30 || weight > 1e30))) {
    refuse("the weight of {} is {}, and must be 0 or from 1e-30 to 1e30", owner, weight);
  }
}

}  // namespace troupe
