#include <troupe/actors/parameters/tables/row_set.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>

#include <algorithm>

namespace troupe {
namespace {

/// How many keys ahead memory is fetched.
constexpr std::size_t look_ahead = 32;

}  // namespace

std::vector<std::size_t> row_set::find(std::span<const std::uint64_t> keys) const {
  std::vector<std::size_t> places(keys.size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    places_.prefetch(keys[std::min(i + look_ahead, keys.size() - 1)]);
    places[i] = places_.find(keys[i]);
  }
  return places;
}

void row_set::note_age(int bucket, age added) {
  if (!oldest_.empty()) {
    oldest_[bucket].push_back(added);
    std::ranges::push_heap(oldest_[bucket], std::greater{});
  }
}

std::size_t row_set::put(std::uint64_t key, std::int64_t version) {
  std::size_t place = places_.find(key);
  if (place == absent || version < rows_.stamps()[place]) {
    note_age(bucket(key), {version, key});
  }
  if (place == absent) {
    place = rows_.add(key, version);
    places_.set(key, place);
    ++counts_[bucket(key)];
  }
  rows_.stamp(place, version);
  return place;
}

void row_set::remove(std::uint64_t key) {
  const std::size_t place = places_.find(key);
  if (place == absent) {
    return;
  }
  places_.set(rows_.keys().back(), place);
  places_.erase(key);
  rows_.remove(place);
  const int home = bucket(key);
  if (const std::int64_t left = --counts_[home];
      !oldest_.empty() && std::ssize(oldest_[home]) > (2 * left) + 16) {
    forget_removed(home);
  }
}

void row_set::forget_removed(int bucket) {
  std::vector<age> ages;
  for (const auto& [stamp, key] : oldest_[bucket]) {
    if (const std::size_t place = places_.find(key); place != absent) {
      ages.emplace_back(rows_.stamps()[place], key);
    }
  }
  std::ranges::sort(ages);  // That makes it a heap too.
  ages.erase(std::ranges::unique(ages).begin(), ages.end());
  oldest_[bucket] = std::move(ages);
}

void row_set::evict(int bucket, std::int64_t least_stamp, std::int64_t most) {
  std::vector<age>& heap = oldest_.at(bucket);
  while (!heap.empty() && (heap.front().first < least_stamp || counts_[bucket] > most)) {
    std::ranges::pop_heap(heap, std::greater{});
    const auto [stamp, key] = heap.back();
    heap.pop_back();
    if (const std::size_t place = places_.find(key); place != absent) {
      const std::int64_t now = rows_.stamps()[place];
      now == stamp ? remove(key) : note_age(bucket, {now, key});
    }
  }
}

row_copy row_set::copy_out(const key_filter& is_wanted, bool is_signed) const {
  std::vector<std::uint64_t> keys;
  std::vector<std::int64_t> stamps;
  std::vector<std::size_t> places;
  for (std::size_t place = 0; place < rows_.keys().size(); ++place) {
    if (is_wanted(rows_.keys()[place])) {
      keys.push_back(rows_.keys()[place]);
      stamps.push_back(rows_.stamps()[place]);
      places.push_back(place);
    }
  }
  const array values = array::allocate({element_type::float32, {std::ssize(places), rows_.floats()}});
  float* next = values.writable().values<float>().data();
  for (std::size_t i = 0; i < places.size(); ++i) {
    prefetch(rows_.row(places[std::min(i + look_ahead, places.size() - 1)]),
             std::min<std::size_t>(rows_.row_bytes(), 1024));
    next = std::copy_n(rows_.row(places[i]), rows_.floats(), next);
  }
  return {{key_array(std::move(keys), is_signed), values}, std::move(stamps)};
}

void row_set::remove_if(const key_filter& is_dropped) {
  for (std::size_t place = rows_.keys().size(); place-- > 0;) {
    if (const std::uint64_t key = rows_.keys()[place]; is_dropped(key)) {
      remove(key);
    }
  }
}

void row_set::adopt(const row_copy& added) {
  const key_span keys = key_span::of(added.rows.keys);
  const std::span values = added.rows.values.values<float>();
  const std::span stamps = added.stamps.values<std::int64_t>();
  for (std::size_t i = 0; i < keys.size(); ++i) {
    places_.prefetch(keys[std::min(i + look_ahead, keys.size() - 1)]);
    std::ranges::copy(values.subspan(i * rows_.floats(), rows_.floats()),
                      writable_row(put(keys[i], stamps[i])));
  }
}

}  // namespace troupe
