// A client on rank 0, and a shard on rank 1: troupe run -n 2 -- bench_service ignore|error WORK
//
//     dense COUNT BYTES   push, SGD and pull of COUNT parameters
//     own COUNT BYTES     the same, with gradients in Troupe's memory
//     sparse ROWS         pull and Adagrad push of random rows

#include <troupe/actors/collectives/group.hpp>
#include <troupe/actors/parameters/parameter_client.hpp>

#include "timing.hpp"

#include <random>

namespace bench {
namespace {

void time_dense(troupe::parameter_client& client, troupe::non_finite check, int count, std::int64_t bytes,
                bool own_memory) {
  const int repeats = count * bytes > (1 << 20) ? 15 : 2000;
  std::vector<troupe::array> values(count);
  std::ranges::generate(values, [&] {
    return own_memory ? client.allocate({troupe::element_type::float32, {bytes / 4}})
                      : std::vector<float>(bytes / 4);
  });
  std::vector<std::string> names(count);
  std::vector<troupe::gradient> gradients(count);
  for (int i = 0; i < count; ++i) {
    gradients[i] = {names[i] = "p_" + std::to_string(i), values[i]};
    client.init(names[i], values[i], troupe::optimizer_options{.rate = 0.5});
  }
  client.finish_init({.non_finite = check});
  troupe::round_trip last;
  const auto fill = [&] {
    std::ranges::for_each(
        values, [](const troupe::array& one) { std::ranges::fill(one.writable().values<float>(), 2.0F); });
  };
  print_figure("call",
               median_microseconds(repeats, fill, [&] { last = client.push_pull(gradients, names); }));
  for (const troupe::pulled& parameter : last.parameters) {
    check_result(std::ranges::count(parameter.values.values<float>(), static_cast<float>(-repeats - 3)) ==
                 parameter.values.size());
  }
}

void time_sparse(troupe::parameter_client& client, troupe::non_finite check, std::uint64_t rows,
                 const std::string& shard_pid) {
  constexpr std::size_t batch = 4096;
  constexpr std::int64_t width = 64;
  client.init({.name = "t",
               .width = width,
               .bound = 0,
               .optimizer = troupe::optimizer_options{.type = "adagrad", .rate = 1}});
  client.finish_init({.non_finite = check});
  const auto key_of = [](std::uint64_t row) { return row * 0xD6E8'FEB8'6659'FD93U; };
  const std::vector<float> ones(batch * width, 1);
  std::vector<std::uint64_t> keys(batch);
  for (std::uint64_t next = 0; next < rows;) {
    std::ranges::generate(keys, [&] { return key_of(next++ % rows); });
    client.push({{"t", ones, keys}});
  }
  std::mt19937_64 random{1};
  troupe::pulled last;
  const double microseconds = median_microseconds(
      1000, [&] { std::ranges::generate(keys, [&] { return key_of(random() % rows); }); },
      [&] {
        last = client.pull_rows("t", keys);
        client.push({{"t", ones, keys}});
      });
  check_result(std::ranges::max(last.values.values<float>()) <= -1);
  print_figure("million rows a second", batch / microseconds);
  print_figure("memory",
               resident_megabytes(shard_pid) * 1e6 / static_cast<double>(rows * width * 2 * sizeof(float)));
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  const std::vector<std::string> words{argv + 1, argv + argc};
  auto node = troupe::node::join();
  std::vector shard_pid{node.rank() * getpid()};
  troupe::group{node}.allreduce(shard_pid, troupe::reduce_op::sum);
  if (node.rank() == 1) {
    troupe::serve_parameters(node);
    return 0;
  }
  troupe::parameter_client client{node, {.ranks = {1}}};
  bench::check_result(client.begin_init());
  const auto check = words.at(0) == "error" ? troupe::non_finite::error : troupe::non_finite::ignore;
  if (words.at(1) != "sparse") {
    bench::time_dense(client, check, std::stoi(words.at(2)), std::stoll(words.at(3)), words.at(1) == "own");
  } else {
    bench::time_sparse(client, check, std::stoull(words.at(2)), std::to_string(shard_pid[0]));
  }
}
