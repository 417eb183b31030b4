// Every fault of the kit, at random, against training and the parameter service, with and without
// shared memory. CHAOS_FIRST_SEED moves the range of seeds.

#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/messages/hashing/mix.hpp>
#include <troupe/runtime/membership/job_log.hpp>
#include <troupe/runtime/node/job_view.hpp>
#include <troupe/runtime/node/launcher_calls.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/service.hpp>
#include <tests/support/witness.hpp>

#include <array>
#include <chrono>
#include <climits>
#include <cmath>
#include <cstdlib>
#include <deque>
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

std::array<training_options, 4> loops() {
  return {witnessed_options(false), witnessed_options(true), with_own_optimizer(witnessed_options(false)),
          with_own_optimizer(witnessed_options(true))};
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
    faults.until *= stretch;
    faults.longest *= stretch;
    options.min_trainers = 1;
    options.copies = pick(4) == 0 ? (sort == kind::storm_with_checkpoints ? 1 : 3) : 2;
  }

  int pick(int choices) { return static_cast<int>(mix(seed, ++picks) % choices); }

  void dawdle(node& home, training_step* step) {
    // Long enough, now and then, to sleep through a whole recovery.
    home.sleep(stretch * (pick(16) == 0 ? 12ms : 1ms));
    if (home.rank() == slow_rank && step != nullptr) {
      home.sleep(std::ssize(step->slices()) * 400ms);
      home.sleep(hangs && pick(40) == 0 ? 60s : 0s);
    }
  }

  /// Every trainer has the weights of an own optimizer.
  [[nodiscard]] int copies() const {
    return options.own_optimizer && options.tables.empty() ? INT_MAX : options.copies;
  }

  [[nodiscard]] bool has_folder() const { return sort == kind::storm_with_checkpoints || strikes_head; }

  /// For a job that has no member left. Empty if its first head can let new ones in.
  [[nodiscard]] std::string ending_without_head(cluster& job) const {
    const log_entry newest = read_newest(job.disk(), "saved");
    if (newest.number > 0 && !newest.record.is_open()) {
      return "the head was lost as the run ended";
    }
    return has_crashed_head || newest.record.term() > 0 ? "no heir is left" : "";
  }

  /// Call it once the run has begun, and so the job has a log.
  void strike_head(cluster& job) {
    const auto some_time = [this](duration most) { return most * pick(1000) / 1000; };
    const auto strike = [this, &job, how = pick(6), other = pick(trainers),
                         length = 2 * some_time(faults.longest)] {
      const std::array<std::function<void()>, 4> mild{
          [&] { job.freeze(testing::launcher, length); }, [&] { job.partition({testing::launcher}, length); },
          [&] { job.partition({testing::launcher, other}, length); },
          [&] { job.break_link(testing::launcher, other); }};
      has_crashed_head = how >= 4;
      how < 4 ? mild.at(how)() : job.crash(testing::launcher);
    };
    job.at(job.elapsed() + some_time(faults.until / 2), strike);
    job.at(job.elapsed() + some_time(faults.until),
           [&job, rank = pick(trainers + 1) - 1, length = pick(2) * some_time(faults.longest)] {
             job.stall_disk(rank, length);
           });
  }

  std::uint64_t seed;
  int picks = 0;
  kind sort = static_cast<kind>(pick(3));
  int trainers = 2 + pick(3);
  int hosts = pick(4) % 3;
  std::size_t loop = pick(4);  // Among `loops`.
  bool takes_span = pick(4) == 0;
  training_options options = loops().at(loop);
  random_faults faults{.until = pick(4) == 0 ? 15ms : 120ms, .longest = 80ms};
  /// With slow trainers all times are this much longer, since a trainer's pace is taken over half a second.
  int stretch = pick(4) == 0 ? 50 : 1;
  int slow_rank = stretch > 1 ? pick(trainers) : -1;
  bool hangs = stretch > 1 && sort != kind::one_fault;
  duration timeout = hangs ? 40s : 30min;
  /// The later heads are in the ranks' processes, and so meet their faults.
  bool strikes_head = sort != kind::storm && pick(2) == 0;
  bool has_crashed_head = false;
  duration name_cache = strikes_head ? stretch * pick(3) * 4ms : 0ms;
};

