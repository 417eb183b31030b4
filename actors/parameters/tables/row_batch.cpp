#include <troupe/actors/parameters/tables/key_numbers.hpp>
#include <troupe/actors/parameters/tables/row_batch.hpp>
#include <troupe/kernels/arithmetic/sum_tree.hpp>
#include <troupe/kernels/cpu/ieee_mode.hpp>

#include <algorithm>
#include <utility>

namespace troupe {
namespace {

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

array key_array(std::vector<std::uint64_t> keys, bool is_signed) {
  const auto kept = std::make_shared<std::vector<std::uint64_t>>(std::move(keys));
  return array::adopt({kept->data(), {key_type(is_signed), {std::ssize(*kept)}}}, kept);
}

array sorted_keys(std::span<const array> lists) {
  std::vector<std::uint64_t> all;
  bool is_signed = false;
  for (const array& list : lists) {
    const key_span keys = key_span::of(list);
    all.insert(all.end(), keys.begin(), keys.end());
    is_signed = is_signed || keys.is_signed();
  }
  std::ranges::sort(all, {},
                    [sign = std::uint64_t{is_signed ? 1U : 0U} << 63U](auto key) { return key ^ sign; });
  return key_array(std::move(all), is_signed);
}

row_batch rows_where(const row_batch& all, const key_filter& is_wanted) {
  const key_span keys = key_span::of(all.keys);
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
  return {key_array(std::move(kept), keys.is_signed()), values};
}

row_batch sum_rows(std::span<const std::pair<std::int64_t, row_batch>> batches, std::int64_t width) {
  std::size_t count = 0;
  bool is_signed = false;
  for (const auto& [position, batch] : batches) {
    count += batch.keys.size();
    is_signed = is_signed || batch.keys.type() == element_type::int64;
  }
  key_numbers distinct{count};
  std::vector<std::uint32_t> numbers;
  numbers.reserve(count);
  for (const auto& [position, batch] : batches) {
    std::ranges::transform(key_span::of(batch.keys), std::back_inserter(numbers),
                           [&](std::uint64_t key) { return distinct.number(key); });
  }
  if (batches.size() == 1 && distinct.size() == count) {
    return batches.front().second;
  }

  std::vector<row_term> terms;
  terms.reserve(count);
  std::vector<std::pair<std::size_t, std::size_t>> lists;  // Each key's first and last term.
  lists.reserve(distinct.size());
  for (const auto& [position, batch] : batches) {
    const float* values = batch.values.values<float>().data();
    for (std::int64_t row = 0; row < batch.keys.size(); ++row) {
      if (const std::uint32_t number = numbers[terms.size()]; number == lists.size()) {
        lists.emplace_back(terms.size(), terms.size());
      } else {
        terms[std::exchange(lists[number].second, terms.size())].next = terms.size();
      }
      terms.push_back({values + (row * width), position, 0});
    }
  }
  const cpu::ieee_mode mode;
  const array sums = array::allocate({element_type::float32, {std::ssize(lists), width}});
  const std::span all = sums.writable().values<float>();
  std::vector<float> stack;
  for (std::size_t i = 0; i < lists.size(); ++i) {
    sum_terms(terms, lists[i].first, all.subspan(i * width, width), stack);
  }
  return {key_array(std::move(distinct).keys(), is_signed), sums};
}

}  // namespace troupe
