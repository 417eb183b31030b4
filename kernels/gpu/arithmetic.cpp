#include <troupe/kernels/arithmetic/sum_tree.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/gpu/arithmetic.hpp>

#include <algorithm>

namespace troupe::gpu {
namespace {

struct list_start {
  const std::byte* address;
  element_type type;
};

/// Finds the first position at which all the lists, null ones aside, are aligned for packs.
extent extent_of(std::int64_t count, std::span<const list_start> lists) {
  for (std::int64_t head = 0; head < std::min<std::int64_t>(count, pack_bytes); ++head) {
    if (std::ranges::all_of(lists, [head](const list_start& list) {
          const auto address = reinterpret_cast<std::uintptr_t>(list.address);
          return address == 0 || (address + (head * size_of(list.type))) % pack_bytes == 0;
        })) {
      return {count, head};
    }
  }
  return {count, count};
}

template <class... Views>
extent extent_of(const array_view& first, const Views&... others) {
  return extent_of(first.size(), std::array{list_start{first.data(), first.type()},
                                            list_start{others.data(), others.type()}...});
}

/// The top of a tree, as one kernel takes it.
struct tree_top {
  element_type type;
  tree_leaves leaves{};
  std::vector<std::shared_ptr<void>> partials;  // The memory of those leaves that are whole subtrees.
};

/// The arrays of one job: the leaves that it reads, and at most the weights, their state and two copies.
class job_arrays {
public:
  job_arrays(const tree_top& top, std::int64_t count) : count_{count} {
    for (const std::byte* leaf : top.leaves) {
      if (leaf != nullptr) {
        add({leaf, top.type}, count * size_of(top.type), false);
      }
    }
  }

  std::byte* write(std::byte* address, element_type type, std::int64_t bytes) {
    add({address, type}, bytes, true);
    return address;
  }

  [[nodiscard]] extent elements() const { return extent_of(count_, std::span{starts_}.first(size_)); }
  [[nodiscard]] footprint touched() const { return std::span{accesses_}.first(size_); }

private:
  void add(list_start start, std::int64_t bytes, bool writes) {
    starts_.at(size_) = start;
    accesses_.at(size_++) = {start.address, start.address + bytes, writes};
  }

  std::int64_t count_;
  std::array<list_start, tree_slots + 5> starts_;
  std::array<memory_access, tree_slots + 5> accesses_;
  std::size_t size_ = 0;
};

/// Fits a tree of any depth into kernels: what lies too deep is combined first, into partial results.
class tree_planner {
public:
  tree_planner(backend& device, reduce_op op, terms all) : device_{device}, op_{op}, all_{all} {}

  /// Its type is float32 if 16-bit floats had to be combined in stages.
  [[nodiscard]] tree_top plan() { return plan({0, all_.arrays.size()}); }

  void combine(const tree_top& top, std::byte* output, element_type type, std::int64_t divisor) {
    job_arrays arrays{top, count()};
    arrays.write(output, type, count() * size_of(type));
    device_.run(
        reduce_launch{.op = op_, .type = top.type, .widens = type != top.type},
        reduce_job{.elements = arrays.elements(), .inputs = top.leaves, .output = output, .divisor = divisor},
        arrays.touched());
  }

private:
  struct subtree {
    std::size_t first;
    std::size_t end;

    [[nodiscard]] bool is_leaf() const { return end - first == 1; }
  };

  [[nodiscard]] std::int64_t count() const { return all_.arrays.front()->size(); }

  [[nodiscard]] std::pair<subtree, subtree> split(subtree whole) const {
    const std::span positions = all_.positions.subspan(whole.first, whole.end - whole.first);
    const auto right =
        std::ranges::lower_bound(positions, sum_tree::split(positions.front(), positions.back()));
    const std::size_t middle = whole.first + static_cast<std::size_t>(right - positions.begin());
    return {{whole.first, middle}, {middle, whole.end}};
  }

  [[nodiscard]] bool fits(subtree whole, int slots) const {
    if (whole.is_leaf() || slots == 1) {
      return whole.is_leaf();
    }
    const auto [left, right] = split(whole);
    return fits(left, slots / 2) && fits(right, slots / 2);
  }

  [[nodiscard]] tree_top plan(subtree whole) {
    const element_type type = all_.arrays.front()->type();
    tree_top top{.type = fits(whole, tree_slots) ? type : cpu::partial_type(type)};
    place(whole, 0, tree_slots, top);
    return top;
  }

  void place(subtree part, int slot, int slots, tree_top& top) {
    const array_view& first = *all_.arrays[part.first];
    if (part.is_leaf() && first.type() == top.type) {
      top.leaves[slot] = first.data();
    } else if (part.is_leaf() || slots == 1) {
      const tree_top below = plan(part);
      void* memory =
          top.partials.emplace_back(device_.allocate((count() * size_of(top.type)) + pack_bytes)).get();
      // Aligned like the inputs, so that packs stay possible.
      const auto shift =
          reinterpret_cast<std::uintptr_t>(first.data()) / size_of(first.type()) * size_of(top.type);
      std::byte* partial = static_cast<std::byte*>(memory) + (shift % pack_bytes);
      combine(below, partial, top.type, 0);
      top.leaves[slot] = partial;
    } else {
      const auto [left, right] = split(part);
      place(left, slot, slots / 2, top);
      place(right, slot + (slots / 2), slots / 2, top);
    }
  }

