#pragma once

// A training loop and a client's loop whose arrays may be on any device. Each gives its weights on the host.

#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/parameters/parameter_client.hpp>

#include <tests/support/toy_job.hpp>

namespace troupe::test {

inline training_options toy_on(const std::string& shards, const std::string& loop) {
  return {.samples = 40,
          .batch = 16,
          .epochs = 2,
          .slices = 5,
          .optimizer = {.type = "adam", .rate = 0.1},
          .clip_norm = 1,
          .shard_device = shards,
          .arrays_on = loop};
}

inline array train_toy_anywhere(node& home, const training_options& options) {
  const array_copier carrier{home};
  training run = start_toy(home, options);
  while (training_step* step = run.next()) {
    const array weights = carrier.copy_of(step->weight("w"));
    for (slice& part : step->slices()) {
      const array gradients = carrier.copy_of(part.gradient("w"));  // They start as zeros.
      const double loss =
          toy_backward(weights.values<float>(), part.samples(), gradients.writable().values<float>());
      carrier.copy(gradients, part.gradient("w"));
      part.report(loss);
    }
  }
  return carrier.copy_of(run.weight("w"));
}

/// Every rank has a shard. The gradients are the pulled arrays themselves.
inline std::vector<array> push_and_pull_anywhere(node& home, const std::string& shards,
                                                 const std::string& loop) {
  const array_copier carrier{home};
  serve_parameters_async(home);
  parameter_client client{home, {.arrays_on = loop}};
  if (client.begin_init()) {
    std::vector<float> first(toy_size);
    std::ranges::generate(first, [at = 0]() mutable { return toy_target(1, at++); });
    client.init("w", carrier.copy_of(first, carrier.place_named(loop)), optimizer_options{.type = "adamw"});
    client.init("half", std::vector(1500, bfloat16::from(0.3F)), optimizer_options{.type = "momentum"});
    client.init("count", std::vector<std::int64_t>{1, 2, 3});
    client.init("empty", std::vector<float>{});
    client.init({.name = "table", .width = 3, .optimizer = optimizer_options{.type = "adagrad"}});
    client.finish_init({.clip_norm = 10, .shard_device = shards});
  }
  const std::vector<std::string> names{"w", "half", "count", "empty"};
  const std::vector<std::uint64_t> keys{5, 77, 5, static_cast<std::uint64_t>(home.rank())};
  std::vector<pulled> now = client.pull(names);
  for (int step = 0; step < 3; ++step) {
    const pulled rows = client.pull_rows("table", keys);
    std::vector<gradient> gradients{{"table", rows.values, keys}};
    for (std::size_t i = 0; i < names.size(); ++i) {
      gradients.push_back({names[i], now[i].values});
    }
    now = (step == 1 ? client.push_pull_async(gradients, names).get() : client.push_pull(gradients, names))
              .parameters;
  }
  now.push_back(client.pull_rows("table", keys));
  std::vector<array> results;
  for (const pulled& each : now) {
    if (each.values.size() > 0 && carrier.place_of(each.values) != carrier.place_named(loop)) {
      throw std::logic_error{"a pulled array is not where it was asked for"};
    }
    results.push_back(carrier.copy_of(each.values));
  }
  home.barrier();
  return results;
}

}  // namespace troupe::test
