#pragma once

#include <troupe/runtime/loop/environment.hpp>

#include <cstdint>
#include <deque>
#include <memory>
#include <string>

namespace troupe::testing {

/// All that happened in a simulation as one hash, and the last of it as text. It holds only virtual times,
/// ranks, names and payloads, which are the same in every run of a seed.
class trace {
public:
  static constexpr std::size_t kept_entries = 40;

  void add(time_point when, int rank, const delivery& arrived);

  /// For a fault, or the end of a process.
  void add(time_point when, std::string event);

  [[nodiscard]] std::uint64_t hash() const noexcept { return hash_; }

  /// One indented line for each entry that is kept.
  [[nodiscard]] std::string tail() const;

private:
  struct entry {
    time_point when;
    std::string before;
    std::unique_ptr<google::protobuf::MessageLite> body;  // Printing is slow, so it waits until it is needed.
    std::string after;
  };

  void keep(entry added);
  void absorb(std::string_view bytes);

  std::uint64_t hash_ = 0;
  std::deque<entry> entries_;
};

}  // namespace troupe::testing
