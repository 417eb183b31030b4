// A table with `max_rows` under an endless stream of new ids: its memory and its rate as they go by.

#include <troupe/actors/parameters/parameter_client.hpp>

#include "timing.hpp"

#include <chrono>
#include <iostream>
#include <numeric>

int main() {
  constexpr std::int64_t batch = 4000;
  constexpr std::int64_t width = 64;
  constexpr std::int64_t million = 1'000'000;
  auto node = troupe::node::join();
  troupe::serve_parameters_async(node);
  troupe::parameter_client client{node};
  bench::check_result(client.begin_init());
  client.init({.name = "t",
               .width = width,
               .optimizer = troupe::optimizer_options{.type = "rowwise_adagrad"},
               .max_rows = million});
  client.finish_init();

  const std::vector<float> ones(batch * width, 1);
  std::vector<std::uint64_t> keys(batch);
  std::int64_t seen = 0;
  for (const std::int64_t millions : {2, 10, 50, 100}) {
    const auto start = std::chrono::steady_clock::now();
    const std::int64_t before = seen;
    for (; seen < millions * million; seen += batch) {
      std::iota(keys.begin(), keys.end(), seen);
      client.push({{"t", ones, keys}});
    }
    const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
    std::cout << R"({"millions": )" << millions << R"(, "megabytes": )" << bench::resident_megabytes("self")
              << R"(, "rate": )" << static_cast<double>(seen - before) / taken.count() << "}\n";
  }
  bench::check_result(client.keys("t").size() == million);
}
