// The kernels on a GPU, through the device actor: bench_gpu ELEMENTS [fake]
//
// Each line has a name, the milliseconds of one step, and the bytes that a step must read and write. `fake`
// only tries the program out, and its times mean nothing.

#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/devices/fake_gpu.hpp>
#include <troupe/actors/parameters/shard/optimizer.hpp>

#include "timing.hpp"

#include <cmath>

namespace bench {
namespace {

using troupe::argument;
using troupe::element_type;
using program = std::vector<troupe::operator_descriptor>;

/// A message has this many steps, as the peer has between two waits.
constexpr int steps_at_once = 10;

class gpu_bench {
public:
  gpu_bench(const troupe::device_manager& devices, std::int64_t size)
      : operators_{devices.operators()}, gpu_{devices.open("gpu")}, size_{size} {}

  void time_copy() {
    time("copy", 8, {operators_.describe("cast", {{"X", fill("x", 1)}, {"Out", "out"}, {"to", "float32"}})});
    check_all("out", 1);
  }

  void time_optimizer(const std::string& name, int gradients = 1) {
    const std::string type = name == "nesterov" ? "momentum" : name;
    std::vector<argument> arguments{
        {"Gradients", fill_several(gradients, 0.5)}, {"rate", 0.001}, {"step", 100}};
    if (name == "nesterov") {
      arguments.push_back({"nesterov", true});
    }
    const std::vector slots = troupe::optimizer_slots(operators_.at(type).schema);
    for (const std::string& slot : slots) {
      arguments.push_back({slot, fill(slot, slot == "Weights" ? 1 : 0.25)});
    }
    time(gradients == 1 ? name : "sum of " + std::to_string(gradients) + " and " + name,
         4 * (gradients + (2 * std::ssize(slots))), {operators_.describe(type, arguments)});
    check_descended("Weights");
  }

  /// Tensor i has a share of the elements in proportion to 2^(i % 10), and an odd number of them.
  void time_many_tensors(const std::string& name) {
    program steps;
    for (int i = 0; i < 1000; ++i) {
      const std::int64_t size = ((size_ << (i % 10)) / 102'300) | 1;
      std::vector<argument> arguments{{"rate", 0.001}, {"step", 100}};
      for (const auto& [slot, value] :
           {std::pair{"Gradients", 0.5}, {"Weights", 1}, {"Mean", 0.25}, {"MeanSquare", 0.25}}) {
        arguments.push_back({slot, fill(slot + std::to_string(i), value, size)});
      }
      steps.push_back(operators_.describe("adam", arguments));
    }
    time(name, 28, steps);
    check_descended("Weights999");
  }

  void time_reduction(const std::string& op, int inputs, float expected) {
    time(op + " of " + std::to_string(inputs), 4 * (std::int64_t{inputs} + 1),
         {operators_.describe("reduce", {{"X", fill_several(inputs, 2)}, {"Out", "out"}, {"op", op}})});
    check_all("out", expected);
  }

  void time_checks() {
    const std::string x = fill("x", 2);
    time("cast to bfloat16", 6,
         {operators_.describe("cast", {{"X", x}, {"Out", "out"}, {"to", "bfloat16"}})});
    check_result(static_cast<float>(gpu_.read("out").values<troupe::bfloat16>().back()) == 2);
    time("finite check", 4, {operators_.describe("find_non_finite", {{"X", x}, {"Out", "out"}})});
    check_result(gpu_.read("out").values<std::int64_t>().front() == size_);
    time("norm", 4, {operators_.describe("square_sums", {{"Gradients", x}, {"Out", "out"}})});
    check_result(gpu_.read("out").values<double>().front() == 4096);
  }

private:
  std::string fill(const std::string& name, double value, std::int64_t size = 0) {
    gpu_.allocate("shape", {element_type::float32, {size == 0 ? size_ : size}});
    gpu_.run(std::array{operators_.describe("fill_like", {{"X", "shape"}, {"Out", name}, {"value", value}})});
    return name;
  }

  std::vector<std::string> fill_several(int count, double value) {
    std::vector<std::string> names(count);
    std::ranges::generate(names,
                          [&, next = 0]() mutable { return fill("term" + std::to_string(next++), value); });
    return names;
  }

  void time(const std::string& name, std::int64_t bytes_per_element, const program& step) {
    program all;
    for (int i = 0; i < steps_at_once; ++i) {
      all.insert(all.end(), step.begin(), step.end());
    }
    const double milliseconds = median_microseconds(7, [] {}, [&] { gpu_.run(all); }) / steps_at_once / 1000;
    std::cout << name << '\t' << milliseconds << '\t' << bytes_per_element * size_ << '\n' << std::flush;
  }

  void check_all(const std::string& name, float expected) const {
    const troupe::array values = gpu_.read(name);
    check_result(std::ranges::count(values.values<float>(), expected) == values.size());
  }

  void check_descended(const std::string& name) const {
    const float first = gpu_.read(name).values<float>().front();
    check_result(first < 1);
    check_all(name, first);
  }

  const troupe::operator_registry& operators_;
  troupe::device gpu_;
  std::int64_t size_;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  const std::vector<std::string> words{argv + 1, argv + argc};
  const std::int64_t size = std::stoll(words.at(0));
  auto node = troupe::node::join();
  troupe::device_options options;
  if (words.back() == "fake") {
    options.devices = troupe::testing::devices_with({troupe::testing::fake_gpu{node, {.delay = {}}}});
  }
  const troupe::device_manager devices{node, options};
  const auto fresh = [&] { return bench::gpu_bench{devices, size}; };
  fresh().time_copy();
  for (const char* name :
       {"sgd", "momentum", "nesterov", "adagrad", "adadelta", "rmsprop", "adam", "adamw"}) {
    fresh().time_optimizer(name);
  }
  fresh().time_many_tensors("adam on 1000 tensors");
  bench::gpu_bench{devices, 16'000}.time_many_tensors("adam on 1000 tiny tensors");
  fresh().time_optimizer("adam", 8);
  for (const auto& [op, expected] :
       {std::pair{"sum", 4}, {"average", 2}, {"product", 4}, {"min", 2}, {"max", 2}}) {
    fresh().time_reduction(op, 2, static_cast<float>(expected));
  }
  fresh().time_reduction("sum", 8, 16);
  fresh().time_checks();
}
