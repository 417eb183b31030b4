#pragma once

#include <troupe/actors/parameters/placement/placement.hpp>
#include <troupe/messages/schemas/recovery.pb.h>

#include <map>
#include <optional>

namespace troupe {

/// What the survivors of a generation have, and so what the next one goes on from.
struct settlement {
  /// The nodes with a copy that is up to date, or that one record brings up to date. Earlier holders come
  /// first.
  placement holders;

  /// By node, the pieces of which it lacks the last round, since their owner was lost while passing that on.
  std::map<std::uint64_t, std::vector<int>> behind;

  /// By stream, the least and the most that any piece has applied. They are equal if steps are committed.
  std::vector<std::int64_t> least;
  std::vector<std::int64_t> most;

  std::vector<proto::Record> records;
  std::optional<proto::Record> kept;  ///< Of the next step, if its sums stay.

  [[nodiscard]] bool is_whole() const;
  /// The steps that every piece has applied in every stream, unless some have applied more.
  [[nodiscard]] std::optional<std::int64_t> level() const;
};

/// From the reports of the survivors, by node. It relies on *reports are final*: every shard has halted, and
/// has ended its calls to the others, before any is asked.
///
/// Where each piece follows its owner's order, the copies that have applied the most count.
///
/// Where steps are committed (step_table.hpp) it adds two invariants:
///
/// - *No step is undone.* One that any survivor has applied is finished on all. That survivor has its
///   record, and they have its sums, by *prepared before applied*.
/// - *An attempt is whole or gone.* The sums of the next step stay if every copy has them. Otherwise all
///   discard theirs: no trainer has had all votes, so no shard has applied it.
[[nodiscard]] settlement settle(const placement& before,
                                const std::map<std::uint64_t, proto::Holdings>& reports, bool commits_steps);

}  // namespace troupe
