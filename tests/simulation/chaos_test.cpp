// Every fault of the kit, at random, against training and the parameter service, with and without
// shared memory. CHAOS_FIRST_SEED moves the range of seeds.

#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/messages/hashing/mix.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/service.hpp>
#include <tests/support/witness.hpp>

#include <array>
#include <chrono>
#include <cstdlib>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;
using testing::random_faults;

constexpr int chaos_seeds = 1000;

std::optional<std::uint64_t> seed_in(const char* variable) {
  const char* given = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return given != nullptr ? std::optional{std::stoull(given)} : std::nullopt;
}

/// One cluster's layout, faults and options, which all follow from its seed.
struct ordeal {
  enum class kind : std::uint8_t { one_fault, storm, storm_with_checkpoints };

  explicit ordeal(std::uint64_t chosen) : seed{chosen} {
    static constexpr std::array kinds{&random_faults::delays,       &random_faults::freezes,
                                      &random_faults::broken_links, &random_faults::crashes,
                                      &random_faults::restarts,     &random_faults::terminations,
                                      &random_faults::partitions,   &random_faults::failed_writes};
    if (sort == kind::one_fault) {
      faults.*kinds.at(pick(6)) = 1;  // A partition may cut off two nodes.
    } else {
      std::ranges::for_each(kinds, [&](auto count) { faults.*count = pick(5) / 2; });
    }
    options.min_trainers = 1;
  }

  int pick(int choices) { return static_cast<int>(mix(seed, ++picks) % choices); }

  std::uint64_t seed;
  int picks = 0;
  kind sort = static_cast<kind>(pick(3));
  int trainers = 2 + pick(3);
  int hosts = pick(4) % 3;
  bool with_table = pick(2) == 0;
  training_options options = witnessed_options(with_table);
  random_faults faults{.until = pick(4) == 0 ? 15ms : 120ms, .longest = 80ms};
};

/// What an undisturbed run saw, and its first checkpoint.
struct calm_run {
  explicit calm_run(bool with_table) {
    training_options options = witnessed_options(with_table);
    options.checkpoints = {.folder = "saved", .keep = 100};
    options.checkpoint_every = 1;
    cluster job{{}};
    job.run([&](node& home) { seen.train(home, options); });
    const std::filesystem::path first = list_checkpoints(job.disk(), "saved").back();
    for (const std::string& name : job.disk().list(first)) {
      files[first / name] = job.disk().read_all(first / name);
    }
  }

  witness seen;
  std::map<std::filesystem::path, std::vector<std::byte>> files;
};

/// Runs the ordeal, restarts whoever has gone until the run is over, and says how it ended.
std::string endure(cluster& job, ordeal plan, calm_run& calm) {
  if (plan.sort == ordeal::kind::storm_with_checkpoints) {
    plan.options.checkpoints.folder = "saved";
    plan.options.checkpoint_every = 4;
    for (const auto& [name, contents] : calm.files) {
      job.disk().write(name, contents);
    }
  }
  std::string ending;
  bool has_begun = false;
  std::vector<std::weak_ptr<void>> living(plan.trainers + plan.hosts);
  std::function<void()> heal = [&] {
    for (int rank = 0; rank < std::ssize(living) && ending.empty(); ++rank) {
      living[rank].expired() ? job.restart(rank) : void();
    }
    if (ending.empty() && job.elapsed() < 20s) {
      job.at(job.elapsed() + 150ms, heal);
    }
  };
  job.at(plan.faults.until + plan.faults.longest, heal);

  job.run([&] {
    const auto life = std::make_shared<int>();
    try {
      node home = node::join();
      living[home.rank()] = life;
      if (home.rank() >= plan.trainers) {
        host_shard(home);
        return;
      }
      calm.seen.train(home, plan.options, [&](training& /*run*/, training_step* step) {
        has_begun = true;
        ending = step == nullptr ? "finished" : ending;
        // Long enough, now and then, to sleep through a whole recovery.
        home.sleep(plan.pick(16) == 0 ? 12ms : 1ms);
      });
    } catch (const error& failure) {
      const std::string text = failure.what();
      for (const char* end :
           {"the run has ended", "told to stop", "every copy of a part", "no trainer is left"}) {
        ending = ending.empty() && text.find(end) != std::string::npos ? end : ending;
      }
      BOOST_CHECK(!has_begun || ending != "no trainer is left");
      BOOST_CHECK_MESSAGE(failure.code() == errc::lost_peer || failure.code() == errc::cancelled, text);
    }
  });
  return ending;
}

