// The smallest job: troupe run -n 3 -- build/bin/hello

#include <troupe/runtime/node.hpp>

#include <iostream>

int main() {
  auto node = troupe::node::join();
  std::cout << "hello from rank " << node.rank() << " of " << node.size() << '\n';
  node.barrier();
}
