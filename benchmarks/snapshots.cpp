// `troupe train -n 2 --epochs 4 --json` with another interval between snapshots: bench_snapshots MILLISECONDS

#include <troupe/cli/commands.hpp>

#include <chrono>
#include <iostream>
#include <span>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.at(0) == "worker") {
      return troupe::cli::work(std::span{words}.subspan(1));
    }
    return troupe::cli::train({.trainers = 2,
                               .epochs = 4,
                               .snapshot_interval = std::chrono::milliseconds{std::stoi(words[0])},
                               .json = true});
  } catch (const std::exception& failure) {
    std::cerr << failure.what() << '\n';
    return 1;
  }
}
