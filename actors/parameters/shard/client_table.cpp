#include <troupe/actors/parameters/shard/client_table.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <set>

namespace troupe {

void client_table::attach(const client& id, claim given) {
  if (given.trainer >= 0) {
    if (std::ranges::any_of(clients_, [&](const auto& entry) {
          return entry.second.trainer == given.trainer && entry.first != id;
        })) {
      refuse("another client is trainer {} already; give each its own 'trainer', or set 'pull_only'",
             given.trainer);
    }
    std::erase_if(departures_,
                  [&](const departure& earlier) { return earlier.who.trainer == given.trainer; });
    absent_.erase(given.trainer);
    homes_.insert_or_assign(given.trainer, std::pair{given, id.first});
  }
  clients_.insert_or_assign(id, given);
}

void client_table::detach(const client& id, bool stays, std::int64_t last_number) {
  const auto found = clients_.find(id);
  if (found == clients_.end()) {
    return;
  }
  if (found->second.trainer >= 0) {
    departures_.push_back({found->second, last_number});
    found->second.trainer = -1;
  }
  if (!stays) {
    clients_.erase(found);
  }
}

std::vector<client_table::client> client_table::lose(std::uint64_t node) {
  std::vector<client> lost;
  std::erase_if(clients_, [&](const auto& entry) {
    if (entry.first.first == node) {
      lost.push_back(entry.first);
    }
    return entry.first.first == node;
  });
  for (const auto& [trainer, home] : homes_) {
    if (home.second == node) {
      departures_.push_back({home.first, std::nullopt});
    }
  }
  return lost;
}

std::vector<client_table::departure> client_table::take_departures() {
  for (const auto& [who, last_number] : departures_) {
    absent_[who.trainer] = last_number;
  }
  return std::exchange(departures_, {});
}

proto::Seat client_table::seat(int trainer) const {
  proto::Seat made;
  made.set_trainer(trainer);
  if (const auto home = homes_.find(trainer); home != homes_.end()) {
    made.set_node(home->second.second);
  }
  if (const auto gone = absent_.find(trainer); gone != absent_.end()) {
    made.set_has_left(true);
    made.set_is_lost(!gone->second);
    made.set_left_at(gone->second.value_or(0));
  }
  return made;
}

void client_table::adopt(const proto::Seat& known, int trainers) {
  if (known.node() != 0) {
    expect({known.trainer(), trainers}, known.node());
  }
  if (known.has_left()) {
    absent_.emplace(known.trainer(), known.is_lost() ? std::nullopt : std::optional{known.left_at()});
  }
}

bool client_table::all_departed() const {
  std::set<int> gone;
  int counted = 1;
  for (const departure& one : departures_) {
    gone.insert(one.who.trainer);
    counted = std::max(counted, one.who.trainers);
  }
  return std::ssize(gone) == counted;
}

void client_table::settle(int trainers) {
  for (auto& [id, given] : clients_) {
    given.trainer = given.trainers == trainers ? given.trainer : -1;
  }
  std::erase_if(homes_, [trainers](const auto& entry) { return entry.second.first.trainers != trainers; });
  std::erase_if(departures_, [trainers](const departure& gone) { return gone.who.trainers != trainers; });
}

}  // namespace troupe
