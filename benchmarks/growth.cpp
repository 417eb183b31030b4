// The life of a run with COUNT parameters of SIZE floats each: bench_growth COUNT SIZE FOLDER
//
// It starts, takes steps, saves, and resumes. Each parameter's gradient is reached by its name.

#include <troupe/actors/training/training.hpp>
#include <troupe/runtime/os/descriptor.hpp>

#include "timing.hpp"

#include <fcntl.h>

#include <filesystem>

namespace bench {
namespace {

constexpr int timed_steps = 15;
constexpr int all_steps = timed_steps + 3;

template <class Work>
void print_milliseconds(const std::string& name, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  print_figure(name,
               std::chrono::duration<double, std::milli>{std::chrono::steady_clock::now() - start}.count());
}

void drop_from_cache(const std::string& folder) {
  for (const auto& entry : std::filesystem::recursive_directory_iterator{folder}) {
    const troupe::descriptor file{open(entry.path().c_str(), O_RDONLY | O_CLOEXEC)};
    posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  }
}

void live(troupe::node& home, const std::vector<troupe::parameter>& parameters, const std::string& folder) {
  const troupe::training_options options{.samples = 2,
                                         .batch = 2,
                                         .epochs = all_steps + 1,
                                         .optimizer = {.type = "adam", .rate = 1},
                                         .checkpoints = {.folder = folder},
                                         .checkpoint_every = 1000};
  std::optional<troupe::training> run;
  troupe::training_step* step = nullptr;
  const auto start = [&] { step = run.emplace(home, parameters, options).next(); };
  const auto take_step = [&] {
    for (troupe::slice& part : step->slices()) {
      for (const troupe::parameter& one : parameters) {
        std::ranges::fill(part.gradient(one.name).values<float>(), 1.0F);
      }
      part.report(0);
    }
    step = run.value().next();
  };
  print_milliseconds("Start, ms", start);
  print_figure("A step, ms", median_microseconds(timed_steps, [] {}, take_step) / 1000);
  print_milliseconds("The last step and a checkpoint, ms", take_step);
  run.reset();
  drop_from_cache(folder);
  home.barrier();
  print_milliseconds("Resuming, ms", start);
  check_result(step == nullptr && std::ranges::max(run.value().weights()) < -all_steps);
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  const std::vector<std::string> words{argv + 1, argv + argc};
  const std::vector<float> zeros(std::stoull(words.at(1)));
  std::vector<troupe::parameter> parameters(std::stoull(words.at(0)));
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    parameters[i] = {"layer." + std::to_string(i) + ".weight", zeros};
  }
  auto node = troupe::node::join();
  bench::live(node, parameters, words.at(2));
  bench::print_figure("Peak MB", bench::peak_megabytes());
}
