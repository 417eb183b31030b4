// The optimizers at work.
//
//     troupe run -n 2 -- bench_updates step ignore|error|clip   averaging and Adam on 16 Mi parameters
//     bench_updates kernels ELEMENTS                             each operator on one thread

#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/actors/training/training.hpp>
#include <troupe/kernels/cpu/cpu_backend.hpp>
#include <troupe/kernels/programs/workspace.hpp>

#include "timing.hpp"

#include <cmath>

namespace bench {
namespace {

/// The time is from reporting the slice, which has the finite check, until the new weights are there.
void time_step(const std::string& check) {
  constexpr int repeats = 15;
  auto node = troupe::node::join();
  const std::vector<float> zeros(std::size_t{16} << 20);
  troupe::training run{
      node,
      {{"w", zeros}},
      {.samples = node.size(),
       .batch = node.size(),
       .epochs = repeats + 4,
       .optimizer = {.type = "adam", .rate = 0.001},
       .clip_norm = check == "clip" ? std::optional{1000.0} : std::nullopt,
       .non_finite = check == "error" ? troupe::non_finite::error : troupe::non_finite::ignore}};
  troupe::training_step* step = run.next();
  const auto fill = [&] {
    step->slices().front().skip_zeroing();
    std::ranges::fill(step->slices().front().gradients(), static_cast<float>(node.rank() + 1));
    node.barrier();
  };
  print_figure("step", median_microseconds(repeats, fill, [&] {
                 step->slices().front().report(0);
                 step = run.next();
               }));
  check_result(std::ranges::all_of(
      run.weights(), [](float weight) { return std::abs(weight + (0.001 * (repeats + 3))) < 1e-5; }));
  node.barrier();
}

void time_kernel(const std::string& name, std::int64_t size, bool subnormal) {
  troupe::device_context device{"CPU", troupe::make_cpu_backend(1), troupe::operator_registry::built_in()};
  troupe::workspace variables{device};
  const troupe::operator_schema& schema = device.operators.at(name == "nesterov" ? "momentum" : name).schema;
  std::vector<troupe::argument> arguments{{"Gradients", "g"}, {"rate", 0.001}, {"step", 100}};
  if (name == "nesterov") {
    arguments.push_back({"nesterov", true});
  }
  variables.write("g", std::vector(size, subnormal ? 0.0F : 0.5F));
  for (const std::string& slot : troupe::optimizer_slots(schema)) {
    variables.write(slot, std::vector(size, slot == "Weights" ? 1.0F : (subnormal ? 1e-39F : 0.25F)));
    arguments.push_back({slot, slot});
  }
  const troupe::operator_descriptor descriptor = troupe::make_descriptor(schema, arguments);
  print_figure(name + (subnormal ? ", subnormal" : ""),
               median_microseconds(15, [] {}, [&] { variables.run(descriptor); }));
  const float last = variables.read("Weights").values<float>().back();
  check_result(subnormal ? last > 0.99F : last < 1);
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  const std::vector<std::string> words{argv + 1, argv + argc};
  if (words.at(0) == "step") {
    bench::time_step(words.at(1));
    return 0;
  }
  for (const char* name :
       {"sgd", "momentum", "nesterov", "adagrad", "adadelta", "rmsprop", "adam", "adamw"}) {
    bench::time_kernel(name, std::stoll(words.at(1)), false);
    if (name != std::string{"sgd"}) {
      bench::time_kernel(name, std::stoll(words.at(1)), true);
    }
  }
}
