// A model in two stages. The first has its weights on a shard, and the second is two replicas that allreduce.
//
//     troupe run -n 3 -- build/bin/pipeline

#include <troupe/kernels/layers.hpp>

#include "pipeline.hpp"

#include <iostream>

int main() {
  auto node = troupe::node::join();
  troupe::device_options options;
  troupe::add_layers(options.operators);
  const troupe::device_manager devices{node, options};
  troupe::offer<pipeline::replica>(node);
  if (node.rank() == 0) {
    const std::vector<float> losses = pipeline::train(node, 500);
    std::cout << "first loss " << losses.front() << "\nlast loss " << losses.back() << '\n';
  }
  node.barrier();
}
