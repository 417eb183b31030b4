// troupe run -n 3 -- build/starter

#include "fit_line.hpp"

#include <iostream>

int main() try {
  auto node = troupe::node::join();
  const auto [slope, intercept] = fit_line(node);
  std::cout << "y = " << slope << " x + " << intercept << '\n';
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
