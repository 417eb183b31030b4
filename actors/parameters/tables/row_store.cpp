#include <troupe/actors/parameters/tables/row_store.hpp>
#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>
#include <troupe/messages/hashing/mix.hpp>

#include <algorithm>
#include <atomic>
#include <bit>
#include <numeric>
#include <utility>

namespace troupe {
namespace {

/// Large enough for huge pages.
constexpr std::uint64_t least_page_bytes = std::uint64_t{4} << 20;

/// How many keys ahead memory is fetched.
constexpr std::size_t look_ahead = 8;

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

void row_pages::truncate(std::size_t rows) {
  keys_.resize(rows);
  pages_.resize(rows == 0 ? 0 : ((rows - 1) >> page_bits_) + 1);
}

row_changes row_pages::gather(std::span<const std::size_t> changed, std::span<const std::size_t> added,
                              buffer_pool& buffers) const {
  const row_changes made{
      array::copy_of(changed), array::allocate({element_type::uint64, {std::ssize(added)}}),
      buffers.take({element_type::float32, {std::ssize(changed) + std::ssize(added), stride_}})};
  std::ranges::transform(added, made.keys.writable().values<std::uint64_t>().begin(),
                         [this](std::size_t place) { return keys_[place]; });
  float* next = made.values.writable().values<float>().data();
  for (const std::span places : {changed, added}) {
    for (std::size_t i = 0; i < places.size(); ++i) {
      prefetch(row(places[std::min(i + look_ahead, places.size() - 1)]),
               std::min<std::size_t>(row_bytes(), 1024));
      next = std::copy_n(row(places[i]), stride_, next);
    }
  }
  return made;
}

void row_pages::apply(const row_changes& changes) {
  const float* next = changes.values.values<float>().data();
  const std::span places = changes.places.values<std::uint64_t>();
  for (std::size_t i = 0; i < places.size(); ++i, next += stride_) {
    prefetch(row(places[std::min(i + look_ahead, places.size() - 1)]),
             std::min<std::size_t>(row_bytes(), 1024));
    std::copy_n(next, stride_, writable_row(places[i]));
  }
  const std::size_t page_rows = std::size_t{1} << page_bits_;
  for (std::span keys = changes.keys.values<std::uint64_t>(); !keys.empty();) {
    // A page keeps all of that memory, so it takes none that mostly holds changes.
    const bool takes_page = offset(keys_.size()) == 0 && keys.size() >= page_rows &&
                            std::ssize(places) <= changes.keys.size() / 16;
    const std::size_t rows = takes_page ? page_rows : 1;
    if (takes_page) {
      pages_.push_back({std::make_shared<array>(changes.values), const_cast<float*>(next)});
      keys_.insert(keys_.end(), keys.begin(), keys.begin() + static_cast<std::ptrdiff_t>(rows));
    } else {
      std::copy_n(next, stride_, writable_row(add(keys.front())));
    }
    keys = keys.subspan(rows);
    next += rows * stride_;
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
    } else {
      remember(place);
    }
    for (std::int64_t slot = 0; slot < slots_; ++slot) {
      std::copy_n(rows_.row(place) + (slot * width), width, starts[slot] + (i * width));
    }
  }
  return taken;
}

void row_store::adopt(const row_changes& added) {
  const std::span keys = added.keys.values<std::uint64_t>();
  const std::size_t first = rows_.keys().size();
  rows_.apply(added);
  places_.reserve(rows_.keys().size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    places_.prefetch(keys[std::min(i + (2 * look_ahead), keys.size() - 1)]);
    places_[keys[i]] = first + i;
  }
}

void row_store::remember(std::size_t place) {
  if (place < touched_.size() && !touched_[place]) {
    touched_[place] = true;
    journal& newest = journals_.back();
    newest.places.push_back(place);
    newest.values.insert(newest.values.end(), rows_.row(place), rows_.row(place) + (slots_ * rows_.width()));
  }
}

void row_store::clear_touched() {
  if (!journals_.empty()) {
    std::ranges::for_each(journals_.back().places, [this](std::size_t place) { touched_[place] = false; });
  }
}

std::int64_t row_store::mark() {
  clear_touched();
  journal& added = journals_.emplace_back(std::exchange(spare_, {}));
  added.places.clear();
  added.values.clear();
  added.rows = rows_.keys().size();
  touched_.resize(added.rows);
  return added.mark = ++marks_;
}

row_changes row_store::changes(bool all) {
  const std::size_t first_new = all ? 0 : journals_.back().rows;
  std::vector<std::size_t> added(rows_.keys().size() - first_new);
  std::iota(added.begin(), added.end(), first_new);
  buffer_pool once;
  return all ? rows_.gather({}, added, once) : rows_.gather(journals_.back().places, added, change_buffers_);
}

void row_store::roll_back(std::int64_t mark) {
  clear_touched();
  const std::int64_t stride = slots_ * rows_.width();
  for (;; journals_.pop_back()) {
    journal& newest = journals_.back();
    for (std::size_t i = 0; i < newest.places.size(); ++i) {
      std::copy_n(&newest.values[i * stride], stride, rows_.writable_row(newest.places[i]));
    }
    std::ranges::for_each(rows_.keys().subspan(newest.rows),
                          [this](std::uint64_t key) { places_.erase(key); });
    rows_.truncate(newest.rows);
    if (newest.mark == mark) {
      newest.places.clear();
      newest.values.clear();
      touched_.resize(newest.rows);
      return;
    }
  }
}

void row_store::forget_before(std::int64_t mark) {
  for (; journals_.front().mark < mark; journals_.pop_front()) {
    spare_ = std::move(journals_.front());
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
