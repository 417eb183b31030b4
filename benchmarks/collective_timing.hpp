#pragma once

// Times the float32 collectives of Troupe or a peer, by one method: PROGRAM OPERATION BYTES...
//
// A repeat refills the buffer, waits at a barrier and times the call; its result is then checked. Calls of up
// to 4 KiB are timed 16 in a row, since a barrier lets the ranks go further apart than one of them takes.
// Each rank prints its median as a line of JSON.

#include <algorithm>
#include <chrono>
#include <cmath>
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

  /// Valid until the next call.
  [[nodiscard]] virtual std::span<float> allocate(std::size_t count) {
    memory_ = std::vector<float>(count);
    return memory_;
  }

private:
  std::vector<float> memory_;
};

inline double median_microseconds(contender& library, const std::string& operation, std::size_t bytes) {
  const std::span values = library.allocate(bytes / sizeof(float));
  const int in_a_row = bytes <= 4096 ? 16 : 1;
  const auto call = operation == "allreduce"   ? &contender::allreduce
                    : operation == "broadcast" ? &contender::broadcast
                                               : &contender::allgather;
  const auto ranks = static_cast<float>(library.size());
  const float sum = (ranks + 1) / 2 * std::pow(ranks, static_cast<float>(in_a_row));
  const float first = operation == "allreduce" ? sum : 1;
  const float last = operation == "allgather" ? ranks : first;

  std::vector<double> times(
      std::clamp<std::size_t>((std::size_t{1} << 29) / bytes, 9, in_a_row > 1 ? 100 : 500));
  const int warm_up = 1 + static_cast<int>(times.size() / 5);
  for (int repeat = -warm_up; repeat < std::ssize(times); ++repeat) {
    std::ranges::fill(values, static_cast<float>(library.rank() + 1));
    library.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < in_a_row; ++i) {
      (library.*call)(values);
    }
    const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
    times[std::max(repeat, 0)] = taken.count() / in_a_row;
    library.barrier();  // Checking must not take a core from a rank that is still at work.
    if (values.front() != first || values.back() != last ||
        (first == last && std::ranges::count(values, first) != std::ssize(values))) {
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
  for (float late = 0; late == 0; library.allreduce({&late, 1})) {
    late = std::chrono::steady_clock::now() > settled ? 1 : 0;
  }
  for (const std::string bytes : words.subspan(1)) {
    const double median = median_microseconds(library, words[0], std::stoul(bytes));
    std::cout << R"({"bytes": )" + bytes + R"(, "microseconds": )" + std::to_string(median) + "}\n"
              << std::flush;
  }
}

}  // namespace bench