  backend& device_;
  reduce_op op_;
  terms all_;
};

}  // namespace

void reduce(backend& device, reduce_op op, terms inputs, std::int64_t divisor, const array_view& output) {
  if (output.size() == 0) {
    return;
  }
  tree_planner planner{device, op, inputs};
  const tree_top top = planner.plan();
  if (top.type == output.type()) {
    planner.combine(top, output.writable_data(), top.type, divisor);
    return;
  }
  const array_view wide{const_cast<std::byte*>(top.leaves[0]), {top.type, output.shape()}, {.on_gpu = true}};
  planner.combine(top, wide.writable_data(), top.type, divisor);
  cast(device, wide, output);
}

void update(backend& device, const weight_update& work) {
  const array_view& gradient = *work.gradients.arrays.front();
  if (gradient.size() == 0) {
    return;
  }
  const tree_top top = tree_planner{device, reduce_op::sum, work.gradients}.plan();
  job_arrays arrays{top, gradient.size()};
  const auto written = [&](view_list views, std::size_t index) -> std::byte* {
    return index < views.size()
               ? arrays.write(views[index]->writable_data(), top.type, views[index]->size_bytes())
               : nullptr;
  };
  std::vector<const array_view*> copies;
  std::ranges::copy_if(work.copies, std::back_inserter(copies), &array_view::size);

  update_job job{.gradients = top.leaves,
                 .weights = written(work.slots, 0),
                 .state = {written(work.slots, 1), written(work.slots, 2)},
                 .copies = {written(copies, 0), written(copies, 1)},
                 .narrow = work.narrow,
                 .wide = work.wide};
  job.elements = arrays.elements();
  std::shared_ptr<void> rows;
  if (!work.rows.empty()) {
    rows = device.allocate_copy(std::as_bytes(work.rows));
    job.rows = static_cast<const std::int64_t*>(rows.get());
    job.row_width = gradient.size() / std::ssize(work.rows);
    if (job.elements.head != 0 || job.row_width * size_of(top.type) % pack_bytes != 0) {
      job.elements.head = gradient.size();  // A pack may not straddle two rows.
    }
  }
  device.run(update_launch{.rule = work.rule, .type = top.type}, job, arrays.touched());
  for (std::size_t i = job.copies.size(); i < copies.size(); ++i) {
    device.copy_within(copies[0]->data(), copies[i]->writable_data(), gradient.size_bytes());
  }
}

void cast(backend& device, const array_view& source, const array_view& target) {
  if (source.type() == target.type()) {
    device.copy_within(source.data(), target.writable_data(), source.size_bytes());
  } else if (source.size() > 0) {
    device.run(cast_launch{source.type(), target.type(), source.data(), target.writable_data(),
                           extent_of(source, target)});
  }
}

void scale(backend& device, const array_view& source, double factor, const array_view& target) {
  if (source.size() > 0) {
    device.run(scale_launch{source.type(), source.data(), target.writable_data(), extent_of(source, target),
                            factor});
  }
}

void fill(backend& device, const array_view& target, std::uint64_t bits) {
  if (target.size() > 0) {
    device.run(fill_launch{size_of(target.type()), bits, target.writable_data(), extent_of(target)});
  }
}

void find_non_finite(backend& device, const array_view& values, const array_view& first) {
  fill(device, first, values.size());
  if (values.size() > 0 && is_float(values.type())) {
    device.run(find_non_finite_launch{values.type(), values.data(), extent_of(values),
                                      reinterpret_cast<std::int64_t*>(first.writable_data())});
  }
}

void square_sums(backend& device, terms gradients, std::int64_t block, std::int64_t offset, double divisor,
                 const array_view& sums) {
  if (sums.size() == 0) {
    return;
  }
  const tree_top top = tree_planner{device, reduce_op::sum, gradients}.plan();
  const bool aligned_alike = std::ranges::all_of(top.leaves, [&](const std::byte* leaf) {
    return leaf == nullptr ||
           (reinterpret_cast<std::uintptr_t>(leaf) - reinterpret_cast<std::uintptr_t>(top.leaves[0])) %
                   pack_bytes ==
               0;
  });
  const std::shared_ptr<void> memory = device.allocate(sums.size_bytes() * square_lanes);
  auto* lanes = static_cast<double*>(memory.get());
  device.run(square_lanes_launch{top.type, top.leaves, aligned_alike, gradients.arrays.front()->size(), block,
                                 offset, sums.size(), lanes});
  device.run(fold_lanes_launch{lanes, reinterpret_cast<double*>(sums.writable_data()), sums.size(), divisor});
}

}  // namespace troupe::gpu
