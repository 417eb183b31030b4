#pragma once

#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/membership/roster.hpp>

#include <map>
#include <string>
#include <vector>

namespace troupe {

/// Which actor has which name. The node that claimed a name keeps its entry up to date, so a reader who knows
/// that the actor has ended need only wait for the entry to change.
class name_book {
public:
  /// Fails if the name is held under another claim.
  result<void> publish(const proto::Publish& entry) {
    page& held = pages_[entry.name()];
    if (held.entry && !held.entry->has_ended() &&
        (held.entry->owner() != entry.owner() || held.entry->claim() != entry.claim())) {
      return error{errc::invalid_state, "the name '" + entry.name() + "' is taken"};
    }
    held.entry = entry;
    for (auto& [request, respond] : std::exchange(held.readers, {})) {
      look_up(request, std::move(respond));
    }
    return {};
  }

  [[nodiscard]] bool has_had(const std::string& name) { return pages_[name].entry.has_value(); }

  /// Answers once the name has ended, or stands for an actor other than the stale one.
  void look_up(const proto::Lookup& request, responder<proto::Publish> respond) {
    page& held = pages_[request.name()];
    if (held.entry && (held.entry->has_ended() ||
                       (held.entry->has_address() && !same(held.entry->address(), request.stale())))) {
      respond(*held.entry);
    } else if (request.at_once()) {
      respond(proto::Publish{});
    } else {
      held.readers.emplace_back(request, std::move(respond));
    }
  }

  /// The actor that `entry` names has ended. Does nothing if the name has moved on since.
  void actor_ended(proto::Publish entry, const result<void>& outcome) {
    const std::optional<proto::Publish>& current = pages_[entry.name()].entry;
    if (current && !current->has_ended() && same(current->address(), entry.address())) {
      entry = *current;
      *entry.mutable_ended() = outcome ? proto::Failure{} : to_proto(outcome.failure());
      publish(entry).value();
    }
  }

  /// Ends the names that a member kept, and the waits for those that only it could give.
  void owner_gone(const proto::Member& owner, const error& reason) {
    for (auto& [name, held] : pages_) {
      std::erase_if(held.readers, [&](const auto& reader) {
        const bool in_vain = reader.first.has_rank() && reader.first.rank() == owner.rank();
        if (in_vain) {
          reader.second(reason);
        }
        return in_vain;
      });
      if (held.entry && held.entry->owner() == owner.node() && !held.entry->has_ended() &&
          !held.entry->outlives_owner()) {
        proto::Publish last = *held.entry;
        *last.mutable_ended() = to_proto(reason);
        publish(last).value();
      }
    }
  }

private:
  struct page {
    std::optional<proto::Publish> entry;
    std::vector<std::pair<proto::Lookup, responder<proto::Publish>>> readers;  // At most one for each node.
  };

  static bool same(const proto::ActorAddress& left, const proto::ActorAddress& right) {
    return left.node() == right.node() && left.actor() == right.actor();
  }

  std::map<std::string, page> pages_;
};

}  // namespace troupe
