#include <troupe/actors/parameters/tables/key_index.hpp>

#include <algorithm>
#include <bit>
#include <utility>

namespace troupe {

void key_index::resize(std::size_t cells) {
  const array old_memory =
      std::exchange(memory_, array::allocate({element_type::uint64, {static_cast<std::int64_t>(cells), 2}}));
  const std::span old =
      std::exchange(cells_, {reinterpret_cast<cell*>(memory_.writable().writable_data()), cells});
  std::ranges::fill(cells_, cell{0, absent});
  shift_ = std::countl_zero(cells) + 1;
  for (const cell& entry : old) {  // Keys keep their order, so this goes through both in one sweep.
    if (entry.place != absent) {
      cells_[cell_of(entry.key)] = entry;
    }
  }
}

void key_index::set(std::uint64_t key, std::size_t place) {
  cell& own = cells_[cell_of(key)];
  size_ += own.place == absent ? 1 : 0;
  own = {key, place};
  if (3 * size_ > 2 * cells_.size()) {
    resize(2 * cells_.size());
  }
}

void key_index::erase(std::uint64_t key) {
  const auto distance = [mask = cells_.size() - 1](std::size_t from, std::size_t to) {
    return (to - from) & mask;
  };
  std::size_t gap = cell_of(key);
  for (std::size_t at = next(gap); cells_[at].place != absent; at = next(at)) {
    if (distance(first_cell(cells_[at].key, shift_), at) >=
        distance(gap, at)) {  // Its search passes the gap.
      cells_[std::exchange(gap, at)] = cells_[at];
    }
  }
  cells_[gap].place = absent;
  --size_;
}

}  // namespace troupe
