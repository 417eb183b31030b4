#include <troupe/actors/parameters/tables/key_numbers.hpp>
#include <troupe/python/native/bags.hpp>

#include <algorithm>
#include <numeric>

namespace troupe::python {
namespace {

std::vector<std::int64_t> flat(const array_view& ids) {
  if (ids.size() >= lookup::is_padding) {
    refuse("a lookup can have fewer than {} ids, not {}", lookup::is_padding, ids.size());
  }
  std::vector<std::int64_t> all(ids.size());
  ids.copy_to({all.data(), {element_type::int64, ids.shape()}});
  return all;
}

/// Sets `target` to a multiple of `source`, or adds that.
void add_scaled(const float* __restrict source, float scale, float* __restrict target, std::int64_t width,
                bool is_first) {
  if (is_first) {
    std::transform(source, source + width, target, [scale](float value) { return scale * value; });
  } else {
    std::transform(source, source + width, target, target,
                   [scale](float value, float sum) { return sum + (scale * value); });
  }
}

}  // namespace

lookup::lookup(const array_view& ids, std::optional<std::int64_t> padding)
    : ids_{flat(ids)}, numbers_(ids_.size()) {
  key_numbers distinct{ids_.size()};
  std::ranges::transform(ids_, numbers_.begin(),
                         [&](std::int64_t id) { return id == padding ? is_padding : distinct.number(id); });
  keys_ = key_array(std::move(distinct).keys(), true);
}

bool lookup::has(const array_view& ids) const {
  return std::cmp_equal(ids.size(), ids_.size()) && flat(ids) == ids_;
}

void lookup::take_rows(loan rows) {
  const array_view& view = rows.view;
  if (view.on_gpu() || view.shape().size() != 2 ||
      view.values<const float>().size() != static_cast<std::size_t>(keys_.size() * view.shape()[1])) {
    refuse("the rows of {} keys must be a matrix in host memory", keys_.size());
  }
  rows_ = std::move(rows);
}

bags::bags(const lookup& ids, std::vector<std::int64_t> starts, std::vector<float> weights, bool takes_mean)
    : ids_{ids},
      starts_{std::move(starts)},
      weights_{std::move(weights)},
      takes_mean_{takes_mean},
      width_{ids.rows().shape().at(1)} {
  starts_.push_back(std::ssize(ids.numbers()));
  if (starts_.front() != 0 || !std::ranges::is_sorted(starts_)) {
    refuse("'offsets' must start at 0, and rise to at most the {} ids", starts_.back());
  }
  if (!weights_.empty() && weights_.size() != ids.numbers().size()) {
    refuse("'per_sample_weights' has {} entries for {} ids", weights_.size(), ids.numbers().size());
  }
}

template <class Visit>
void bags::for_each_id(const array_view& matrix, const Visit& visit) const {
  const std::int64_t count = std::ssize(starts_) - 1;
  if (matrix.spec() != array_spec{element_type::float32, {count, width_}} || matrix.on_gpu() ||
      (width_ > 1 && count > 0 && matrix.strides()[1] != sizeof(float))) {
    refuse("{} bags cannot have {}", count, to_string(matrix.spec()));
  }
  const std::span numbers = ids_.numbers();
  const std::int64_t stride = matrix.strides()[0];
  for (std::int64_t bag = 0; bag < count; ++bag) {
    const std::span own = numbers.subspan(starts_[bag], starts_[bag + 1] - starts_[bag]);
    const std::int64_t size = takes_mean_ ? std::ssize(own) - std::ranges::count(own, lookup::is_padding) : 1;
    const float share = size > 1 ? 1 / static_cast<float>(size) : 1;
    auto* row = reinterpret_cast<float*>(const_cast<std::byte*>(matrix.data()) + (bag * stride));
    for (std::int64_t id = starts_[bag]; id < starts_[bag + 1]; ++id) {
      if (numbers[id] != lookup::is_padding) {
        visit(row, id, numbers[id], weights_.empty() ? share : weights_[id]);
      }
    }
  }
}

void bags::pool(const array_view& pooled) const {
  const float* rows = ids_.rows().values<const float>().data();
  const std::span all = pooled.values<float>();
  float* unwritten = all.data();
  for_each_id(pooled, [&](float* sum, std::int64_t, std::uint32_t key, float share) {
    const bool is_first = sum >= unwritten;
    if (is_first) {
      std::fill(std::exchange(unwritten, sum + width_), sum, 0.0F);  // Empty bags.
    }
    add_scaled(rows + (key * width_), share, sum, width_, is_first);
  });
  std::fill(unwritten, all.data() + all.size(), 0.0F);
}

row_batch bags::spread(const array_view& gradients, float factor) const {
  const array sums = array::allocate({element_type::float32, {ids_.keys().size(), width_}});
  float* rows = sums.writable().values<float>().data();
  std::uint32_t written = 0;  // Keys are numbered in the order in which they first come.
  for_each_id(gradients, [&](const float* gradient, std::int64_t, std::uint32_t key, float share) {
    add_scaled(gradient, share * factor, rows + (key * width_), width_, key == written);
    written += key == written ? 1 : 0;
  });
  return {ids_.keys(), sums};
}

array bags::weigh(const array_view& gradients) const {
  std::vector<float> made(ids_.numbers().size());
  const float* rows = ids_.rows().values<const float>().data();
  for_each_id(gradients, [&](const float* gradient, std::int64_t id, std::uint32_t key, float) {
    made[id] = std::inner_product(gradient, gradient + width_, rows + (key * width_), 0.0F);
  });
  return made;
}

}  // namespace troupe::python
