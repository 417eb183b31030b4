#pragma once

#include <troupe/runtime/node.hpp>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace troupe {

namespace proto {
class JobRecord;
}

inline constexpr int launcher_rank = -1;

/// A collective's chunk has one block for each of this many stripes.
inline constexpr int max_lane_threads = 8;

/// Both ends are included. Port 0 lets the system pick.
struct port_range {
  std::uint16_t first = 0;
  std::uint16_t last = 0;
};

/// NCCL encrypts nothing, so by default it links only cards whose nodes' own links are not encrypted.
enum class nccl_choice : std::uint8_t { automatic, on, off };

/// Which job a node belongs to, and how it takes part. The defaults describe a job of one.
struct job_settings {
  std::string address;  ///< Where the head listens. Empty in a job of one.
  std::string secret;   ///< If empty, the user's own is read when it is needed.
  int rank = 0;
  int size = 1;
  bool head = true;  ///< Whether the membership actor lives here.
  lane_choice lane = lane_choice::automatic;
  duration failure_timeout = std::chrono::seconds{10};  ///< Only the head's counts. The others learn it.
  duration connect_timeout = std::chrono::seconds{60};

  /// Keeps jobs apart that share a secret. A head that has none takes that of the first node to bring one,
  /// and a launcher that has none the head's.
  std::string id;
  std::optional<int> local_rank;  ///< If the launcher has said.
  int hosts = 1;                  ///< For a head: how many launchers it waits for, with its own.
  std::string command;            ///< For a launcher: "train" or "run".
  std::string label;              ///< What errors call a node with no rank, if it is no launcher.
  bool holds_head = false;        ///< No launcher of ours is there, so this process has the head's node too.
  bool in_kubernetes = false;     ///< Names resolve late there, and a pod that has left may come again.
  bool has_launcher =
      false;  ///< One of ours has started this process, and would take the role of head for it.
  std::string first_address;  ///< For the head of a Kubernetes job: where each new pod looks for it.

  /// For a head that follows another: the record with which it does so.
  std::shared_ptr<const proto::JobRecord> heritage;

  std::filesystem::path secret_file;  ///< Where the secret is from, unless it was given as such.
  std::filesystem::path tls;
  bool plain_text = false;
  nccl_choice nccl = nccl_choice::automatic;
  std::optional<int> lane_threads;
  port_range ports;
  std::string metrics;
  std::filesystem::path trace;
  log_level log = log_level::warning;

  /// By default half of the process's share of processors, since gradients leave while the others compute.
  [[nodiscard]] int lane_threads_with(int processors) const {
    return lane_threads.value_or(std::clamp(processors / 2, 1, max_lane_threads));
  }

  [[nodiscard]] bool allows_nccl(bool within_host) const {
    return nccl == nccl_choice::automatic ? plain_text || (within_host && tls.empty())
                                          : nccl == nccl_choice::on;
  }
};

}  // namespace troupe
