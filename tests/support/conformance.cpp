#include <troupe/actors/collectives/client/group_client.hpp>
#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/messages/text/fail.hpp>

#include <tests/support/conformance.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>

namespace troupe::test {
namespace {

template <class T>
using wide_t = std::conditional_t<detail::half_float<T>, float, T>;

template <class T>
T narrowed(wide_t<T> value) {
  if constexpr (detail::half_float<T>) {
    return T::from(value);
  } else {
    return value;
  }
}

/// A rank's input. The floats differ in magnitude, so that any other order of adding gives other bits.
template <class T>
T sample(int rank, std::int64_t index) {
  std::uint64_t bits = ((index * 64) + rank + 1) * 0x9E37'79B9'7F4A'7C15U;
  bits = (bits ^ (bits >> 29U)) * 0xBF58'476D'1CE4'E5B9U;
  if constexpr (std::integral<T>) {
    return static_cast<T>(bits ^ (bits >> 32U));
  } else {
    const double unit = (static_cast<double>(bits >> 11U) * 0x1p-52) - 1;
    return narrowed<T>(static_cast<wide_t<T>>(std::ldexp(unit, static_cast<int>(bits % 7) - 3)));
  }
}

template <class T>
T combined(reduce_op op, T left, T right) {
  if (op == reduce_op::min || op == reduce_op::max) {
    return op == reduce_op::min ? std::min(left, right) : std::max(left, right);
  }
  if constexpr (std::integral<T>) {
    const auto a = static_cast<std::uint64_t>(+left);
    const auto b = static_cast<std::uint64_t>(+right);
    return static_cast<T>(
        std::array{a + b, a, a * b, a, a, a & b, a | b, a ^ b}.at(static_cast<std::size_t>(op)));
  } else {
    return op == reduce_op::product ? left * right : left + right;
  }
}

template <class T>
wide_t<T> subtree(reduce_op op, int first, int count, std::int64_t index) {
  if (count == 1) {
    return static_cast<wide_t<T>>(sample<T>(first, index));
  }
  const auto left = static_cast<int>(std::bit_floor(static_cast<unsigned>(count - 1)));
  return combined(op, subtree<T>(op, first, left, index), subtree<T>(op, first + left, count - left, index));
}

template <class T>
T reduced(reduce_op op, int ranks, std::int64_t index) {
  const wide_t<T> total = subtree<T>(op, 0, ranks, index);
  return narrowed<T>(op == reduce_op::average ? static_cast<wide_t<T>>(total / static_cast<wide_t<T>>(ranks))
                                              : total);
}

template <class T>
using formula = std::function<T(std::int64_t index)>;

template <class T>
void expect(std::string_view call, std::span<const T> got, std::int64_t count, const formula<T>& wanted) {
  if (std::ssize(got) != count) {
    refuse("{} gave {} elements in place of {}", call, got.size(), count);
  }
  using bits = std::array<std::byte, sizeof(T)>;
  for (std::int64_t index = 0; index < count; ++index) {
    if (std::bit_cast<bits>(got[index]) != std::bit_cast<bits>(wanted(index))) {
      refuse("{} is wrong at element {} of {} {}", call, index, count, to_string(element_type_of<T>));
    }
  }
}

enum class memory : std::uint8_t { ordinary, allocated, strided, gpu };

/// A buffer of floats. A strided one runs backwards, with a gap after each element.
class buffer {
public:
  buffer(group& members, const array_copier& carrier, memory kind, std::int64_t count,
         const formula<float>& fill)
      : carrier_{carrier}, count_{count}, step_{kind == memory::strided ? 2 : 1} {
    const array_spec spec{element_type::float32, {count * step_}};
    storage_ = kind == memory::allocated ? members.allocate(spec) : array::zeros(spec);
    values_ = storage_.writable().values<float>();
    for (std::int64_t index = 0; index < count; ++index) {
      at(index) = fill(index);
    }
    if (kind == memory::gpu) {
      on_gpu_ = carrier.copy_of(values_, carrier.place_named("gpu"));
    }
  }

