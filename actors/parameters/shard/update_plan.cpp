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
struct leaves {
  void add(const exchange& push) {
    for (const proto::Push::Partial& partial : push.body.push().partials()) {
      positions.push_back(partial.position());
      losses.push_back(partial.loss());
      weights.push_back(partial.weight());
    }
  }

  [[nodiscard]] double sum(std::span<const double> values) const { return sum_tree{positions}.sum(values); }

  std::vector<std::int64_t> positions;
  std::vector<double> losses;
  std::vector<double> weights;
};

/// The longest stretch from `first` up to `end`, without its arrays. `cursors` go forward through each push's
/// spans.
stretch find_stretch(int first, int end, const update_round& pushed, std::span<const std::int64_t> versions,
                     std::vector<int>& cursors) {
  stretch found{.first = first, .end = end};
  for (std::size_t i = 0; i < cursors.size(); ++i) {
    const auto& spans = pushed.pushes[i]->body.push().spans();
    while (cursors[i] < spans.size() && spans[cursors[i]].end() <= first) {
      ++cursors[i];
    }
    if (cursors[i] < spans.size()) {
      const proto::Span& span = spans[cursors[i]];
      found.end = std::min(found.end, span.first() <= first ? span.end() : span.first());
      if (span.first() <= first) {
        found.spans.emplace_back(pushed.pushes[i], cursors[i]);
      }
    }
  }
  const auto differs =
      std::adjacent_find(versions.begin() + first, versions.begin() + found.end, std::not_equal_to{});
  found.end = std::min(found.end, static_cast<int>(differs - versions.begin()) + 1);
  return found;
}

/// The parameters for which no slice has a gradient, rising.
std::vector<int> omitted_by_all(const update_round& pushed) {
  std::optional<std::vector<int>> common;
  for (const exchange* push : pushed.pushes) {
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

/// What a round's pushes hold for one table.
struct table_terms {
  leaves contributed;
  std::vector<std::pair<std::int64_t, row_batch>> batches;
};

std::map<int, table_terms> sort_by_table(const update_round& pushed) {
  std::map<int, table_terms> sorted;
  for (const exchange* push : pushed.pushes) {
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

update_plan::update_plan(const update_round& pushed, const catalog& contents, const range& held,
                         std::span<const std::int64_t> versions) {
  std::vector<int> cursors(pushed.pushes.size());
  const std::vector<int> omitted = omitted_by_all(pushed);
  for (int first = 0; first < contents.parameters();) {
    const auto gap = std::ranges::lower_bound(omitted, first);
    if (gap != omitted.end() && *gap == first) {
      ++first;
      continue;
    }
    const int end =
        std::min(contents.segment_end(first), gap != omitted.end() ? *gap : contents.parameters());
    stretch next = find_stretch(first, end, pushed, versions, cursors);
    first = next.end;
    next.elements = contents.elements(next.first, next.end).within(held);
    leaves contributed;
    for (const auto& [push, span] : next.spans) {
      contributed.add(*push);
      const range piece = contents.elements(push->body.push().spans(span)).within(held);
      for (int partial = 0; partial < push->body.push().partials_size(); ++partial) {
        next.gradients.push_back(next.elements.of(push->gradient(partial, span), piece));
      }
    }
    next.weight = contributed.sum(contributed.weights);
    next.positions = std::move(contributed.positions);
    if (next.weight > 0) {
      stretches.push_back(std::move(next));
    }
  }
  for (auto& [table, terms] : sort_by_table(pushed)) {
    if (const double weight = terms.contributed.sum(terms.contributed.weights); weight > 0) {
      std::ranges::stable_sort(terms.batches, {}, [](const auto& batch) { return batch.first; });
      tables.push_back({table, sum_rows(terms.batches, contents.wire().tables(table).width()), weight});
    }
  }
}

const proto::Failure* objection_in(const update_round& pushed) {
  const auto found = std::ranges::find_if(
      pushed.pushes, [](const exchange* push) { return push->body.push().has_objection(); });
  return found == pushed.pushes.end() ? nullptr : &(*found)->body.push().objection();
}

result<proto::Outcome> judge(const update_round& decided, const catalog& contents) {
  leaves all;
  for (const exchange* push : decided.pushes) {
    all.add(*push);
  }
  proto::Outcome outcome;
  outcome.set_loss(all.sum(all.losses));
  outcome.set_weight(all.sum(all.weights));

  const proto::Vote& verdict = decided.verdict.value();
  const proto::Failure* raised = verdict.has_objection() ? &verdict.objection() : objection_in(decided);
  std::optional<error> objection = raised != nullptr ? std::optional{from_proto(*raised)} : std::nullopt;
  if (!objection && contents.wire().clip_norm() > 0) {
    exact_sum squares;
    squares.add({verdict.squares().data(), static_cast<std::size_t>(verdict.squares_size())});
    outcome.set_norm(std::sqrt(squares.total()));
    const double divisor = outcome.weight() * clipping_divisor(outcome, contents);
    if ((!std::isfinite(outcome.norm()) || divisor > std::numeric_limits<float>::max()) &&
        contents.on_non_finite() != non_finite::ignore) {
      objection = error{errc::not_finite, "the gradients are finite, but their sum or its norm is not"};
    }
  }
  if (objection && (objection->code() != errc::not_finite || contents.on_non_finite() != non_finite::skip)) {
    return *objection;
  }
  outcome.set_skipped(objection.has_value());
  return outcome;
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
