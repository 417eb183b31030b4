#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

/// The median time of `work`, after three calls that warm up. `prepare` comes before each, and is not timed.
template <class Prepare, class Work>
double median_microseconds(int repeats, const Prepare& prepare, const Work& work) {
  std::vector<double> times(repeats + 3);
  for (double& time : times) {
    prepare();
    const auto start = std::chrono::steady_clock::now();
    work();
    time = std::chrono::duration<double, std::micro>{std::chrono::steady_clock::now() - start}.count();
  }
  std::sort(times.begin() + 3, times.end());
  return times[3 + (repeats / 2)];
}

inline void print_figure(const std::string& name, double value) {
  std::cout << R"({"name": ")" + name + R"(", "value": )" + std::to_string(value) + "}\n" << std::flush;
}

inline void check_result(bool right) {
  if (!right) {
    throw std::logic_error{"the result is wrong"};
  }
}

inline double resident_megabytes(const std::string& pid) {
  double pages = 0;
  std::ifstream{"/proc/" + pid + "/statm"} >> pages >> pages;
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / 1e6;
}

inline double peak_megabytes() {
  rusage used{};
  getrusage(RUSAGE_SELF, &used);
  return static_cast<double>(used.ru_maxrss) * 1024 / 1e6;
}

}  // namespace bench
