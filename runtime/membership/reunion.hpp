#pragma once

#include <troupe/runtime/membership/name_book.hpp>

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <vector>

namespace troupe {

/// A new head waits for the members of the record that it has taken over, and only then serves anyone. So no
/// name, barrier or run is looked for before it has been told of them.
class reunion {
public:
  /// For a job's first head, which waits for nobody.
  reunion() = default;
  explicit reunion(const proto::JobRecord& record);

  void arrive(std::uint64_t node, const proto::Recollection& told);
  void give_up_on(std::uint64_t node) { awaited_.erase(node); }
  [[nodiscard]] const std::set<std::uint64_t>& awaited() const noexcept { return awaited_; }

  /// Calls `work` once it has ended.
  void then(std::function<void()> work);

  /// Ends it if nobody is awaited, after a call of `take` with what each node has told.
  void end_if_complete(const std::function<void(const std::map<std::uint64_t, proto::Recollection>&)>& take);

private:
  bool has_ended_ = true;
  std::set<std::uint64_t> awaited_;
  std::map<std::uint64_t, proto::Recollection> told_;
  std::vector<std::function<void()>> waiters_;
};

/// Publishes the names that the nodes recollect, and gives the entries. Each member speaks for its own. Those
/// of a member that is gone are known only from whoever had looked them up.
[[nodiscard]] std::vector<proto::Publish> restore_names(
    name_book& names, const roster& members, const std::map<std::uint64_t, proto::Recollection>& told);

}  // namespace troupe
