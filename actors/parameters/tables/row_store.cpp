#include <troupe/actors/parameters/tables/row_store.hpp>
#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <limits>

namespace troupe {
namespace {

/// How many rows ahead memory is fetched.
constexpr std::size_t rows_ahead = 16;

}  // namespace

row_store::row_store(const proto::Catalog::Table& table, std::int64_t floats, int buckets)
    : table_{table},
      buckets_{buckets},
      rows_{{table.width(), floats}, buckets, evicts(table)},
      candidates_{{1, 1}, buckets, evicts(table)} {}

std::int64_t row_store::count_in(std::span<const int> buckets) const {
  std::int64_t count = 0;
  std::ranges::for_each(buckets, [&](int bucket) { count += rows_.count(bucket); });
  return count;
}

std::int64_t row_store::count_missing(std::span<const std::uint64_t> keys) const {
  return std::ranges::count(rows_.find(keys), row_set::absent);
}

std::int64_t row_store::count_due(std::span<const std::uint64_t> keys) const {
  if (table_.admit_after() == 0) {
    return count_missing(keys);
  }
  return std::ranges::count_if(candidates_.find(keys), [&](std::size_t place) {
    return place != row_set::absent &&
           *candidates_.pages().row(place) + 1 >= static_cast<float>(table_.admit_after());
  });
}

array row_store::keys_where(const key_filter& is_wanted) const {
  std::vector<std::uint64_t> keys;
  std::ranges::copy_if(rows().keys(), std::back_inserter(keys), is_wanted);
  return key_array(std::move(keys), is_signed_);
}

void row_store::first_values(std::uint64_t key, float* weights) const {
  const cpu::ieee_mode mode;
  const std::uint64_t state = mix(table_.seed(), key);
  const float bound = table_.bound();
  for (std::int64_t column = 0, width = rows().width(); column < width; ++column) {
    const auto whole = static_cast<std::int32_t>(mix(state, column) >> 40U) - (1 << 23);
    weights[column] = static_cast<float>(whole) * 0x1p-23F * bound;
  }
}

void row_store::read(std::span<const std::uint64_t> keys, std::span<float> weights) const {
  const std::vector<std::size_t> places = rows_.find(keys);
  const std::int64_t width = rows().width();
  float* next = weights.data();
  for (std::size_t i = 0; i < keys.size(); ++i, next += width) {
    if (i + rows_ahead < places.size() && places[i + rows_ahead] != row_set::absent) {
      const float* later = rows().row(places[i + rows_ahead]);
      prefetch(later, std::min<std::size_t>(width * sizeof(float), 1024));
      prefetch(later + width - 1, 1);
    }
    if (places[i] == row_set::absent) {
      first_values(keys[i], next);
    } else {
      std::copy_n(rows().row(places[i]), width, next);
    }
  }
}

row_batch row_store::admit(const row_batch& sums, std::int64_t version) {
  if (table_.admit_after() == 0) {
    return sums;
  }
  const key_span keys = key_span::of(sums.keys);
  const std::vector<std::size_t> places = rows_.find(keys);
  absl::flat_hash_set<std::uint64_t> waiting;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (places[i] != row_set::absent) {
      continue;
    }
    const std::size_t known = candidates_.pages().keys().size();
    const std::size_t place = candidates_.put(keys[i], version);
    float& count = *candidates_.writable_row(place);
    count = place == known ? 1 : count + 1;
    if (count < static_cast<float>(table_.admit_after())) {
      waiting.insert(keys[i]);
    } else {
      candidates_.remove(keys[i]);
    }
  }
  return rows_where(sums, [&](std::uint64_t key) { return !waiting.contains(key); });
}

std::vector<float*> row_store::open(const key_span& keys, std::int64_t version) {
  is_signed_ = is_signed_ || keys.is_signed();
  std::vector<std::size_t> places = rows_.find(keys);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (places[i] == row_set::absent) {
      places[i] = rows_.put(keys[i], version);
      float* made = rows_.writable_row(places[i]);
      first_values(keys[i], made);
      std::fill(made + rows().width(), made + rows().floats(), 0.0F);
    }
  }
  std::vector<float*> starts(keys.size());
  std::ranges::transform(places, starts.begin(), [&](std::size_t place) {
    rows_.touch(place, version);
    return rows_.writable_row(place);
  });
  return starts;
}

void row_store::edit(const row_batch& changes, std::int64_t version) {
  const key_span keys = key_span::of(changes.keys);
  const float* next = changes.values.values<float>().data();
  const bool removes = changes.values.shape().at(1) == 0;
  is_signed_ = is_signed_ || (keys.is_signed() && !removes);
  for (const std::uint64_t key : keys) {
    candidates_.remove(key);
    if (removes) {
      rows_.remove(key);
    } else {
      float* row = rows_.writable_row(rows_.put(key, version));
      std::fill(std::copy_n(next, rows().width(), row), row + rows().floats(), 0.0F);
      next += rows().width();
    }
  }
}

void row_store::evict(std::span<const int> buckets, std::int64_t version) {
  using limits = std::numeric_limits<std::int64_t>;
  const std::int64_t least_stamp =
      table_.evict_after() > 0 ? version - table_.evict_after() + 1 : limits::min();
  for (const int bucket : evicts(table_) ? buckets : buckets.first(0)) {
    const std::int64_t share =
        (table_.max_rows() / buckets_) + (bucket < table_.max_rows() % buckets_ ? 1 : 0);
    for (row_set* set : {&rows_, &candidates_}) {
      set->evict(bucket, least_stamp, table_.max_rows() > 0 ? share : limits::max());
    }
  }
}

table_contents<row_copy> row_store::copy_out(const key_filter& is_wanted) const {
  return {rows_.copy_out(is_wanted, is_signed_), candidates_.copy_out(is_wanted, is_signed_), is_signed_};
}

void row_store::remove(const key_filter& is_dropped) {
  rows_.remove_if(is_dropped);
  candidates_.remove_if(is_dropped);
}

void row_store::adopt(const table_contents<row_copy>& added) {
  rows_to_load(added.is_signed).adopt(added.rows);
  candidates_.adopt(added.candidates);
}

row_set& row_store::rows_to_load(bool is_signed) {
  is_signed_ = is_signed_ || is_signed;
  return rows_;
}

}  // namespace troupe