BOOST_FIXTURE_TEST_SUITE(chaos_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(training_keeps_its_bits_and_ends_once_healed) {
  std::array calm{calm_run{false}, calm_run{true}};
  std::map<std::string, int> endings;
  const bool is_replay = seed_in("TROUPE_SEED").has_value();
  const std::uint64_t first = seed_in("TROUPE_SEED").value_or(seed_in("CHAOS_FIRST_SEED").value_or(1));
  const int seeds = is_replay ? 1 : chaos_seeds;
  for (std::uint64_t seed = first; seed < first + seeds; ++seed) {
    const ordeal plan{seed};
    explore({.nodes = plan.trainers + plan.hosts,
             .seed = seed,
             .faults = plan.faults,
             .failure_timeout = 40ms,
             .max_events = 3'000'000,
             .shared_memory = seed % 2 == 0},
            1, [&](cluster& job) {
              const std::string ending = endure(job, plan, calm.at(plan.with_table ? 1 : 0));
              ++endings[ending];
              const bool finished = ending == "finished" || ending == "the run has ended";
              BOOST_CHECK_MESSAGE(
                  finished ||
                      (ending == "told to stop" && plan.sort != ordeal::kind::one_fault &&
                       plan.faults.terminations > 0) ||
                      (ending == "every copy of a part" && plan.sort == ordeal::kind::storm) ||
                      // With every trainer gone before it has come, the run never learns that it should wait.
                      (ending == "no trainer is left" && plan.sort != ordeal::kind::one_fault),
                  "the run ended with '" << ending << "'");
              if (plan.sort == ordeal::kind::storm_with_checkpoints) {
                BOOST_CHECK(survey_folder(job.disk(), "saved").damaged.empty());
              }
            });
  }
  for (const auto& [ending, count] : endings) {
    BOOST_TEST_MESSAGE(ending << ": " << count);
  }
  BOOST_TEST((is_replay || endings["finished"] > seeds * 3 / 4));
}

// Each push lowers "w" by exactly 1, so a push that is applied twice, or a shard that is behind, shows.
BOOST_AUTO_TEST_CASE(a_service_applies_each_push_once_through_retries_and_a_loss) {
  int rollbacks = 0;
  int retries = 0;
  for (const bool shared_memory : {false, true}) {
    explore({.nodes = 5,
             .seed = seed_in("CHAOS_FIRST_SEED"),
             .faults = {.delays = 2, .freezes = 2, .from = 20ms, .until = 60ms, .longest = 20ms},
             .shared_memory = shared_memory},
            chaos_seeds / 10, [&](cluster& job) {
              int connected = 0;
              with_service(job, 2, [&](node& /*home*/, parameter_client& client) {
                init_plain(client, {.snapshot_interval = 3ms});
                std::int64_t version = client.origin().version;
                if (++connected == 2) {  // Only clients that have connected outlast a loss.
                  job.at(job.elapsed() + (job.seed() % 30 * 1ms),
                         [&job] { job.crash(2 + static_cast<int>(job.seed() % 3)); });
                }
                for (std::int64_t id = 1; version < 40;) {
                  const result<round_trip> made =
                      client.push_pull_async({{"w", spread(1)}}, {"w"}, {.id = id}).within(3ms).get_result();
                  if (made) {
                    ++id;
                    BOOST_TEST(made.value().parameters.at(0).version == ++version);
                    BOOST_TEST(level(made.value().parameters.at(0)) == static_cast<float>(-version));
                  } else if (made.failure().code() == errc::timed_out) {
                    ++retries;
                  } else if (made.failure().code() != errc::rolled_back) {
                    throw error{made.failure()};
                  } else {
                    ++rollbacks;
                    version = client.origin().version;
                    CHECK_CONTAINS(made.failure().what(), "gone back to version " + std::to_string(version));
                  }
                }
              });
            });
  }
  BOOST_TEST((seed_in("TROUPE_SEED") || (rollbacks > 0 && retries > 0)));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
