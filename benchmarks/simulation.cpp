// Simulates a training job under many seeds, and checks its weights: bench_simulation NODES SEEDS

#include <troupe/actors/training/training.hpp>
#include <troupe/runtime/testing/cluster.hpp>

#include <algorithm>
#include <string>
#include <vector>

namespace {

/// Ten steps, with one block of weights for each node's shard and one slice for each node.
std::vector<float> train(troupe::node& node, std::int64_t nodes) {
  const std::vector<float> zeros(1024 * nodes);
  troupe::training run{
      node,
      {{"w", zeros}},
      {.samples = 20 * nodes, .batch = 2 * nodes, .slices = nodes, .optimizer = {.type = "adam"}}};
  while (troupe::training_step* step = run.next()) {
    for (troupe::slice& slice : step->slices()) {
      const auto target = static_cast<float>(slice.samples().front());
      std::ranges::transform(step->weights(), slice.gradients().begin(),
                             [=](float weight) { return weight - target; });
      slice.report(0);
    }
  }
  return {run.weights().begin(), run.weights().end()};
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words{argv + 1, argv + argc};
  const int nodes = std::stoi(words.at(0));
  auto alone = troupe::node::join();
  const std::vector<float> expected = train(alone, nodes);
  troupe::testing::explore(
      {.nodes = nodes,
       .faults = {.delays = 1, .partitions = 1, .freezes = 1, .until = std::chrono::milliseconds{10}}},
      std::stoi(words.at(1)), [&](troupe::testing::cluster& cluster) {
        cluster.run([&](troupe::node& node) {
          if (train(node, nodes) != expected) {
            throw std::logic_error{"the weights differ from those of one process"};
          }
        });
      });
}
