// Saves a table whose values are -0, -1, -2 and so on, and a float16 parameter: test_saver FOLDER

#include <troupe/actors/parameters/parameter_client.hpp>

#include <iostream>
#include <numeric>

namespace {

void save_table(troupe::node& node, const std::string& folder) {
  troupe::parameter_client client{node, {.trainers = 1}};
  std::ignore = client.begin_init();
  client.init("half", std::vector(5000, troupe::float16::from(1.5F)));
  client.init({.name = "table", .width = 5, .bound = 0, .optimizer = troupe::optimizer_options{.rate = 1}});
  client.finish_init({.checkpoints = {.folder = folder}});
  std::vector<std::uint64_t> keys(300'000);
  std::iota(keys.rbegin(), keys.rend(), 0);
  std::vector<float> gradients(keys.size() * 5);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    gradients[i] = static_cast<float>((keys[i / 5] * 5) + (i % 5));
  }
  client.push({{"table", gradients, keys}});
  client.save();
}

}  // namespace

int main(int /*argc*/, char** argv) {
  auto node = troupe::node::join();
  troupe::serve_parameters_async(node);
  try {
    if (node.rank() == 0) {
      save_table(node, argv[1]);
    }
  } catch (const troupe::error& failure) {
    std::cerr << failure.what() << '\n';
    return 1;
  }
  node.barrier();
}
