// Written against release 0.1. It must compile and print the same in every later one, so do not change it.
//
//     test_compatibility [FOLDER]
//
// `checkpoint` beside it is what it saved after step 4. Its arithmetic has the same bits on every CPU.

#include <troupe/actors/collectives/group.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/parameter_client.hpp>
#include <troupe/actors/training/training.hpp>

#include <array>
#include <iostream>

namespace {

void print(std::string_view name, std::span<const float> values) {
  std::cout << name << std::hexfloat;
  for (const float value : values) {
    std::cout << ' ' << value;
  }
  std::cout << '\n';
}

void train(troupe::node& node, const char* folder) {
  const std::array initial{1.0F, 2.0F, 3.0F};
  std::string taken;
  troupe::training run{
      node,
      {{"w", initial}, {"b", initial, troupe::optimizer_options{.type = "momentum", .rate = 0.125}}},
      {.samples = 10,
       .batch = 4,
       .epochs = 3,
       .slices = 3,
       .seed = 7,
       .optimizer = {.type = "adamw", .rate = 0.25, .schedule = troupe::rate_schedule::linear},
       .tables = {{.name = "rows", .width = 3, .seed = 5}},
       .clip_norm = 2,
       .checkpoints = {.folder = folder, .keep = 9, .settings = {{"data", "none"}}},
       .checkpoint_every = 4,
       .save_state = [&] { return taken; },
       .load_state =
           [&](std::string_view state) {
             taken = state;
             std::cout << "resumed after " << taken << '\n';
           }}};
  while (troupe::training_step* step = run.next()) {
    for (troupe::slice& slice : step->slices()) {
      const std::array keys{static_cast<std::uint64_t>(slice.samples().front())};
      for (std::size_t i = 0; i < slice.gradients().size(); ++i) {
        slice.gradients()[i] = step->weights()[i] - static_cast<float>(slice.seed() % 8);
      }
      slice.add_rows("rows", keys, run.rows("rows", keys));
      slice.report(1);
    }
    taken += std::to_string(step->index());
  }
  print("weights " + taken, run.weights());
  print("rows", run.rows("rows", std::array<std::uint64_t, 3>{2, 5, 99}).values<float>());
}

void use_the_other_clients(troupe::node& node) {
  std::array values{1.0F, 2.0F};
  troupe::group world{node};
  world.allreduce(values, troupe::reduce_op::max);

  const troupe::device cpu = troupe::device_manager{node}.open("cpu");
  cpu.write("a", values);
  cpu.run(std::array{
      troupe::device_manager{node}.operators().describe("add_two", {{"X", "a"}, {"Y", "a"}, {"Out", "z"}})});

  const troupe::future<void> served = troupe::serve_parameters_async(node);
  troupe::parameter_client client{node};
  if (client.begin_init()) {
    client.init("p", values, troupe::optimizer_options{.rate = 0.25});
    client.finish_init();
  }
  print("pulled", client.push_pull({{"p", cpu.read("z")}}, {"p"}).parameters[0].values.values<float>());
  client.leave();
  node.barrier();
}

}  // namespace

int main(int argc, char** argv) try {
  auto node = troupe::node::join();
  argc > 1 ? train(node, argv[1]) : use_the_other_clients(node);
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