/// What an undisturbed run saw, and its first checkpoint.
struct calm_run {
  explicit calm_run(training_options options) {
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

/// Works out whether the faults can have destroyed every copy of something, without asking the run. It sees
/// which processes membership has lost, and which steps each had taken. Time is counted in steps.
class loss_record {
public:
  struct life {
    std::int64_t pid = 0;
    std::optional<std::int64_t> first_step;
    std::int64_t seen_at = 0;  // When it was last known to be well.
    std::optional<std::int64_t> ended;

    /// The run takes no step without a trainer until that is dropped, though a frozen one hears of it much
    /// later.
    [[nodiscard]] std::int64_t gone_by(std::int64_t now) const {
      return first_step ? seen_at + 1 : ended.value_or(now);
    }
  };

  /// The process has ended when the result has gone.
  [[nodiscard]] std::shared_ptr<life> begin() {
    return {&lives_.emplace_back(life{.seen_at = steps_}), [this](life* own) { own->ended = steps_; }};
  }

  /// Returns whether the run has gone back.
  bool note_step(life& own, std::int64_t steps) {
    own.first_step = own.first_step.value_or(steps_ <= 1 ? -mending_steps : std::max(steps, steps_));
    own.seen_at = steps;
    steps_ = std::max(steps_, steps);
    return steps + 1 < steps_;
  }

  /// Whether as many processes as there are copies have gone before the first one's were made again, or one
  /// has gone when no other trainer had been there for long enough.
  [[nodiscard]] bool excuses(const proto::Departures& gone, int copies) const {
    std::vector<const life*> lost;
    for (const proto::Departure& one : gone.departures()) {
      const auto found = std::ranges::find(lives_, one.member().pid(), &life::pid);
      if (found != lives_.end()) {
        lost.push_back(&*found);
      }
    }
    return std::ranges::any_of(lost, [&](const life* last) {
      const auto is_near = [&](const life* other) {
        return other->gone_by(steps_) >= last->seen_at - mending_steps &&
               other->seen_at <= last->gone_by(steps_);
      };
      const auto can_go_on = [&](const life& other) {
        return other.first_step.value_or(steps_) <= last->seen_at - mending_steps &&
               (std::ranges::count(lost, &other) == 0 || other.seen_at > last->gone_by(steps_));
      };
      return std::ranges::count_if(lost, is_near) >= copies || std::ranges::none_of(lives_, can_go_on);
    });
  }

private:
  /// The toy's pieces are copied again within this many steps.
  static constexpr std::int64_t mending_steps = 3;

  std::deque<life> lives_;
  std::int64_t steps_ = 0;
};

/// Empty for an error that ends one process only.
std::string ending_in(const std::string& text) {
  for (const char* end :
       {"the run has ended", "told to stop", "every copy of a part", "no trainer is left"}) {
    if (text.find(end) != std::string::npos) {
      return end;
    }
  }
  return {};
}

void prepare_folder(cluster& job, ordeal& plan, const calm_run& calm) {
  if (plan.has_folder()) {
    plan.options.checkpoints.folder = "saved";
    plan.options.checkpoint_every = 4;
    for (const auto& [name, contents] : calm.files) {
      job.disk().write(name, contents);
    }
  }
}

/// Runs the ordeal, restarts whoever has gone until the run is over, and says how it ended.
std::string endure(cluster& job, ordeal plan, calm_run& calm) {
  prepare_folder(job, plan, calm);
  calm.seen.takes_span = plan.takes_span;
  calm.seen.setbacks = 0;
  loss_record losses;
  std::string ending;
  bool has_begun = false;
  std::vector<std::weak_ptr<void>> living(plan.trainers + plan.hosts);
  std::function<void()> heal = [&] {
    if (ending.empty() && std::ranges::all_of(living, &std::weak_ptr<void>::expired)) {
      ending = plan.ending_without_head(job);
    }
    for (int rank = 0; rank < std::ssize(living) && ending.empty(); ++rank) {
      if (living[rank].expired()) {
        job.restart(rank);
      }
    }
    if (ending.empty() && job.elapsed() < plan.stretch * 20s) {
      job.at(job.elapsed() + (plan.stretch * 150ms), heal);
    }
  };
  job.at(plan.faults.until + plan.faults.longest, heal);

  bool is_excused = false;
  const auto check_excuse = [&](node& home) {
    if (!is_excused) {
      // Asking takes a second, in which a lone trainer that has been dropped may wake and go on.
      const loss_record so_far = losses;  // NOLINT(performance-unnecessary-copy-initialization)
      const proto::Departures gone = list_departures(home);
      is_excused = true;
      BOOST_CHECK_MESSAGE(so_far.excuses(gone, plan.copies()),
                          "the run has lost steps, though a copy of everything was left");
    }
  };
  job.run([&] {
    const std::shared_ptr<loss_record::life> life = losses.begin();
    std::optional<node> joined;
    try {
      node& home = joined.emplace(node::join({.timeout = plan.timeout}));
      living[home.rank()] = life;
      life->pid = job_view::of(home).self().pid();
      if (home.rank() >= plan.trainers) {
        host_shard(home);
        return;
      }
      calm.seen.train(home, plan.options, [&](training& run, training_step* step) {
        if (losses.note_step(*life, run.progress().steps) || calm.seen.setbacks > 0) {
          check_excuse(home);
        }
        if (!std::exchange(has_begun, true) && plan.strikes_head) {
          plan.strike_head(job);
        }
        ending = step == nullptr ? "finished" : ending;
        plan.dawdle(home, step);
      });
    } catch (const error& failure) {
      const std::string text = failure.what();
      ending = ending.empty() ? ending_in(text) : ending;
      if (text.find("every copy of a part") != std::string::npos) {
        std::ignore = thrown_by([&] { check_excuse(joined.value()); });  // It may have been cut off since.
      }
      BOOST_CHECK(!has_begun || ending != "no trainer is left");
      // One that starts while the role passes on dials a head that is gone.
      BOOST_CHECK_MESSAGE(failure.code() == errc::lost_peer || failure.code() == errc::cancelled ||
                              (!joined && plan.has_folder() && failure.code() == errc::timed_out),
                          text);
      BOOST_CHECK_MESSAGE(text.find("no other process has taken its role") == std::string::npos, text);
    }
  });
  return ending;
}

BOOST_FIXTURE_TEST_SUITE(chaos_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(training_keeps_its_bits_and_ends_once_healed) {
  std::array calm{calm_run{loops()[0]}, calm_run{loops()[1]}, calm_run{loops()[2]}, calm_run{loops()[3]}};
  std::map<std::string, int> endings;
  const bool is_replay = seed_in("TROUPE_SEED").has_value();
  const std::uint64_t first = seed_in("TROUPE_SEED").value_or(seed_in("CHAOS_FIRST_SEED").value_or(1));
  const int seeds = is_replay ? 1 : chaos_seeds;
  for (std::uint64_t seed = first; seed < first + seeds; ++seed) {
    const ordeal plan{seed};
    explore({.nodes = plan.trainers + plan.hosts,
             .seed = seed,
             .faults = plan.faults,
             .failure_timeout = plan.stretch * 40ms,
             .max_events = 3'000'000,
             .shared_memory = seed % 2 == 0,
             .name_cache = plan.name_cache,
             .nodes_per_host = std::array{1, 1, 2, 2, 3}.at(seed % 5)},
            1, [&](cluster& job) {
              const std::string ending = endure(job, plan, calm.at(plan.loop));
              ++endings[ending];
              const bool finished = ending == "finished" || ending == "the run has ended";
              BOOST_CHECK_MESSAGE(
                  finished || (ending == "the head was lost as the run ended" && plan.has_folder()) ||
                      (ending == "no heir is left" &&
                       (plan.sort != ordeal::kind::one_fault || plan.trainers + plan.hosts == 2)) ||
                      (ending == "told to stop" && plan.sort != ordeal::kind::one_fault &&
                       plan.faults.terminations > 0) ||
                      (ending == "every copy of a part" && plan.sort == ordeal::kind::storm) ||
                      // With every trainer gone before it has come, the run never learns that it should wait.
                      (ending == "no trainer is left" && plan.sort != ordeal::kind::one_fault),
                  "the run ended with '" << ending << "'");
              if (plan.has_folder()) {
                BOOST_CHECK(survey_folder(job.disk(), "saved").damaged.empty());
              }
            });
  }
  for (const auto& [ending, count] : endings) {
    BOOST_TEST_MESSAGE(ending << ": " << count);
  }
  BOOST_TEST((is_replay || endings["finished"] > seeds * 3 / 4));
}

// Each update lowers "w" and a row by exactly 1, so a push that is lost or applied twice shows, as does a
// piece that is behind.
BOOST_AUTO_TEST_CASE(a_service_applies_each_push_once_through_retries_and_losses) {
  constexpr int pushes = 40;
  const std::vector<std::uint64_t> keys{1, 2, 3, 4, 5, 6, 7};
  int retries = 0;
  for (const bool shared_memory : {false, true}) {
    explore(
        {.nodes = 6,
         .seed = seed_in("CHAOS_FIRST_SEED"),
         .faults = {.delays = 2, .freezes = 2, .from = 10ms, .until = 40ms, .longest = 20ms},
         .shared_memory = shared_memory},
        chaos_seeds / 10, [&](cluster& job) {
          const consistency mode =
              consistency::parse(std::array{"sync", "stale:1", "async"}.at(job.seed() % 3));
          const int copies = 2 + static_cast<int>(job.seed() / 3 % 2);
          int finished = 0;
          with_service(job, 2, [&](node& /*home*/, parameter_client& client) {
            if (client.begin_init()) {
              client.init("w", spread(0), optimizer_options{.rate = 1});
              client.init({.name = "t", .width = 1, .bound = 0, .optimizer = optimizer_options{.rate = 1}});
              client.finish_init({.consistency = mode,
                                  .clip_norm = job.seed() % 5 < 2 ? std::optional{INFINITY} : std::nullopt,
                                  .copies = copies});
              for (int loss = 1; loss < copies; ++loss) {  // The second strikes during the recovery.
                job.at(job.elapsed() + (job.seed() % 100 * 200us) + (loss * (job.seed() % 7) * 100us),
                       [&job, loss] { job.crash(2 + static_cast<int>((job.seed() + loss) % 4)); });
              }
            }
            std::ignore = client.origin();
            for (std::int64_t id = 1; id <= pushes;) {
              const result<round_trip> made =
                  client
                      .push_pull_async({{"w", spread(1)}, {"t", std::vector(7, 1.0F), keys}}, {"w"},
                                       {.id = id})
                      .within(3ms)
                      .get_result();
              if (!made && made.failure().code() == errc::timed_out) {
                ++retries;
                continue;
              }
              BOOST_TEST(made.value().outcome.weight == (mode.is_sync() ? 2 : 1));
              BOOST_TEST(
                  (!mode.is_sync() || level(made.value().parameters.at(0)) == static_cast<float>(-id)));
              BOOST_TEST(made.value().outcome.norm.value_or(std::sqrt(spread_size + 7)) ==
                         std::sqrt(spread_size + 7));
              ++id;
            }
            if (++finished == 2) {
              const float expected = mode.is_sync() ? -pushes : -2 * pushes;
              BOOST_TEST(level(client.pull({"w"}).at(0)) == expected);
              BOOST_TEST(level(client.pull_rows("t", keys)) == expected);
            }
          });
          BOOST_TEST(finished == 2);
        });
  }
  BOOST_TEST((seed_in("TROUPE_SEED") || retries > 0));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
