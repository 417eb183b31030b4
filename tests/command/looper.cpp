// A training loop of a user's own, which prints a hash of its weights: test_looper [MODE [FOLDER]]

#include <troupe/actors/training/training.hpp>

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <functional>
#include <iostream>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

namespace {

void run_earlier(troupe::node& node) {
  troupe::training earlier{node, {{"w", std::vector<float>(1)}}, {.samples = 4, .batch = 4}};
  while (troupe::training_step* step = earlier.next()) {
    for (troupe::slice& part : step->slices()) {
      part.gradients()[0] = 1;
      part.report(0);
    }
  }
  std::cout << "the first run has left " << earlier.weights()[0] << '\n';
}

void loop(const std::string& mode, const std::string& folder) {
  using namespace std::chrono_literals;
  auto node = troupe::node::join({.timeout = mode == "hang" ? 5s : 30min});
  const std::vector<float> first(4 << 20);  // So that most of a step is the shards' writing.
  if (mode == "second") {
    run_earlier(node);
  }
  troupe::training run{
      node,
      {{"w", first}},
      {.samples = 600, .batch = 4, .slices = 4, .optimizer = {.type = "momentum"}, .checkpoints = {folder}}};
  bool has_said_so = mode != "patient";
  while (troupe::training_step* step = run.next()) {
    if (!std::exchange(has_said_so, true)) {
      std::cout << "is in the loop\n" << std::flush;
    }
    if (!step->is_replay() && step->index() == 20) {
      std::cout << "under way " << getpid() << '\n' << std::flush;
    }
    if (mode == "slow" && step->index() == 30 && node.rank() == 1) {
      const troupe::node_lock whole_node{node};  // As a long handler holds it.
      std::this_thread::sleep_for(3s);
    }
    if ((mode == "lag" || mode == "hang") && step->index() == 30 && node.rank() == 1) {
      std::this_thread::sleep_for(5min);
    }
    if ((mode == "second" || mode == "patient") && step->index() > 20 && run.trainers() < node.size()) {
      std::this_thread::sleep_for(200ms);  // The replacement has time to come.
    }
    for (troupe::slice& part : step->slices()) {
      if (mode == "poison" && step->index() == 30 && part.index() == 2) {
        std::ignore = raise(SIGKILL);
      }
      for (std::size_t i = 0; i < first.size(); i += 512) {
        part.gradients()[i] = step->weights()[i] - static_cast<float>((part.samples()[0] + i) % 97);
      }
      part.report(0);
    }
  }
  if (mode == "unsaved") {
    run.trainer() == 0 ? static_cast<void>(raise(SIGKILL)) : static_cast<void>(node.next_loss());
  }
  const std::span bytes = std::as_bytes(run.weights());
  std::cout << "weights "
            << std::hash<std::string_view>{}({reinterpret_cast<const char*>(bytes.data()), bytes.size()})
            << " on " << run.trainers() << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    loop(argc > 1 ? argv[1] : "", argc > 2 ? argv[2] : "");
    return 0;
  } catch (const std::exception& thrown) {
    std::cerr << thrown.what() << '\n';
    return 3;
  }
}
