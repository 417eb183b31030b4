// What replicas cost, and how long a recovery takes: bench_recovery dense|table COPIES
//
// Ranks 0 and 1 train, and any others host shards. With more than one copy, rank 1 kills itself after the
// timing.

#include <troupe/actors/training/training.hpp>
#include <troupe/messages/hashing/mix.hpp>

#include "timing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

namespace {

using namespace std::chrono_literals;
using std::chrono::steady_clock;

constexpr std::int64_t table_rows = 10'000'000;
constexpr std::int64_t row_width = 16;
constexpr std::int64_t filling_steps = 50;
constexpr std::int64_t keys_per_slice = 4096;

void print(const char* name, double value) {
  fmt::print("{{\"name\": \"{}\", \"value\": {}}}\n", name, value);
  std::ignore = std::fflush(stdout);
}

double seconds_of(steady_clock::duration span) {
  return std::chrono::duration<double>{span}.count();
}

/// The first steps make every row, and the later ones touch rows at random.
void touch_rows(troupe::training& run, std::int64_t step, troupe::slice& part) {
  const bool filling = step < filling_steps;
  std::vector<std::uint64_t> keys(filling ? table_rows / filling_steps / 2 : keys_per_slice);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    keys[i] =
        filling ? (((step * 2) + part.index()) * keys.size()) + i : troupe::mix(part.seed(), i) % table_rows;
  }
  part.add_rows("table", keys, run.rows("table", keys));
}

void train(troupe::node& home, bool with_table, int copies) {
  const std::vector<float> first(with_table ? 1024 : 16 << 20);
  troupe::training_options options{
      .samples = 2, .batch = 2, .epochs = 1'000'000, .optimizer = {.type = "adam"}, .copies = copies};
  if (with_table) {
    options.tables = {
        {.name = "table", .width = row_width, .optimizer = troupe::optimizer_options{.type = "adagrad"}}};
  }
  troupe::training run{home, {{"w", first}}, options};

  std::optional<steady_clock::time_point> filled;
  std::optional<std::pair<steady_clock::time_point, std::int64_t>> timed_from;
  bool is_timed = false;
  while (troupe::training_step* step = run.next()) {
    const auto now = steady_clock::now();
    if (run.trainers() ==
        1) {  // The step that the kill has disturbed is applied, so nothing is left to redo.
      print("resumed at", seconds_of(now.time_since_epoch()));
      return;
    }
    filled = filled || step->index() < filling_steps ? filled : now;
    if (filled && !timed_from && now - *filled > 1s) {
      timed_from = {now, step->index()};
    }
    if (timed_from && !is_timed && now - timed_from->first > 4s) {
      is_timed = true;
      print("seconds a step",
            seconds_of(now - timed_from->first) / static_cast<double>(step->index() - timed_from->second));
      if (copies == 1) {
        return;
      }
    }
    if (is_timed && home.rank() == 1 && now - timed_from->first > 4200ms) {
      print("killed at", seconds_of(steady_clock::now().time_since_epoch()));
      std::ignore = raise(SIGKILL);
    }
    for (troupe::slice& part : step->slices()) {
      if (with_table) {
        touch_rows(run, step->index(), part);
      }
      part.skip_zeroing();
      std::ranges::fill(part.gradients(), 0.5F);
      part.report(0);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> words(argv, argv + argc);
    troupe::node home = troupe::node::join();
    home.rank() < 2 ? train(home, words.at(1) == "table", std::stoi(words.at(2))) : troupe::host_shard(home);
  } catch (const troupe::error& failure) {
    if (failure.code() != troupe::errc::cancelled) {  // The other trainer has finished first.
      fmt::print(stderr, "{}\n", failure.what());
      return 1;
    }
  }
  print("megabytes", bench::peak_megabytes());
}
