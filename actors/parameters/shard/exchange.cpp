#include <troupe/actors/parameters/shard/exchange.hpp>
#include <troupe/messages/text/fail.hpp>

#include <cmath>

namespace troupe {
namespace {

void expect(bool holds, std::string_view what) {
  if (!holds) {
    refuse("a request does not fit the shard's catalog: {}", what);
  }
}

/// `arrays` has a piece for each span, any number of times over.
void check_spans(const google::protobuf::RepeatedPtrField<proto::Span>& spans, std::span<const array> arrays,
                 const catalog& contents, const range& held) {
  int last_end = 0;
  for (int i = 0; i < spans.size(); ++i) {
    const proto::Span& span = spans[i];
    expect(last_end <= span.first() && span.first() < span.end() && span.end() <= contents.parameters(),
           "its spans are out of order");
    last_end = span.end();
    for (std::size_t at = i; at < arrays.size(); at += spans.size()) {
      expect(arrays[at].type() == contents.spec(span.first()).type &&
                 arrays[at].size() == contents.elements(span).within(held).size(),
             "an array has the wrong type or size");
    }
  }
}

}  // namespace

exchange exchange::from(message<proto::Exchange> packed) {
  exchange opened{std::move(packed.body)};
  const proto::Push& push = opened.body.push();
  const proto::Pull& pull = opened.body.pull();
  auto next = packed.arrays.begin();
  const auto take = [&] {
    expect(next != packed.arrays.end(), "an array is missing");
    return std::move(*next++);
  };
  std::generate_n(std::back_inserter(opened.gradients), push.partials_size() * push.spans_size(), take);
  std::generate_n(std::back_inserter(opened.rows), push.rows_size(),
                  [&] { return row_batch{take(), take()}; });
  std::generate_n(std::back_inserter(opened.targets),
                  pull.in_place() ? pull.spans_size() + (pull.has_table() ? 1 : 0) : 0, take);
  if (pull.has_table()) {
    opened.keys = take();
  }
  return opened;
}

message<proto::Exchange> exchange::pack() && {
  message<proto::Exchange> packed{std::move(body), std::move(gradients)};
  for (row_batch& batch : rows) {
    packed.arrays.push_back(std::move(batch.keys));
    packed.arrays.push_back(std::move(batch.values));
  }
  std::ranges::move(targets, std::back_inserter(packed.arrays));
  if (packed.body.pull().has_table()) {
    packed.arrays.push_back(std::move(keys));
  }
  return packed;
}

void exchange::check(const catalog& contents, const range& held) const {
  check_spans(body.push().spans(), gradients, contents, held);
  check_spans(body.pull().spans(), targets, contents, held);
  const auto& tables = contents.wire().tables();
  const auto is_table = [&](int table) { return table >= 0 && table < tables.size(); };
  for (int i = 0; i < body.push().rows_size(); ++i) {
    const int table = body.push().rows(i).table();
    expect(is_table(table) && rows[i].keys.type() == element_type::uint64 &&
               rows[i].values.spec() == contents.rows_spec(table, rows[i].keys.size()),
           "its rows have the wrong type or size");
  }
  expect(std::ranges::all_of(body.push().tables(), is_table) &&
             (!body.pull().has_table() ||
              (is_table(body.pull().table()) && keys.type() == element_type::uint64)),
         "there is no such table");
  expect(!body.pull().has_table() ||
             (body.pull().spans().empty() &&
              (targets.empty() || targets[0].spec() == contents.rows_spec(body.pull().table(), keys.size()))),
         "the target of its rows has the wrong type or size");
  expect(!body.has_push() || body.push().settings_size() == contents.wire().optimizers_size(),
         "it lacks an optimizer's settings");
}

bool same_spans(const google::protobuf::RepeatedPtrField<proto::Span>& left,
                const google::protobuf::RepeatedPtrField<proto::Span>& right) {
  return std::ranges::equal(left, right, [](const proto::Span& one, const proto::Span& other) {
    return one.first() == other.first() && one.end() == other.end();
  });
}

void check_weight(std::string_view owner, double weight) {
  if (std::isnan(weight) || (weight != 0 && (weight < 1e-30 || weight > 1e30))) {
    refuse("the weight of {} is {}, and must be 0 or from 1e-30 to 1e30", owner, weight);
  }
}

row_batch copy_rows(const catalog& contents, int table, std::span<const std::uint64_t> keys,
                    const array_view& gradients, buffer_pool& buffers, const array_copier& carrier) {
  const array_spec wanted = contents.rows_spec(table, std::ssize(keys));
  if (gradients.type() != wanted.type || gradients.size() != wanted.size() ||
      (gradients.shape().size() == 2 && gradients.spec() != wanted)) {
    refuse("the gradient of table '{}' is {}, but {} keys need {}", contents.wire().tables(table).name(),
           to_string(gradients.spec()), keys.size(), to_string(wanted));
  }
  const array values = buffers.take(wanted);
  carrier.copy(gradients, values.writable());
  return {array::copy_of(keys), values};
}

}  // namespace troupe
