#pragma once

#include <troupe/runtime/membership/roster.hpp>

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace troupe {

/// Which launcher has which ranks. The job's first ranks are dealt when all the hosts that it starts on have
/// asked: the head's first, and the rest by name. A host that comes later gets the next ones at once.
class host_list {
public:
  struct rank_range {
    int first = 0;
    int end = 0;
  };

  /// With one host the job has its `size` from the start, and the head need not ask.
  host_list(int hosts, int size, const proto::Member& head);

  [[nodiscard]] proto::Hosts describe() const;
  /// Goes on from another head's.
  void restore(const proto::Hosts& saved);

  /// `on_dealt` gets the job's size, before any launcher has its answer.
  void reserve(const proto::Reserve& request, responder<proto::Reserved> respond,
               const std::function<void(int)>& on_dealt);

  /// Gives a job that has no rank yet, and expects no host, to `size` processes that another launcher has
  /// started. Returns whether it has.
  bool hand_over(int size);

  /// Forgets a launcher, and gives its ranks.
  rank_range remove(std::uint64_t launcher);

  [[nodiscard]] int ranks() const noexcept { return ranks_; }

  /// How many launchers the job has yet to start with, beside the head.
  [[nodiscard]] int missing() const;

private:
  struct placement {
    rank_range ranks;
    std::string host;
    int end_on_host = 0;  ///< Of its local ranks.
  };

  proto::Reserved deal(const proto::Reserve& request);

  int hosts_;
  int ranks_;
  std::uint64_t head_;
  bool dealt_;
  int hosts_served_ = dealt_ ? 1 : 0;
  std::vector<std::pair<proto::Reserve, responder<proto::Reserved>>> waiting_;
  std::map<std::uint64_t, placement> launchers_;
};

}  // namespace troupe
