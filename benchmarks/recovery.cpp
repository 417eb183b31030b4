// What snapshots cost, and how long a recovery takes: bench_recovery dense|table SNAPSHOT_MILLISECONDS
//
// Ranks 0 and 1 train, and any others host shards. With snapshots, rank 1 kills itself after the timing.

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

void train(troupe::node& home, bool with_table, std::chrono::milliseconds interval) {
  const std::vector<float> first(with_table ? 1024 : 16 << 20);
  troupe::training_options options{.samples = 2,
                                   .batch = 2,
                                   .epochs = 1'000'000,
                                   .optimizer = {.type = "adam"},
                                   .snapshot_interval = interval > 0ms ? interval : 24h};
  if (with_table) {
    options.tables = {
        {.name = "table", .width = row_width, .optimizer = troupe::optimizer_options{.type = "adagrad"}}};
  }
  troupe::training run{home, {{"w", first}}, options};

  std::optional<steady_clock::time_point> filled;
  std::optional<std::pair<steady_clock::time_point, std::int64_t>> timed_from;
  std::optional<double> step_seconds;
  std::int64_t furthest = 0;
  std::optional<std::int64_t> went_back_to;
  while (troupe::training_step* step = run.next()) {
    const auto now = steady_clock::now();
    if (went_back_to) {
      print("resumed at", seconds_of(now.time_since_epoch()));
      print("seconds redone", static_cast<double>(furthest - *went_back_to) * step_seconds.value());
      return;
    }
    went_back_to = run.trainers() == 1 ? std::optional{step->index()} : std::nullopt;
    furthest = std::max(furthest, step->index());
    filled = filled || step->index() < filling_steps ? filled : now;
    if (filled && !timed_from && now - *filled > 8s) {
      timed_from = {now, step->index()};
    }
    if (timed_from && !step_seconds && now - timed_from->first > 6s) {
      step_seconds =
          seconds_of(now - timed_from->first) / static_cast<double>(step->index() - timed_from->second);
      print("seconds a step", *step_seconds);
      if (interval == 0ms) {
        return;
      }
    }
    if (step_seconds && home.rank() == 1 &&
        now - timed_from->first >
            6200ms + (troupe::mix(0, filled->time_since_epoch().count()) % 1000 * 1ms)) {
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
    home.rank() < 2 ? train(home, words.at(1) == "table", std::stoi(words.at(2)) * 1ms)
                    : troupe::host_shard(home);
  } catch (const troupe::error& failure) {
    if (failure.code() != troupe::errc::cancelled) {  // The other trainer has finished first.
      fmt::print(stderr, "{}\n", failure.what());
      return 1;
    }
  }
  print("megabytes", bench::peak_megabytes());
}
