// How a client and a shard meet. A node's agent hands out its shard as if it had been asked to spawn one,
// which works for nodes of other jobs too: they cannot look up names.

#include <troupe/actors/parameters/client/shard_finder.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/membership/services.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <numeric>

namespace troupe {
namespace {

constexpr const char* offer_name = "troupe/shard";

constexpr const char* readers_offer_name = "troupe/shard to read";

const node_local<bool> serves;
const node_local<std::vector<shard_actor>> readable;  // The service's, and then the runs'.

void renew_readers_offer(node& home) {
  withdraw_offer(home, readers_offer_name);
  if (!readable.on(home).empty()) {
    offer_actor(home, readers_offer_name,
                [](node& own, const std::string&) { return address_of(own, readable.on(own).front()); });
  }
}

future<shard_set::member> find_shard(node& home, future<std::uint64_t> host, const std::string& label,
                                     const std::string& name, bool only_pulls) {
  return host.then([&home, label, name, only_pulls](std::uint64_t id) {
    return ask_for(home, id, only_pulls ? readers_offer_name : offer_name)
        .waiting_for(label + " to serve parameters")
        .then_result([&home, label, name, id](result<proto::ActorAddress> found) {
          if (!found && found.failure().code() != errc::timed_out) {
            throw found.failure().during(fmt::format("waiting for {} to serve parameters", label));
          }
          found.value().set_name(name);
          return shard_set::member{handle_at<shard_actor>(home, found.value()), id, label};
        });
  });
}

/// This client's number, or -1, and how many trainers there are.
std::pair<int, int> place_among_trainers(const node& home, const client_options& options) {
  const bool apart = std::ranges::count(options.ranks, home.rank()) == 0;
  const auto left_out = [&](int end) {
    return end - (apart ? static_cast<int>(
                              std::ranges::count_if(options.ranks, [end](int rank) { return rank < end; }))
                        : 0);
  };
  const int trainers = options.trainers.value_or(left_out(home.size()));
  const int trainer = options.pull_only ? -1 : options.trainer.value_or(left_out(home.rank()));
  if (trainers < 1 || trainers > 1'000'000) {
    refuse("a service has from 1 to 1000000 trainers, not {}", trainers);
  }
  if (!options.pull_only && (trainer < 0 || trainer >= trainers)) {
    refuse(
        "this client would be trainer {} of {}, counted from 0; set its options 'trainer' and 'trainers', or "
        "'pull_only'",
        trainer, trainers);
  }
  return {trainer, trainers};
}

}  // namespace

future<void> serve_parameters_async(node& home) {
  return future_from([&] {
    const node_lock lock{home};
    if (std::exchange(serves.on(home), true)) {
      fail(errc::invalid_state, "this node serves parameters already");
    }
    const promise<> over{home};
    const shard_actor shard = spawn_service_shard(home, [over] { over.complete(); });
    await_end_async(home, shard).on_ready([over](const result<void>& outcome) { over.complete(outcome); });
    offer_actor(home, offer_name,
                [address = address_of(home, shard)](node&, const std::string&) { return address; });
    readable.on(home).insert(readable.on(home).begin(), shard);
    renew_readers_offer(home);
    return over.get_future();
  });
}

void offer_to_readers(node& home, const shard_actor& shard) {
  readable.on(home).push_back(shard);
  renew_readers_offer(home);
}

void withdraw_from_readers(node& home, const shard_actor& shard) {
  if (!home.has_left()) {
    std::erase(readable.on(home), shard);
    renew_readers_offer(home);
  }
}

std::vector<int> default_trainer_ranks(const node& home, const client_options& options) {
  std::vector<int> ranks;
  const client_options usual{.ranks = options.ranks, .pull_only = options.pull_only};
  const auto usual_place = detail::attempt([&] { return place_among_trainers(home, usual); });
  if (options.addresses.empty() && usual_place &&
      usual_place.value() == place_among_trainers(home, options)) {
    const bool apart = std::ranges::count(options.ranks, home.rank()) == 0;
    for (int rank = 0; rank < home.size(); ++rank) {
      if (!apart || std::ranges::count(options.ranks, rank) == 0) {
        ranks.push_back(rank);
      }
    }
  }
  return ranks;
}

future<found_shards> find_shards(node& given_home, const client_options& options) {
  node& home = *given_home.share();  // The node itself keeps this handle.
  if (!options.addresses.empty() && !options.ranks.empty()) {
    refuse("a client's shards are given by 'addresses' or by 'ranks', not both");
  }
  std::vector<int> ranks = options.ranks;
  if (options.addresses.empty() && ranks.empty()) {
    ranks.resize(home.size());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  std::vector<future<std::optional<shard_set::member>>> found;
  const auto missing = std::make_shared<std::optional<error>>();
  const auto look_for = [&](future<std::uint64_t> host, const std::string& label, const std::string& name) {
    found.push_back(
        find_shard(home, std::move(host), label, name, options.pull_only)
            .then_result(
                [missing](const result<shard_set::member>& shard) -> std::optional<shard_set::member> {
                  if (shard || shard.failure().code() != errc::lost_peer) {
                    return shard.value();
                  }
                  *missing = missing->value_or(shard.failure());
                  return std::nullopt;
                }));
  };
  for (const int rank : ranks) {
    look_for(ready_future(job_view::of(home).node_of_rank(rank)), fmt::format("rank {}", rank), "shard");
  }
  const auto place = place_among_trainers(home, options);
  for (const std::string& address : options.addresses) {
    look_for(reach(home, address), address, "shard at " + address);
  }
  return when_all(std::move(found))
      .then([&home, place, missing](const std::vector<std::optional<shard_set::member>>& all) {
        std::vector<shard_set::member> shards;
        for (const std::optional<shard_set::member>& shard : all) {
          if (shard && std::ranges::count(shards, shard->node, &shard_set::member::node) > 0) {
            refuse("the shard on {} is listed twice", shard->label);
          }
          if (shard) {
            shards.push_back(*shard);
          }
        }
        if (shards.empty()) {
          throw error{missing->value()};
        }
        return found_shards{std::make_shared<shard_set>(home, std::move(shards), place.first, place.second),
                            *missing};
      });
}

}  // namespace troupe
