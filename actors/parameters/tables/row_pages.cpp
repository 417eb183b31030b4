#include <troupe/actors/parameters/tables/row_pages.hpp>

#include <bit>
#include <utility>

namespace troupe {
namespace {

/// Large enough for huge pages.
constexpr std::uint64_t least_page_bytes = std::uint64_t{4} << 20;

}  // namespace

row_pages::row_pages(std::int64_t width, std::int64_t floats)
    : width_{width},
      floats_{floats},
      page_bits_{static_cast<unsigned>(std::bit_width((least_page_bytes - 1) / row_bytes()))} {}

void row_pages::renew_page(std::size_t number, std::int64_t size) {
  const auto memory = std::make_shared<array>(array::allocate({element_type::float32, {size}}));
  const page made{memory, memory->writable().values<float>().data()};
  const std::size_t first = std::min(number << page_bits_, keys_.size());
  const std::size_t rows = std::min(keys_.size() - first, std::size_t{1} << page_bits_);
  if (number == pages_.size()) {
    pages_.push_back(made);
  } else {
    std::copy_n(pages_[number].start, rows * floats_, made.start);
    pages_[number] = made;
  }
}

std::size_t row_pages::add(std::uint64_t key, std::int64_t version) {
  const std::size_t place = keys_.size();
  if (const std::size_t number = place >> page_bits_; number == pages_.size()) {
    renew_page(number, number == 0 ? floats_ : floats_ << page_bits_);
  } else if (const std::int64_t size = pages_[number].memory->size(); std::cmp_equal(offset(place), size)) {
    renew_page(number, 2 * size);
  }
  keys_.push_back(key);
  stamps_.push_back(version);
  return place;
}

void row_pages::remove(std::size_t place) {
  const std::size_t last = keys_.size() - 1;
  if (place != last) {
    float* target = writable_row(place);
    std::copy_n(row(last), floats_, target);
    keys_[place] = keys_[last];
    stamps_[place] = stamps_[last];
  }
  keys_.pop_back();
  stamps_.pop_back();
  // One empty page stays, or a table that evicts what it adds would map and unmap it in every update.
  if (pages_.size() > (last >> page_bits_) + 2) {
    pages_.pop_back();
  }
}

}  // namespace troupe
