// The smallest collective: troupe run -n 3 -- build/bin/allreduce

#include <troupe/actors/collectives/group.hpp>

#include <iostream>
#include <vector>

int main() {
  auto node = troupe::node::join();  // Alone, it is a job of one.
  troupe::group world{node};
  std::vector<float> x(1000, 1.0F);
  world.allreduce(x, troupe::reduce_op::sum);
  std::cout << "rank " << world.rank() << " has " << x[0] << '\n';
}
