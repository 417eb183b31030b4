#include <troupe/actors/parameters/shard/update_plan.hpp>
#include <troupe/actors/parameters/tables/row_store.hpp>
#include <troupe/kernels/arithmetic/exact_sum.hpp>
#include <troupe/kernels/arithmetic/sum_tree.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <ranges>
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
  [[nodiscard]] double weight() const { return partials_.empty() ? 0 : sum(&proto::Push::Partial::weight); }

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
  std::multimap<std::int64_t, row_batch> edits;  // By position.
};

std::map<int, table_terms> sort_by_table(push_list pushes) {
  std::map<int, table_terms> sorted;
  for (const exchange* push : pushes) {
    const proto::Push& body = push->body.push();
    for (const int table : std::set(body.tables().begin(), body.tables().end())) {
      sorted[table].contributed.add(*push);
    }
    for (int i = 0; i < body.rows_size(); ++i) {
      table_terms& terms = sorted[body.rows(i).table()];
      if (body.rows(i).is_edit()) {
        terms.edits.emplace(body.rows(i).position(), push->rows[i]);
      } else {
        terms.batches.emplace_back(body.rows(i).position(), push->rows[i]);
      }
    }
  }
  return sorted;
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
  // A loop with its own optimizer judges its sums itself, and the tables only stay out of such a step.
  const bool is_loops = contents.wire().returns_sums() && verdict.has_objection();
  if (record.has_failure() && from_proto(record.failure()).code() == errc::not_finite &&
      (contents.on_non_finite() == non_finite::skip || is_loops)) {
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
    // A table that nobody trains must not age.
    const bool is_frozen = terms.batches.empty() && evicts(pieces.contents().wire().tables(table));
    const double weight = is_frozen ? 0 : terms.contributed.weight();
    if (weight == 0) {
      terms.batches.clear();
    }
    std::ranges::stable_sort(terms.batches, {}, [](const auto& batch) { return batch.first; });
    table_update all{table, sum_rows(terms.batches, pieces.contents().wire().tables(table).width()), weight};
    std::ranges::copy(terms.edits | std::views::values, std::back_inserter(all.edits));
    for (std::size_t group = 0; group < made.size() && (weight > 0 || !all.edits.empty()); ++group) {
      made[group].tables.push_back(
          all.where([&](std::uint64_t key) { return group_of[pieces.piece_of(key)] == group; }));
    }
  }
  return made;
}

table_update table_update::where(const key_filter& is_wanted) const {
  table_update part{table, rows_where(sums, is_wanted), weight};
  std::ranges::transform(edits, std::back_inserter(part.edits),
                         [&](const row_batch& edit) { return rows_where(edit, is_wanted); });
  return part;
}

double clipping_divisor(const proto::Outcome& outcome, const catalog& contents) {
  constexpr double margin = 1e-6;  // PyTorch's.
  return outcome.has_norm() ? std::max(1.0, (outcome.norm() + margin) / contents.wire().clip_norm()) : 1;
}

}  // namespace troupe
