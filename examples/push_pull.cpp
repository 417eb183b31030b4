// A loop that pushes and pulls by hand. Each trainer wants the weights at its own rank, so they end at the
// mean.
//
//     troupe run -n 3 -- build/bin/push_pull

#include <troupe/actors/parameters/parameter_client.hpp>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <vector>

namespace {

std::vector<float> backward(std::span<const float> weights, int rank) {
  std::vector<float> slope(weights.size());
  std::ranges::transform(weights, slope.begin(),
                         [rank](float weight) { return weight - static_cast<float>(rank); });
  return slope;
}

}  // namespace

int main() {
  auto node = troupe::node::join();
  troupe::serve_parameters_async(node);  // Every rank holds a shard, and trains too.
  troupe::parameter_client client{node};
  if (client.begin_init()) {
    client.init("w", std::vector<float>(10'000, 5),
                troupe::optimizer_options{.type = "momentum", .rate = 0.1});
    client.finish_init({.clip_norm = 100});
  }
  troupe::pulled w = client.pull({"w"}).front();
  while (w.version < 300) {
    const std::vector<float> slope = backward(w.values.values<float>(), node.rank());
    w = client.push_pull({{"w", slope}}, {"w"}).parameters.front();
  }
  node.barrier();  // No shard leaves before the others are done with it.

  std::cout << "w[0] = " << std::fixed << std::setprecision(3) << w.values.values<float>()[0] << '\n';
}