  /// A copy in the same place.
  [[nodiscard]] array copy() const { return carrier_.copy_of(*this, carrier_.place_of(*this)); }

  operator array_view() const {
    if (on_gpu_) {
      return on_gpu_->writable();
    }
    if (step_ == 1 || count_ == 0) {
      return values_;
    }
    return {&at(0), {element_type::float32, {count_}}, {.strides = {-8}}};
  }

  void must_hold(std::string_view call, const formula<float>& wanted) const {
    if (on_gpu_) {
      carrier_.copy(*on_gpu_, values_);
    }
    expect<float>(call, values_, count_ * step_, [&](std::int64_t place) {
      if (step_ == 1) {
        return wanted(place);
      }
      return place % 2 == 0 ? wanted(count_ - 1 - (place / 2)) : 0.0F;
    });
  }

private:
  [[nodiscard]] float& at(std::int64_t index) const {
    return values_[step_ == 1 ? index : 2 * (count_ - 1 - index)];
  }

  const array_copier& carrier_;
  std::int64_t count_;
  std::int64_t step_;
  array storage_;
  std::span<float> values_;
  std::optional<array> on_gpu_;
};

formula<float> input_of(int rank, std::int64_t first = 0) {
  return [=](std::int64_t index) { return sample<float>(rank, first + index); };
}

struct trial {
  group& members;
  const array_copier& carrier;
  memory kind;
  std::int64_t length;
  int root;
  int rank = members.rank();
  int ranks = members.size();

  [[nodiscard]] buffer own(std::int64_t count) const {
    return {members, carrier, kind, count, input_of(rank)};
  }
  [[nodiscard]] buffer blank(std::int64_t count) const {
    return {members, carrier, kind, count, input_of(63)};
  }

  [[nodiscard]] formula<float> sums(std::int64_t first) const {
    return [this, first](std::int64_t index) { return reduced<float>(reduce_op::sum, ranks, first + index); };
  }

  /// Each rank's part in turn, from `first` on.
  [[nodiscard]] formula<float> parts(std::int64_t first) const {
    return [this, first](std::int64_t index) {
      return sample<float>(static_cast<int>(index / length), first + (index % length));
    };
  }

  void must_hold(std::string_view call, const array& got, std::int64_t count,
                 const formula<float>& wanted) const {
    expect<float>(call, carrier.copy_of(got).values<float>(), count, wanted);
  }

  void reductions() const {
    const buffer everywhere = own(length);
    members.allreduce(everywhere);
    everywhere.must_hold("allreduce", sums(0));

    const buffer at_root = own(length);
    members.reduce(at_root, root);
    at_root.must_hold("reduce", rank == root ? sums(0) : input_of(rank));

    const buffer whole = own(length * ranks);
    const buffer part = blank(length);
    members.reduce_scatter(whole, part);
    part.must_hold("reduce_scatter", sums(rank * length));
    whole.must_hold("the input of reduce_scatter", input_of(rank));
  }

  void moves() const {
    const buffer shared = own(length);
    members.broadcast(rank == root ? array_view{shared}.as_read_only() : shared, root);
    shared.must_hold("broadcast", input_of(root));

    const buffer part = blank(length);
    members.scatter(own(rank == root ? length * ranks : 0), part, root);
    part.must_hold("scatter", input_of(root, rank * length));

    const buffer at_root = blank(length * ranks);
    members.gather(own(length), at_root, root);
    at_root.must_hold("gather", rank == root ? parts(0) : input_of(63));

    const buffer everywhere = blank(length * ranks);
    members.allgather(own(length), everywhere);
    everywhere.must_hold("allgather", parts(0));

    const buffer in_place{members, carrier, kind, length * ranks,
                          [&](std::int64_t index) { return index / length == rank ? parts(0)(index) : -1; }};
    members.allgather(in_place);
    in_place.must_hold("allgather in place", parts(0));

    const buffer swapped = blank(length * ranks);
    members.all_to_all(own(length * ranks), swapped);
    swapped.must_hold("all_to_all", parts(rank * length));
  }

