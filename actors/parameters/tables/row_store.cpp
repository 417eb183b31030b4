#include <troupe/actors/parameters/tables/row_store.hpp>
#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>
#include <troupe/messages/hashing/mix.hpp>

#include <algorithm>
#include <atomic>
#include <bit>
#include <utility>

namespace troupe {
namespace {

/// Large enough for huge pages.
constexpr std::uint64_t least_page_bytes = std::uint64_t{4} << 20;

/// How many keys ahead memory is fetched.
constexpr std::size_t look_ahead = 24;

}  // namespace

row_pages::row_pages(std::int64_t width, std::int64_t slots)
    : width_{width},
      stride_{width * slots},
      page_bits_{static_cast<unsigned>(std::bit_width((least_page_bytes - 1) / row_bytes()))} {}

row_pages::page row_pages::make_page() const {
  const auto memory =
      std::make_shared<array>(array::allocate({element_type::float32, {stride_ << page_bits_}}));
  return {memory, memory->writable().values<float>().data()};
}

float* row_pages::writable_row(std::size_t place) {
  const std::size_t number = place >> page_bits_;
  page& home = pages_[number];
  if (home.memory.use_count() > 1) {
    const page own = make_page();
    const std::size_t rows = std::min(keys_.size() - (number << page_bits_), std::size_t{1} << page_bits_);
    std::copy_n(home.start, rows * stride_, own.start);
    home = own;
  }
  std::atomic_thread_fence(std::memory_order_acquire);  // A snapshot's reader may just have let go of it.
  return home.start + offset(place);
}

std::size_t row_pages::add(std::uint64_t key) {
  if (offset(keys_.size()) == 0) {
    pages_.push_back(make_page());
  }
  keys_.push_back(key);
  return keys_.size() - 1;
}

void row_pages::remove(std::size_t place) {
  const std::size_t last = keys_.size() - 1;
  if (place != last) {
    float* target = writable_row(place);
    std::copy_n(row(last), stride_, target);
    keys_[place] = keys_[last];
  }
  keys_.pop_back();
  if (offset(last) == 0) {
    pages_.pop_back();
  }
}

std::vector<std::size_t> row_store::find(std::span<const std::uint64_t> keys) const {
  std::vector<std::size_t> places(keys.size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    places_.prefetch(keys[std::min(i + (2 * look_ahead), keys.size() - 1)]);
    const auto found = places_.find(keys[i]);
    places[i] = found == places_.end() ? absent : found->second;
  }
  return places;
}

std::int64_t row_store::count_missing(std::span<const std::uint64_t> keys) const {
  return std::ranges::count(find(keys), absent);
}

void row_store::first_values(std::uint64_t key, float* weights) const {
  const cpu::ieee_mode mode;
  const std::uint64_t state = mix(seed_, key);
  for (std::int64_t column = 0; column < rows_.width(); ++column) {
    const auto whole = static_cast<std::int32_t>(mix(state, column) >> 40U) - (1 << 23);
    weights[column] = static_cast<float>(whole) * 0x1p-23F * bound_;
  }
}

void row_store::fetch_ahead(std::span<const std::size_t> places, std::size_t now, std::int64_t slots) const {
  if (now + look_ahead < places.size() && places[now + look_ahead] != absent) {
    prefetch(rows_.row(places[now + look_ahead]),
             std::min<std::size_t>(slots * rows_.width() * sizeof(float), 1024));
  }
}

void row_store::read(std::span<const std::uint64_t> keys, std::span<float> weights) const {
  const std::vector<std::size_t> places = find(keys);
  float* next = weights.data();
  for (std::size_t i = 0; i < keys.size(); ++i, next += rows_.width()) {
    fetch_ahead(places, i, 1);
    if (places[i] == absent) {
      first_values(keys[i], next);
    } else {
      std::copy_n(rows_.row(places[i]), rows_.width(), next);
    }
  }
}

row_store::batch row_store::take(std::span<const std::uint64_t> keys) {
  const std::int64_t width = rows_.width();
  batch taken{.places = find(keys)};
  std::vector<float*> starts(slots_);
  for (float*& start : starts) {
    taken.slots.push_back(array::allocate({element_type::float32, {std::ssize(keys), width}}));
    start = taken.slots.back().writable().values<float>().data();
  }
  for (std::size_t i = 0; i < keys.size(); ++i) {
    fetch_ahead(taken.places, i, slots_);
    std::size_t& place = taken.places[i];
    if (place == absent) {
      place = places_[keys[i]] = rows_.add(keys[i]);
      float* made = rows_.writable_row(place);
      first_values(keys[i], made);
      std::fill_n(made + width, (slots_ - 1) * width, 0.0F);
    }
    for (std::int64_t slot = 0; slot < slots_; ++slot) {
      std::copy_n(rows_.row(place) + (slot * width), width, starts[slot] + (i * width));
    }
  }
  return taken;
}

row_batch row_store::copy_out(const key_filter& is_wanted) const {
  std::vector<std::uint64_t> keys;
  std::vector<std::size_t> places;
  for (std::size_t place = 0; place < rows_.keys().size(); ++place) {
    if (is_wanted(rows_.keys()[place])) {
      keys.push_back(rows_.keys()[place]);
      places.push_back(place);
    }
  }
  const std::int64_t stride = slots_ * rows_.width();
  const array values = array::allocate({element_type::float32, {std::ssize(places), stride}});
  float* next = values.writable().values<float>().data();
  for (std::size_t i = 0; i < places.size(); ++i) {
    fetch_ahead(places, i, slots_);
    next = std::copy_n(rows_.row(places[i]), stride, next);
  }
  return {std::move(keys), values};
}

void row_store::remove(const key_filter& is_dropped) {
  for (std::size_t place = rows_.keys().size(); place-- > 0;) {
    if (const std::uint64_t key = rows_.keys()[place]; is_dropped(key)) {
      places_[rows_.keys().back()] = place;
      places_.erase(key);
      rows_.remove(place);
    }
  }
}

void row_store::adopt(const row_batch& added) {
  const std::span keys = added.keys.values<std::uint64_t>();
  const std::span values = added.values.values<float>();
  const std::size_t stride = slots_ * rows_.width();
  for (std::size_t i = 0; i < keys.size(); ++i) {
    places_.prefetch(keys[std::min(i + (2 * look_ahead), keys.size() - 1)]);
    const auto [place, is_new] = places_.try_emplace(keys[i]);
    place->second = is_new ? rows_.add(keys[i]) : place->second;
    std::ranges::copy(values.subspan(i * stride, stride), rows_.writable_row(place->second));
  }
}

void row_store::put_back(const batch& changed) {
  const std::int64_t width = rows_.width();
  std::vector<const float*> starts(slots_);
  std::ranges::transform(changed.slots, starts.begin(),
                         [](const array& slot) { return slot.values<float>().data(); });
  for (std::size_t i = 0; i < changed.places.size(); ++i) {
    fetch_ahead(changed.places, i, slots_);
    float* row = rows_.writable_row(changed.places[i]);
    for (std::int64_t slot = 0; slot < slots_; ++slot) {
      std::copy_n(starts[slot] + (i * width), width, row + (slot * width));
    }
  }
}

}  // namespace troupe
