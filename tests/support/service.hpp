#pragma once

#include <troupe/actors/parameters/parameter_client.hpp>
#include <troupe/runtime/testing/cluster.hpp>

#include <functional>
#include <numeric>

namespace troupe::test {

/// Runs `work` on the first `trainers` ranks, and shards on the others.
inline void with_service(testing::cluster& job, int trainers,
                         const std::function<void(node&, parameter_client&)>& work) {
  job.run([&](node& home) {
    if (home.rank() >= trainers) {
      serve_parameters(home);
      return;
    }
    std::vector<int> shards(home.size() - trainers);
    std::iota(shards.begin(), shards.end(), trainers);
    parameter_client client{home, {.ranks = shards}};
    work(home, client);
  });
}

inline void with_service(int trainers, int shards,
                         const std::function<void(node&, parameter_client&)>& work) {
  testing::cluster job{{.nodes = trainers + shards}};
  with_service(job, trainers, work);
}

/// Enough for three shards to hold a part each.
inline constexpr std::size_t spread_size = 3100;

inline std::vector<float> spread(float value) {
  return std::vector<float>(spread_size, value);
}

/// "w" and "v" start at 0, and move by exactly the averaged gradient.
inline void init_plain(parameter_client& client, const service_options& options = {}) {
  if (client.begin_init()) {
    client.init("w", spread(0), optimizer_options{.rate = 1});
    client.init("v", spread(0), optimizer_options{.rate = 1});
    client.finish_init(options);
  }
}

/// The one value that all elements have.
inline float level(const pulled& parameter) {
  const auto [least, most] = std::ranges::minmax(parameter.values.values<float>());
  if (least != most) {
    throw std::logic_error{"the shards disagree: " + std::to_string(least) + " and " + std::to_string(most)};
  }
  return least;
}

}  // namespace troupe::test
