#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/messages/hashing/mix.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/service.hpp>
#include <tests/support/witness.hpp>

#include <chrono>
#include <functional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

constexpr std::int64_t witnessed_steps = 18;

witness calm_witness(bool with_table) {
  witness seen;
  cluster{{}}.run([&](node& home) { seen.train(home, witnessed_options(with_table)); });
  return seen;
}

/// Acts once, when any trainer first comes to the step.
struct at_step {
  std::int64_t step;
  std::function<void()> action;

  void operator()(const training& run) {
    if (run.progress().steps == step && action) {
      std::exchange(action, nullptr)();
    }
  }
};

training_options saving_only_when_told() {
  training_options options = witnessed_options(true);
  options.checkpoints.folder = "saved";
  options.checkpoint_every = 1000;
  options.snapshot_interval = 1h;
  return options;
}

/// In an order that the seed picks.
void terminate_each_soon(cluster& job, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    job.at(job.elapsed() + (mix(job.seed(), rank) % 8 * 1ms), [&job, rank] { job.terminate(rank); });
  }
}

BOOST_FIXTURE_TEST_SUITE(recovery_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(a_loop_survives_any_member_and_logs_each_step_once) {
  const training_options options{.samples = 40, .batch = 4, .slices = 4, .optimizer = {.type = "adam"}};
  std::vector<float> expected;
  cluster{{}}.run([&](node& home) { expected = train_toy(home, options); });
  explore({.nodes = 3}, 30, [&](cluster& job) {
    const int victim = static_cast<int>(job.seed() % 3);
    std::vector<std::int64_t> log;
    int replays = 0;
    at_step crash{6, [&] { job.crash(victim); }};
    job.run([&](node& home) {
      training run = start_toy(home, options);
      while (troupe::training_step* step = run.next()) {
        if (!step->is_replay() && run.trainer() == 0) {
          log.push_back(step->index());
        }
        replays += step->is_replay() ? 1 : 0;
        crash(run);
        take_toy_step(*step);
      }
      BOOST_TEST(run.trainers() == 2);
      BOOST_TEST(same_bits(run.weights(), expected));
    });
    BOOST_TEST(replays >= 2 * 5);
    BOOST_TEST(std::set(log.begin(), log.end()).size() == 10U);
    BOOST_TEST(log.size() <=
               (victim == 0 ? 12U : 10U));  // Nobody knows how far a lost first trainer's log got.
  });
}

BOOST_AUTO_TEST_CASE(members_are_lost_one_after_another_down_to_the_last) {
  witness seen = calm_witness(true);
  explore({.nodes = 5}, 30, [&](cluster& job) {
    std::vector<at_step> crashes;
    for (int turn = 0; turn < 4;
         ++turn) {  // Rank 4 hosts the shard at first, and one of the others trains to the end.
      const int victim = turn == 1 ? 4 : static_cast<int>((job.seed() + turn - (turn > 1 ? 1 : 0)) % 4);
      crashes.push_back({2 + (4 * turn), [&job, victim] { job.crash(victim); }});
    }
    int finished = 0;
    job.run([&](node& home) {
      if (home.rank() == 4) {
        host_shard(home);
        return;
      }
      seen.train(home, witnessed_options(true), [&](training& run, training_step*) {
        std::ranges::for_each(crashes, [&](at_step& crash) { crash(run); });
      });
      ++finished;
    });
    BOOST_TEST(finished == 1);
  });
}

BOOST_AUTO_TEST_CASE(rows_can_be_read_after_the_loop_whoever_has_ended_or_is_lost) {
  witness seen = calm_witness(true);
  explore({.nodes = 3}, 20, [&](cluster& job) {
    job.run([&](node& home) {
      seen.train(home, witnessed_options(true), [&](training& /*run*/, training_step* step) {
        if (step == nullptr && home.rank() == 0) {
          job.crash(1);
          home.sleep(1s);
        }
      });
    });
  });
}

BOOST_AUTO_TEST_CASE(with_every_copy_gone_it_goes_back_to_the_checkpoint_or_stops) {
  witness seen = calm_witness(true);
  explore({.nodes = 4}, 10, [&](cluster& job) {
    training_options options = witnessed_options(true);
    options.checkpoints.folder = job.seed() % 2 == 0 ? "saved" : "";
    at_step crash{11, [&] { job.crash(2), job.crash(3); }};
    job.run([&](node& home) {
      const std::string outcome = thrown_by([&] {
        home.rank() >= 2 ? host_shard(home)
                         : seen.train(home, options, [&](training& run, training_step*) { crash(run); });
      });
      CHECK_CONTAINS(outcome, job.seed() % 2 == 0 ? "nothing was thrown"
                                                  : "every copy of a part of the weights is gone");
    });
  });
}

BOOST_AUTO_TEST_CASE(a_node_that_wakes_after_it_was_dropped_is_told_and_changes_nothing) {
  witness seen = calm_witness(false);
  explore({.nodes = 3, .failure_timeout = 1s}, 20, [&](cluster& job) {
    at_step fault{5, [&] { job.seed() % 2 == 0 ? job.freeze(0, 1500ms) : job.partition({0}, 1500ms); }};
    job.run([&](node& home) {
      const std::string outcome = thrown_by([&] {
        seen.train(home, witnessed_options(false), [&](training& run, training_step*) {
          fault(run);
          home.sleep(100ms);
        });
      });
      CHECK_CONTAINS(outcome, home.rank() == 0 ? "was lost" : "nothing was thrown");
    });
  });
}

BOOST_AUTO_TEST_CASE(a_link_that_falls_silent_drops_one_of_its_ends) {
  witness seen = calm_witness(false);
  explore({.nodes = 3, .failure_timeout = 1s}, 10, [&](cluster& job) {
    at_step fault{5, [&] { job.delay(0, 1, 1h); }};
    std::set<int> finished;
    job.run([&](node& home) {
      if (thrown_by([&] {
            seen.train(home, witnessed_options(false), [&](training& run, training_step*) { fault(run); });
          }) == "nothing was thrown") {
        finished.insert(home.rank());
      }
    });
    BOOST_TEST((finished.size() == 2 && finished.contains(2)));
  });
}

BOOST_AUTO_TEST_CASE(leaving_and_joining_redo_next_to_nothing_and_too_few_wait) {
  witness seen = calm_witness(true);
  explore({.nodes = 3}, 20, [&](cluster& job) {
    training_options options = witnessed_options(true);
    options.snapshot_interval = 1h;
    options.min_trainers = 3;
    at_step swap{8, [&] {
                   job.terminate(0);
                   job.at(job.elapsed() + 1min, [&] { job.restart(0); });
                 }};
    int finished = 0;
    job.run([&](node& home) {
      seen.train(home, options, [&](training& run, training_step* step) {
        swap(run);
        BOOST_TEST(run.trainers() == 3);
        BOOST_TEST((step == nullptr || !step->is_replay() || step->index() >= 8));
        home.sleep(5ms);
      });
      ++finished;
    });
    BOOST_TEST((finished == 3 && job.elapsed() > 1min));
  });
}

BOOST_AUTO_TEST_CASE(when_all_are_told_to_end_they_write_a_checkpoint) {
  witness seen = calm_witness(true);
  explore({.nodes = 4}, 30, [&](cluster& job) {
    const training_options options = saving_only_when_told();
    at_step stop{7, [&] { terminate_each_soon(job, 4); }};
    job.run([&](node& home) {
      home.rank() == 3 ? host_shard(home) : seen.train(home, options, [&](training& run, training_step*) {
        stop(run);
        home.sleep(5ms);
      });
      BOOST_ERROR("a process has outlived its termination");
    });
    const std::int64_t saved = survey_folder(job.disk(), "saved").newest.value().contents.step;
    BOOST_TEST((saved >= 7 && saved < witnessed_steps));
  });
}

BOOST_AUTO_TEST_CASE(a_run_that_waits_for_trainers_outlasts_the_leaving_of_all) {
  witness seen = calm_witness(true);
  explore({.nodes = 3}, 30, [&](cluster& job) {
    training_options options = saving_only_when_told();
    options.min_trainers = 1;
    at_step drain{7, [&] {
                    terminate_each_soon(job, 3);
                    job.at(job.elapsed() + 1min, [&] { job.restart(1); });
                  }};
    int finished = 0;
    job.run([&](node& home) {
      seen.train(home, options, [&](training& run, training_step* /*step*/) {
        drain(run);
        BOOST_TEST((job.elapsed() < 1min || run.progress().steps >= 7));
        home.sleep(5ms);
      });
      ++finished;
    });
    BOOST_TEST((finished == 1 && job.elapsed() > 1min));
  });
}

BOOST_AUTO_TEST_CASE(a_slice_that_kills_whoever_takes_it_ends_the_run_and_is_named) {
  explore({.nodes = 6}, 5, [](cluster& job) {
    int told = 0;
    job.run([&](node& home) {
      training run = start_toy(home, {.samples = 100, .batch = 12, .slices = 12});
      const std::string outcome = thrown_by([&] {
        while (training_step* step = run.next()) {
          for (slice& part : step->slices()) {
            if (step->index() == 5 && part.index() == 7) {
              job.crash(home.rank());
            }
            part.report(0);
          }
        }
      });
      CHECK_CONTAINS(outcome, "slice 7 of step 5 kills every process that takes it");
      ++told;
    });
    BOOST_TEST(told == 2);
  });
}

BOOST_AUTO_TEST_CASE(a_loss_at_the_start_never_changes_what_the_result_depends_on) {
  const auto outcome = [](std::int64_t slices, bool same_weights) {
    cluster job{{.nodes = 3}};
    job.crash(0);
    std::string text;
    job.run([&](node& home) {
      const std::vector first{same_weights ? 1.0F : static_cast<float>(home.rank())};
      text = thrown_by([&] {
        return training{home, {{"w", first}}, {.samples = 4, .batch = 4, .epochs = 0, .slices = slices}};
      });
    });
    return text;
  };
  CHECK_CONTAINS(outcome(3, true), "nothing was thrown");
  CHECK_CONTAINS(outcome(0, true), "set 'slices'");
  CHECK_CONTAINS(outcome(3, false), "the others have other first weights");
}

BOOST_AUTO_TEST_CASE(a_newcomer_with_other_options_is_refused_and_the_run_goes_on) {
  witness seen = calm_witness(false);
  cluster job{{.nodes = 3}};
  at_step replace{3, [&] { job.restart(2); }};
  int starts = 0;
  job.run([&](node& home) {
    training_options options = witnessed_options(false);
    if (++starts > 3) {
      options.seed = 9;
      CHECK_THROWS("give different parameters or options", seen.train(home, options));
      return;
    }
    seen.train(home, options, [&](training& run, training_step*) {
      replace(run);
      home.sleep(50ms);
    });
  });
  BOOST_TEST(starts == 4);
}

// Each slice lowers the weights by 1, whoever takes it, so the end shows a sample that was dropped or kept
// twice.
BOOST_AUTO_TEST_CASE(without_sync_every_sample_is_trained_once_in_what_is_kept) {
  explore({.nodes = 4, .faults = {.delays = 2, .freezes = 2, .crashes = 1, .until = 60ms, .longest = 10ms}},
          60, [](cluster& job) {
            int finished = 0;
            job.run([&](node& home) {
              training run{home,
                           {{"w", spread(0)}},
                           {.samples = 160,
                            .batch = 4,
                            .slices = 4,
                            .optimizer = {.rate = 1},
                            .consistency = consistency::parse(job.seed() % 2 == 0 ? "async" : "stale:2"),
                            .snapshot_interval = 6ms}};
              while (training_step* step = run.next()) {
                for (slice& part : step->slices()) {
                  std::ranges::fill(part.gradients(),
                                    static_cast<float>(step->slices().size()));  // An update is their mean.
                  part.report(0);
                }
                home.sleep(home.rank() * 300us);
              }
              BOOST_TEST(same_bits(run.weights(), spread(-160)));
              ++finished;
            });
            BOOST_TEST(finished >= 3);
          });
}

BOOST_AUTO_TEST_CASE(a_client_is_told_the_version_that_the_service_went_back_to) {
  explore({.nodes = 4}, 9, [](cluster& job) {
    with_service(job, 1, [&](node& home, parameter_client& client) {
      const std::vector<std::uint64_t> keys{1, 2, 3, 4, 5, 6, 7};
      BOOST_TEST_REQUIRE(client.begin_init());
      client.init("w", spread(0), optimizer_options{.rate = 1});
      client.init({.name = "t", .width = 1, .bound = 0, .optimizer = optimizer_options{.rate = 1}});
      client.finish_init({.snapshot_interval = 1s});
      for (int push = 0; push < 8; ++push) {
        client.push({{"w", spread(1)}, {"t", std::vector(7, 1.0F), keys}});
        home.sleep(push == 4 ? 1500ms : 0ms);
      }
      job.crash(1 + static_cast<int>(job.seed() % 3));
      const result<std::vector<pulled>> told = client.pull_async({"w"}).get_result();
      BOOST_TEST_REQUIRE((!told && told.failure().code() == errc::rolled_back));
      CHECK_CONTAINS(told.failure().what(), "the parameters have gone back to version 5");
      BOOST_TEST((client.origin().version == 5 && client.origin().step == 5));
      client.push({{"w", spread(1)}});
      BOOST_TEST(level(client.pull({"w"}).at(0)) == -6);
      BOOST_TEST(level(client.pull_rows("t", keys)) == -5);

      job.crash(1 + static_cast<int>((job.seed() + 1) % 3));
      job.crash(1 + static_cast<int>((job.seed() + 2) % 3));
      CHECK_THROWS("was lost", client.pull({"w"}));
    });
  });
}

BOOST_AUTO_TEST_CASE(it_is_told_also_if_the_call_that_met_the_loss_has_timed_out) {
  cluster job{{.nodes = 4}};
  with_service(job, 1, [&](node& home, parameter_client& client) {
    init_plain(client, {.snapshot_interval = 1h});
    client.push({{"w", spread(1)}});
    job.freeze(2, 1s);
    job.crash(1);
    CHECK_THROWS("no answer within", client.pull_async({"w"}).within(100ms).get());
    home.sleep(2s);
    CHECK_THROWS("gone back to version 0", client.push({{"w", spread(1)}}));
    BOOST_TEST(level(client.pull({"w"}).at(0)) == 0);
  });
}

BOOST_AUTO_TEST_CASE(a_run_whose_only_device_is_lost_ends_with_that_cause) {
  cluster job{{.nodes = 3, .failure_timeout = 1s}};
  job.at(1min, [] {});  // Beyond the director's deadline, which alone keeps no simulation going.
  job.run([&](node& home) {
    if (home.rank() == 2) {
      host_shard(home);
      return;
    }
    training run = start_toy(home, {.samples = 9, .batch = 3, .shard_device = "/task:2/cpu:0"});
    take_toy_step(*run.next());
    job.crash(2);
    CHECK_THROWS("rank 2", run.next());
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
