#include <troupe/actors/parameters/shard/update_plan.hpp>
#include <troupe/kernels/arithmetic/exact_sum.hpp>
#include <troupe/kernels/arithmetic/sum_tree.hpp>
#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <absl/container/flat_hash_map.h>

#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <set>

namespace troupe {
namespace {

/// The partials of some pushes, as leaves of the fixed tree.
class leaves {
public:
  void add(const exchange& push) {
    for (const proto::Push::Partial& partial : push.body.push().partials()) {
      partials_.emplace(partial.position(), &partial);
    }
  }

  [[nodiscard]] double loss() const { return sum(&proto::Push::Partial::loss); }
  [[nodiscard]] double weight() const { return sum(&proto::Push::Partial::weight); }

private:
  [[nodiscard]] double sum(double (proto::Push::Partial::*field)() const) const {
    std::vector<std::int64_t> positions;
    std::vector<double> values;
    for (const auto& [position, partial] : partials_) {
      positions.push_back(position);
      values.push_back((partial->*field)());
    }
    return sum_tree{positions}.sum(values);
  }

  std::map<std::int64_t, const proto::Push::Partial*> partials_;
};

/// The parameters for which no slice has a gradient, rising.
std::vector<int> omitted_by_all(push_list pushes) {
  std::optional<std::vector<int>> common;
  for (const exchange* push : pushes) {
    if (push->body.push().partials().empty()) {
      continue;
    }
    const auto& own = push->body.push().omitted();
    if (!common) {
      common.emplace(own.begin(), own.end());
    }
    std::erase_if(*common, [&](int parameter) { return !std::ranges::binary_search(own, parameter); });
  }
  return std::move(common).value_or(std::vector<int>{});
}

/// Cuts a piece into stretches. `fill` gives each its gradients and its weight, and may shorten it.
template <class Fill>
piece_update cut_up(const piece_map& pieces, int piece, std::span<const std::int64_t> versions,
                    const proto::Record& record, const Fill& fill) {
  piece_update made{{piece}};
  const auto [start, last] = pieces.parameters(piece);
  for (int first = start; first < last;) {
    const auto gap = std::ranges::lower_bound(record.omitted(), first);
    if (gap != record.omitted().end() && *gap == first) {
      ++first;
      continue;
    }
    const int end =
        std::min({pieces.contents().segment_end(first), last, gap != record.omitted().end() ? *gap : last});
    stretch next{.first = first, .end = first + 1};
    while (next.end < end && versions[next.end - start] == versions[first - start]) {
      ++next.end;
    }
    fill(next);
    first = next.end;
    if (next.weight > 0) {
      made.stretches.push_back(std::move(next));
    }
  }
  return made;
}

/// What a round's pushes hold for one table.
struct table_terms {
  leaves contributed;
  std::vector<std::pair<std::int64_t, row_batch>> batches;
};

std::map<int, table_terms> sort_by_table(push_list pushes) {
  std::map<int, table_terms> sorted;
  for (const exchange* push : pushes) {
    const proto::Push& body = push->body.push();
    for (const int table : std::set(body.tables().begin(), body.tables().end())) {
      sorted[table].contributed.add(*push);
    }
    for (int i = 0; i < body.rows_size(); ++i) {
      sorted[body.rows(i).table()].batches.emplace_back(body.rows(i).position(), push->rows[i]);
    }
  }
  return sorted;
}

/// One row of a push. Those of a key form a list.
struct row_term {
  const float* values;
  std::int64_t position;
  std::size_t next;  // 0 at the end.
};

/// Adds up the list that starts at `first`. `stack` is room for the partial sums.
void sum_terms(std::span<const row_term> terms, std::size_t first, std::span<float> total,
               std::vector<float>& stack) {
  const auto at = [&](std::size_t depth) {
    return depth == 0 ? total.data() : &stack[(depth - 1) * total.size()];
  };
  const auto merge = [&](std::size_t depth) {
    std::transform(at(depth), at(depth) + total.size(), at(depth + 1), at(depth), std::plus{});
  };
  sum_tree::cursor walked;
  for (const row_term* term = &terms[first]; term != nullptr;) {
    const row_term* next = term->next != 0 ? &terms[term->next] : nullptr;
    stack.resize(std::max(stack.size(), walked.depth() * total.size()));
    std::copy_n(term->values, total.size(), at(walked.depth()));
    walked.take(term->position, next != nullptr ? std::optional{next->position} : std::nullopt, merge);
    term = next;
  }
}

}  // namespace

proto::Record summarise(push_list pushes) {
  const proto::Push& first = pushes.front()->body.push();
  proto::Record record;
  record.set_number(first.number());
  *record.mutable_streams() = first.streams();
  *record.mutable_settings() =
      first.settings();  // One trainer's rates serve all: a cosine may differ by machine.
  record.set_shared(first.shared());
  leaves all;
  for (const exchange* push : pushes) {
    all.add(*push);
    record.mutable_positions()->insert(push->body.push().positions().begin(),
                                       push->body.push().positions().end());
    if (push->body.push().id() > 0) {
      (*record.mutable_ids())[push->body.trainer()] = push->body.push().id();
    }
    if (push->body.push().has_objection() && !record.has_failure()) {
      *record.mutable_failure() = push->body.push().objection();
    }
  }
  record.mutable_outcome()->set_loss(all.loss());
  record.mutable_outcome()->set_weight(all.weight());
  const std::vector<int> omitted = omitted_by_all(pushes);
  record.mutable_omitted()->Add(omitted.begin(), omitted.end());
  return record;
}

proto::Record summarise(const std::map<int, held_request>& by_trainer) {
  std::vector<const exchange*> pushes;
  std::ranges::transform(by_trainer, std::back_inserter(pushes),
                         [](const auto& entry) { return entry.second.content.get(); });
  return summarise(pushes);
}

std::vector<std::pair<range, array>> overwrites_in(const range& piece, push_list pushes) {
  std::vector<std::pair<range, array>> found;
  for (const exchange* push : pushes) {
    for (int i = 0; i < push->body.push().overwritten_size(); ++i) {
      const proto::Elements& part = push->body.push().overwritten(i);
      if (piece.first <= part.first() && part.end() <= piece.end) {
        found.emplace_back(range{part.first(), part.end()}, push->overwrites[i]);
      }
    }
  }
  return found;
}

void judge(proto::Record& record, const proto::Vote& verdict, const catalog& contents) {
  *record.mutable_verdict() = verdict;
  proto::Outcome& outcome = *record.mutable_outcome();
  if (!record.has_failure() && verdict.has_objection()) {
    *record.mutable_failure() = verdict.objection();
  }
  if (!record.has_failure() && contents.wire().clip_norm() > 0) {
    exact_sum squares;
    squares.add({verdict.squares().data(), static_cast<std::size_t>(verdict.squares_size())});
    outcome.set_norm(std::sqrt(squares.total()));
    const double divisor = outcome.weight() * clipping_divisor(outcome, contents);
    if ((!std::isfinite(outcome.norm()) || divisor > std::numeric_limits<float>::max()) &&
        contents.on_non_finite() != non_finite::ignore) {
      *record.mutable_failure() =
          to_proto(error{errc::not_finite, "the gradients are finite, but their sum or its norm is not"});
    }
  }
  if (record.has_failure() && from_proto(record.failure()).code() == errc::not_finite &&
      contents.on_non_finite() == non_finite::skip) {
    record.clear_failure();
    outcome.set_skipped(true);
  }
}

piece_update plan_piece(const piece_map& pieces, int piece, std::span<const std::int64_t> versions,
                        const proto::Record& record, push_list pushes) {
  return cut_up(pieces, piece, versions, record, [&](stretch& part) {
    std::vector<const exchange*> contributors;
    leaves contributed;
    for (const exchange* push : pushes) {
      const span_list& spans = push->body.push().spans();
      if (const auto span = std::ranges::upper_bound(spans, part.first, {}, &proto::Span::end);
          span != spans.end()) {
        part.end = std::min(part.end, span->first() <= part.first ? span->end() : span->first());
        if (span->first() <= part.first) {
          contributed.add(*contributors.emplace_back(push));
        }
      }
    }
    part.elements = pieces.contents().elements(part.first, part.end).within(pieces.elements(piece));
    part.weight = contributed.weight();
    add_terms(part, contributors);
  });
}

piece_update plan_piece(const piece_map& pieces, int piece, std::span<const std::int64_t> versions,
                        const proto::Record& record, const array& sum) {
  return cut_up(pieces, piece, versions, record, [&](stretch& part) {
    part.elements = pieces.contents().elements(part.first, part.end).within(pieces.elements(piece));
    part.weight = record.outcome().weight();
    if (part.elements.size() > 0) {
      part.gradients = {part.elements.of(sum, pieces.elements(piece))};
      part.positions = {0};
    }
  });
}

void add_terms(stretch& part, push_list pushes) {
  std::map<std::int64_t, array> terms;
  for (const exchange* push : part.elements.size() > 0 ? pushes : push_list{}) {
    for (int partial = 0; partial < push->body.push().partials_size(); ++partial) {
      terms.emplace(push->body.push().partials(partial).position(), push->gradient(partial, part.elements));
    }
  }
  for (auto& [position, gradient] : terms) {
    part.positions.push_back(position);
    part.gradients.push_back(std::move(gradient));
  }
}

std::vector<piece_update> plan_buckets(const piece_map& pieces, std::vector<std::vector<int>> groups,
                                       push_list pushes) {
  std::vector<piece_update> made;
  std::vector<std::size_t> group_of(pieces.pieces(), groups.size());
  for (std::vector<int>& buckets : groups) {
    std::ranges::for_each(buckets, [&](int bucket) { group_of[bucket] = made.size(); });
    made.push_back({std::move(buckets)});
  }
  for (auto& [table, terms] : sort_by_table(made.empty() ? push_list{} : pushes)) {
    if (const double weight = terms.contributed.weight(); weight > 0) {
      std::ranges::stable_sort(terms.batches, {}, [](const auto& batch) { return batch.first; });
      const row_batch sums = sum_rows(terms.batches, pieces.contents().wire().tables(table).width());
      for (std::size_t group = 0; group < made.size(); ++group) {
        made[group].tables.push_back(
            {table,
             rows_where(sums, [&](std::uint64_t key) { return group_of[pieces.piece_of(key)] == group; }),
             weight});
      }
    }
  }
  return made;
}

row_batch rows_where(const row_batch& all, const key_filter& is_wanted) {
  const std::span keys = all.keys.values<std::uint64_t>();
  const std::int64_t count = std::ranges::count_if(keys, is_wanted);
  if (count == std::ssize(keys)) {
    return all;
  }
  const std::int64_t width = all.values.shape().at(1);
  std::vector<std::uint64_t> kept;
  kept.reserve(count);
  const array values = array::allocate({element_type::float32, {count, width}});
  const float* source = all.values.values<float>().data();
  float* target = values.writable().values<float>().data();
  for (const std::uint64_t key : keys) {
    if (is_wanted(key)) {
      kept.push_back(key);
      target = std::copy_n(source, width, target);
    }
    source += width;
  }
  return {std::move(kept), values};
}

double clipping_divisor(const proto::Outcome& outcome, const catalog& contents) {
  constexpr double margin = 1e-6;  // PyTorch's.
  return outcome.has_norm() ? std::max(1.0, (outcome.norm() + margin) / contents.wire().clip_norm()) : 1;
}

row_batch sum_rows(std::span<const std::pair<std::int64_t, row_batch>> batches, std::int64_t width) {
  std::size_t count = 0;
  for (const auto& [position, batch] : batches) {
    count += batch.keys.size();
  }
  std::vector<row_term> terms;
  terms.reserve(count);
  absl::flat_hash_map<std::uint64_t, std::size_t> last_terms(count);
  std::vector<std::size_t> first_terms;
  std::vector<std::uint64_t> keys;
  for (const auto& [position, batch] : batches) {
    const float* values = batch.values.values<float>().data();
    for (const std::uint64_t key : batch.keys.values<std::uint64_t>()) {
      if (const auto [last, is_new] = last_terms.try_emplace(key, terms.size()); is_new) {
        keys.push_back(key);
        first_terms.push_back(terms.size());
      } else {
        terms[std::exchange(last->second, terms.size())].next = terms.size();
      }
      terms.push_back({std::exchange(values, values + width), position, 0});
    }
  }
  if (batches.size() == 1 && keys.size() == count) {
    return batches.front().second;
  }

  const cpu::ieee_mode mode;
  const array sums = array::allocate({element_type::float32, {std::ssize(keys), width}});
  const std::span all = sums.writable().values<float>();
  std::vector<float> stack;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    sum_terms(terms, first_terms[i], all.subspan(i * width, width), stack);
  }
  return {std::move(keys), sums};
}

}  // namespace troupe
