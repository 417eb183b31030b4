#pragma once

// A model of several parameters, for runs whose weights are sharded or have 16 bits.

#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/training/training.hpp>
#include <troupe/kernels/cpu/simd.hpp>

#include <array>
#include <string>
#include <vector>

namespace troupe::test {

inline array converted(const array_view& values, element_type type) {
  array made = array::allocate({type, values.shape()});
  cpu::cast(values.type(), values.data(), type, made.writable().writable_data(), values.size());
  return made;
}

struct layered_job {
  static constexpr std::array<std::int64_t, 6> sizes{3001, 0, 3, 7000, 1500, 40};
  static constexpr int unused = 4;  ///< No slice has a gradient for it.

  training_options options{.samples = 23,
                           .batch = 7,
                           .epochs = 3,
                           .slices = 5,
                           .optimizer = {.type = "adam", .rate = 0.01},
                           .alignment = 64};
  /// The parameters take them in turn.
  std::vector<element_type> types{element_type::float32};
  bool is_deferred = false;
  /// Whether the loop takes the slices as a plain span, so that it cannot be given more.
  bool collects_slices = false;

  [[nodiscard]] static std::string name(std::size_t number) { return "layer " + std::to_string(number); }

  [[nodiscard]] array first(std::size_t number) const {
    std::vector<float> values(sizes.at(number));
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>(((i * 7) + number) % 31) / 16;
    }
    return converted(values, types[number % types.size()]);
  }

  [[nodiscard]] array gradient(const array_view& weights, std::span<const std::int64_t> samples) const {
    const array wide = converted(weights, element_type::float32);
    std::vector<float> sums(weights.size());
    for (const std::int64_t sample : samples) {
      for (std::size_t i = 0; i < sums.size(); ++i) {
        sums[i] += wide.values<float>()[i] - (static_cast<float>((sample + i) % 11) / 7);
      }
    }
    return converted(sums, options.gradient_type);
  }

  [[nodiscard]] training start(node& home) const {
    std::vector<array> kept;
    std::vector<parameter> parameters;
    for (std::size_t number = 0; number < sizes.size(); ++number) {
      parameters.push_back({name(number), kept.emplace_back(first(number))});
      if (is_deferred) {
        parameters.back() = {.name = name(number),
                             .deferred = {{kept.back().spec(), [this, number] { return first(number); }}}};
      }
    }
    return {home, parameters, options};
  }

  /// On the host.
  [[nodiscard]] array weight(node& home, training& run, std::size_t number) const {
    return options.shard_weights ? array_copier{home}.copy_of(run.pull({name(number)}).front())
                                 : array_copier{home}.copy_of(run.weight(name(number)));
  }

  void compute(node& home, training& run, slice& part) const {
    for (std::size_t number = sizes.size(); number-- > 0;) {
      if (number == unused) {
        part.omit(name(number));
        continue;
      }
      const array own = gradient(weight(home, run, number), part.samples());
      if (number % 2 == 0) {
        part.done(name(number), own);
      } else {
        array_copier{home}.copy(own, part.gradient(name(number)));
      }
    }
    part.report(1);
  }

  /// The last weights as float32.
  [[nodiscard]] std::vector<float> train(node& home) const {
    training run = start(home);
    while (training_step* step = run.next()) {
      const slice_range slices = step->slices();
      if (collects_slices) {
        for (slice& part : std::span<slice>{slices.data(), slices.size()}) {
          compute(home, run, part);
        }
        continue;
      }
      for (slice& part : slices) {
        compute(home, run, part);
      }
    }
    std::vector<float> all;
    for (std::size_t number = 0; number < sizes.size(); ++number) {
      const array wide = converted(weight(home, run, number), element_type::float32);
      all.insert(all.end(), wide.values<float>().begin(), wide.values<float>().end());
    }
    return run.interrupted() ? std::vector<float>{} : all;
  }
};

}  // namespace troupe::test
