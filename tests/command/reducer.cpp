// A program for `troupe run` to start. It sums large arrays until a rank is lost, and then once more without
// it.

#include <troupe/actors/collectives/group.hpp>

#include <unistd.h>

#include <algorithm>
#include <iostream>

int main(int argc, char** /*argv*/) {
  auto node = troupe::node::join();
  troupe::group world{node};
  const troupe::array_spec spec{troupe::element_type::float32, {8'000'000}};
  const troupe::array memory = argc > 1 ? world.allocate(spec) : troupe::array::allocate(spec);
  const auto sum_ones = [&] {
    std::ranges::fill(memory.writable().values<float>(), 1.0F);
    world.allreduce(memory.writable());
    return std::ranges::count(memory.values<float>(), static_cast<float>(world.size())) == memory.size();
  };
  try {
    sum_ones();
    std::cout << "pid " << getpid() << '\n' << std::flush;
    while (true) {  // With nothing between the calls, a kill comes in the middle of one.
      world.allreduce(memory.writable(), troupe::reduce_op::max);
    }
  } catch (const troupe::error& failure) {
    std::cout << failure.what() << '\n';
  }
  const std::vector<int> before = world.members();
  world = world.shrink();
  for (const int rank : before) {
    if (std::ranges::count(world.members(), rank) == 0) {
      node.recovered(rank);
    }
  }
  std::cout << world.size() << " ranks sum " << (sum_ones() ? "right" : "wrong") << '\n';
}
