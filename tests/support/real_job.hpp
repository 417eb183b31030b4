#pragma once

// Nodes as threads of the test, with real sockets on loopback and real shared memory.

#include <troupe/assembly/start_node.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/os/os_environment.hpp>
#include <troupe/runtime/settings/settings.hpp>

#include <array>
#include <functional>
#include <future>
#include <vector>

namespace troupe::test {

inline lane_choice parse_lane(std::string_view name) {
  return read_settings({}, named_values{{"--lane", std::string{name}}}).lane;
}

/// With the number of its threads.
inline constexpr std::array every_lane{std::pair{"shm", 1}, std::pair{"tcp", 1}, std::pair{"tcp", 3}};

class real_job {
public:
  explicit real_job(int size, lane_choice lane = lane_choice::automatic,
                    const std::filesystem::path& tls = {}, std::optional<int> lane_threads = {})
      : head_{start_node(make_os_environment(), {.address = "127.0.0.1:0",
                                                 .secret = "a test's secret",
                                                 .rank = launcher_rank,
                                                 .size = size,
                                                 .lane = lane,
                                                 .tls = tls,
                                                 .lane_threads = lane_threads})} {}

  [[nodiscard]] job_settings settings_for(int rank) const {
    job_settings job = node_access(head_)->job().settings();
    job.rank = rank;
    job.head = false;
    return job;
  }

  /// Every member, joined. The test's own thread can then use any of them.
  [[nodiscard]] std::vector<node> join_all() const {
    return on_each_rank([this](int rank) { return start_node(make_os_environment(), settings_for(rank)); });
  }

  /// Calls `work(rank)` on a thread for each rank. Boost.Test is not thread-safe, so check the results
  /// afterwards.
  template <class Work>
  [[nodiscard]] std::vector<std::invoke_result_t<Work, int>> on_each_rank(const Work& work) const {
    std::vector<std::future<std::invoke_result_t<Work, int>>> threads;
    threads.reserve(head_.size());
    for (int rank = 0; rank < head_.size(); ++rank) {
      threads.push_back(std::async(std::launch::async, work, rank));
    }
    std::vector<std::invoke_result_t<Work, int>> results;
    results.reserve(threads.size());
    for (auto& thread : threads) {
      results.push_back(thread.get());
    }
    return results;
  }

private:
  node head_;
};

}  // namespace troupe::test