  [[nodiscard]] std::int64_t share(int origin, int receiver) const {
    return std::array<std::int64_t, 4>{length, 0, 1, length / 3}.at((origin + (3 * receiver) + root) % 4);
  }

  void unequal_moves() const {
    const unequal_parts gathered = members.allgatherv(own(share(rank, 0)));
    std::vector<std::int64_t> lengths(ranks);
    std::int64_t total = 0;
    for (int receiver = 0; receiver < ranks; ++receiver) {
      total += lengths[receiver] = share(rank, receiver);
    }
    const unequal_parts swapped = members.all_to_allv(own(total), lengths);
    for (int origin = 0; origin < ranks; ++origin) {
      std::int64_t first = 0;
      for (int receiver = 0; receiver < rank; ++receiver) {
        first += share(origin, receiver);
      }
      must_hold("allgatherv", gathered.part(origin), share(origin, 0), input_of(origin));
      must_hold("all_to_allv", swapped.part(origin), share(origin, rank), input_of(origin, first));
    }
  }

  /// Passes values round a ring, while three collectives are in flight.
  void transfers() const {
    const array summed = own(length).copy();
    const array shared = own(length).copy();
    std::vector<future<void>> calls;
    calls.push_back(members.allreduce_async(summed));
    calls.push_back(members.barrier_async());
    calls.push_back(members.broadcast_async(shared, root));
    if (ranks > 1) {
      const int before = (rank + ranks - 1) % ranks;
      calls.push_back(members.send_async(own(length).copy(), (rank + 1) % ranks));
      const buffer passed = blank(length);
      members.receive(passed, before);
      passed.must_hold("receive", input_of(before));
    }
    when_all(std::move(calls)).get();
    must_hold("allreduce_async", summed, length, sums(0));
    must_hold("broadcast_async", shared, length, input_of(root));
  }
};

template <class T>
void check_reduction(group& members, reduce_op op, std::int64_t length, const array_copier& carrier,
                     array_copier::place where) {
  std::vector<T> values(length);
  for (std::int64_t index = 0; index < length; ++index) {
    values[index] = sample<T>(members.rank(), index);
  }
  const array given = carrier.copy_of(values, where);
  members.allreduce(given.writable(), op);
  carrier.copy(given, values);
  expect<T>(detail::reduce_op_names.at(static_cast<std::size_t>(op)), values, length,
            [&](std::int64_t index) { return reduced<T>(op, members.size(), index); });
}

}  // namespace

void set_tuning(node& home, const collective_tuning& tuning) {
  const node_lock lock{home};
  tuning_of(home) = tuning;
}

void check_every_call(node& home, group& members, std::span<const std::int64_t> lengths, bool on_gpu) {
  const array_copier carrier{home};
  int turn = 0;
  for (const std::int64_t length : lengths) {
    for (const memory kind : {memory::ordinary, memory::allocated, memory::strided}) {
      // In the second turn of each length the ranks' kinds of memory differ.
      const bool differs = kind == memory::allocated && members.rank() % 3 == 2;
      const memory usual = on_gpu ? memory::gpu : kind;
      const trial next{members, carrier, differs ? memory::ordinary : usual, length, turn++ % members.size()};
      next.reductions();
      next.moves();
      next.unequal_moves();
      next.transfers();
    }
  }
}

void check_every_reduction(node& home, group& members, std::int64_t length, std::optional<int> gpu) {
  using enum reduce_op;
  for (int number = 0; number < detail::element_type_count; ++number) {
    const auto type = static_cast<element_type>(number);
    for (const reduce_op op : is_float(type)
                                  ? std::vector{sum, average, product, min, max}
                                  : std::vector{sum, product, min, max, bit_and, bit_or, bit_xor}) {
      visit(type, [&]<class T>(T) { check_reduction<T>(members, op, length, array_copier{home}, gpu); });
    }
  }
}

}  // namespace troupe::test
