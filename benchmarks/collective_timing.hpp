#pragma once

// Times the float32 collectives of Troupe or a peer, by one method: PROGRAM OPERATION BYTES...
//
// A repeat refills the buffer, waits at a barrier and times the call; its result is then checked. Calls of up
// to 4 KiB are timed 16 in a row, since a barrier lets the ranks go further apart than one of them takes.
// Each rank prints its median as a line of JSON.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

class contender {
public:
  virtual ~contender() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  virtual void barrier() = 0;

  /// All are in place. The root is rank 0.
  virtual void allreduce(std::span<float> values) = 0;
  virtual void broadcast(std::span<float> values) = 0;
  virtual void allgather(std::span<float> values) = 0;

  /// `output` is as long as `input`. A reduce-scatter fills only its start.
  virtual void reduce_scatter(std::span<const float> /*input*/, std::span<float> /*output*/) { lacks(); }
  virtual void all_to_all(std::span<const float> /*input*/, std::span<float> /*output*/) { lacks(); }

  /// Valid until the next call.
  [[nodiscard]] virtual std::span<float> allocate(std::size_t count) {
    memory_ = std::vector<float>(count);
    return memory_;
  }

private:
  static void lacks() { throw std::logic_error{"this contender is not timed in that operation"}; }

  std::vector<float> memory_;
};

/// A call, and what it leaves at the two ends of `result` when it has been made `in_a_row` times.
struct timed_call {
  std::function<void()> make;
  std::span<const float> result;
  float first;
  float last;
};

inline timed_call prepare(contender& library, const std::string& operation, std::span<float> values,
                          std::span<float> output, int in_a_row) {
  const auto ranks = static_cast<float>(library.size());
  const float sum = ranks * (ranks + 1) / 2;
  if (operation == "allreduce") {
    const float total = sum * std::pow(ranks, static_cast<float>(in_a_row - 1));
    return {[&library, values] { library.allreduce(values); }, values, total, total};
  }
  if (operation == "broadcast") {
    return {[&library, values] { library.broadcast(values); }, values, 1, 1};
  }
  if (operation == "allgather") {
    return {[&library, values] { library.allgather(values); }, values, 1, ranks};
  }
  if (operation == "reduce_scatter") {
    return {[&library, values, output] { library.reduce_scatter(values, output); },
            output.first(output.size() / library.size()), sum, sum};
  }
  return {[&library, values, output] { library.all_to_all(values, output); }, output, 1, ranks};
}

inline double median_microseconds(contender& library, const std::string& operation, std::size_t bytes) {
  const std::size_t count = bytes / sizeof(float);
  const bool has_output = operation == "reduce_scatter" || operation == "all_to_all";
  const std::span memory = library.allocate(has_output ? 2 * count : count);
  const std::span values = memory.first(count);
  const int in_a_row = bytes <= 4096 ? 16 : 1;
  const auto [call, result, first, last] =
      prepare(library, operation, values, memory.subspan(count), in_a_row);

  std::vector<double> times(
      std::clamp<std::size_t>((std::size_t{1} << 29) / bytes, 9, in_a_row > 1 ? 100 : 500));
  const int warm_up = 1 + static_cast<int>(times.size() / 5);
  for (int repeat = -warm_up; repeat < std::ssize(times); ++repeat) {
    std::ranges::fill(memory, static_cast<float>(library.rank() + 1));
    library.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < in_a_row; ++i) {
      call();
    }
    const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
    times[std::max(repeat, 0)] = taken.count() / in_a_row;
    library.barrier();  // Checking must not take a core from a rank that is still at work.
    if (result.front() != first || result.back() != last ||
        (first == last && std::ranges::count(result, first) != std::ssize(result))) {
      throw std::logic_error{operation + " gave a wrong result"};
    }
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

inline void time_collectives(contender& library, std::span<char*> words) {
  if (std::string{words[0]} == "once") {  // For the time that a job takes to start.
    std::vector<float> values(1000);
    library.allreduce(values);
    return;
  }
  // Processes start on one core, and the kernel takes a moment to spread them.
  const auto settled = std::chrono::steady_clock::now() + std::chrono::milliseconds{200};
  float late = 0;
  while (late == 0) {
    late = std::chrono::steady_clock::now() > settled ? 1 : 0;
    library.allreduce({&late, 1});
  }
  for (const std::string bytes : words.subspan(1)) {
    const double median = median_microseconds(library, words[0], std::stoul(bytes));
    std::cout << R"({"bytes": )" + bytes + R"(, "microseconds": )" + std::to_string(median) + "}\n"
              << std::flush;
  }
}

}  // namespace bench
