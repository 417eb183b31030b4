#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/actors/training/trainer/result_keeper.hpp>
#include <troupe/messages/hashing/mix.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/service.hpp>
#include <tests/support/witness.hpp>

#include <chrono>
#include <functional>
#include <optional>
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
  return options;
}

/// In an order that the seed picks.
void terminate_each_soon(cluster& job, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    job.at(job.elapsed() + (mix(job.seed(), rank) % 8 * 1ms), [&job, rank] { job.terminate(rank); });
  }
}

BOOST_FIXTURE_TEST_SUITE(recovery_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(the_code_around_the_slices_runs_once_for_each_step_on_every_survivor) {
  const training_options options{.samples = 40, .batch = 4, .slices = 4, .optimizer = {.type = "adam"}};
  const auto moving_average = [&](node& home, const std::function<void(training&, training_step&)>& in_step) {
    training run = start_toy(home, options);
    double average = 0;
    while (troupe::training_step* step = run.next()) {
      BOOST_TEST(!step->is_replay());
      average = (average / 2) + run.weights()[7];
      in_step(run, *step);
      take_toy_step(*step);
      step->adjust({"", {{"rate", 0.1 / static_cast<double>(step->index() + 1)}}});
    }
    return average + run.weights()[7];
  };
  double expected = 0;
  cluster{{}}.run([&](node& home) { expected = moving_average(home, [](auto&, auto&) {}); });
  explore({.nodes = 3}, 200, [&](cluster& job) {
    at_step crash{6, [&] {
                    job.at(job.elapsed() + (job.seed() * 5us),
                           [&] { job.crash(static_cast<int>(job.seed() % 3)); });
                  }};
    job.run([&](node& home) {
      BOOST_TEST(moving_average(home, [&](training& run, training_step&) { crash(run); }) == expected);
    });
  });
}

BOOST_AUTO_TEST_CASE(a_loop_that_takes_a_span_gets_the_slices_that_are_left_in_a_marked_step) {
  witness seen = calm_witness(true);
  seen.takes_span = true;
  explore({.nodes = 3}, 10, [&](cluster& job) {
    int repeats = 0;
    job.run([&](node& home) {
      seen.train(home, witnessed_options(true), [&](training& run, training_step* step) {
        if (run.progress().steps == 6 && home.rank() == 1) {
          home.sleep(10ms);
          job.crash(1);
        }
        if (step != nullptr && step->is_replay()) {
          ++repeats;
          BOOST_TEST(
              (step->index() == 6 && step->slices().size() == 1 && step->slices().front().index() == 2));
        }
      });
    });
    BOOST_TEST((repeats == 1 && seen.setbacks == 0));
  });
}

BOOST_AUTO_TEST_CASE(bytes_that_are_shared_before_the_slices_end_outlive_the_first_trainer) {
  explore({.nodes = 3}, 20, [](cluster& job) {
    job.run([&](node& home) {
      training run = start_toy(home, {.samples = 12, .batch = 3});
      while (training_step* step = run.next()) {
        BOOST_TEST(run.shared() ==
                   (step->index() == 0 ? "" : "slice 0 of " + std::to_string(step->index() - 1)));
        for (slice& part : step->slices()) {
          if (part.index() == 0) {
            step->share("slice 0 of " + std::to_string(step->index()));
          }
          if (step->index() == 1 && home.rank() == 0 && job.seed() % 2 == 0) {
            job.crash(0);
          }
          part.report(0);
        }
        BOOST_TEST(step->shared() == "slice 0 of " + std::to_string(step->index()));
        if (step->index() == 1 && home.rank() == 0) {
          job.crash(0);
        }
      }
    });
  });
}

// The second run's gradients depend on the first one's weights, and the other way round.
BOOST_AUTO_TEST_CASE(two_runs_in_turn_keep_their_bits_through_a_loss_and_a_newcomer) {
  training_options options{.samples = 120, .batch = 3, .slices = 3, .optimizer = {.type = "adam"}};
  const auto both = [&](node& home) {
    std::array runs{start_toy(home, options), start_toy(home, options)};
    for (bool more = true; more;) {
      for (std::size_t turn = 0; turn < runs.size(); ++turn) {
        training_step* step = runs.at(turn).next();
        more = step != nullptr;
        if (more) {
          for (slice& part : step->slices()) {
            // A newcomer has the second run's weights only after its first call of `next` there.
            const training& source = runs.at(0);
            part.report(toy_backward(turn == 0 ? step->weights() : source.weights(), part.samples(),
                                     part.gradients()));
          }
        }
      }
      home.sleep(1ms);
    }
    return std::pair{runs[0].weights()[5] + runs[1].weights()[5], runs[1].trainers()};
  };
  float expected = 0;
  cluster{{}}.run([&](node& home) { expected = both(home).first; });
  explore({.nodes = 3}, 120, [&](cluster& job) {
    options.min_trainers = job.seed() % 2 == 0 ? 3 : 0;
    job.at(8ms + (job.seed() % 120 * 50us), [&] { job.restart(static_cast<int>(job.seed() % 3)); });
    int finished = 0;
    job.run([&](node& home) { finished += both(home) == std::pair{expected, 3} ? 1 : 0; });
    BOOST_TEST(finished == 3);
  });
}

// The second run needs the first one's weights and state. Each rank is replaced in turn, at any moment from
// the first run's last steps on, so the last newcomer has that result from another newcomer.
BOOST_AUTO_TEST_CASE(a_newcomer_gets_the_result_of_a_finished_run_and_enters_the_next) {
  const auto both = [](node& home) {
    std::string losses;
    std::vector<float> teacher;
    {
      training first = start_toy(home, {.samples = 30,
                                        .batch = 3,
                                        .slices = 3,
                                        .save_state = [&] { return losses; },
                                        .load_state = [&](std::string_view stored) { losses = stored; }});
      while (training_step* step = first.next()) {
        losses += step->is_replay() ? "" : std::to_string(first.progress().loss_sum);
        take_toy_step(*step);
      }
      teacher.assign(first.weights().begin(), first.weights().end());
      teacher[0] += static_cast<float>(
          first.evaluate(5, 2, [](auto start, auto) { return std::vector{static_cast<double>(start)}; })
              .at(0));
    }
    training second{home, {{"w", teacher}}, {.samples = 300, .batch = 3, .slices = 3}};
    while (training_step* step = second.next()) {
      for (slice& part : step->slices()) {
        part.report(toy_backward(teacher, part.samples(), part.gradients()));
      }
      home.sleep(1ms);
    }
    return std::tuple{losses, second.weights()[0], second.trainers()};
  };
  std::tuple<std::string, float, int> expected;
  cluster{{.nodes = 3}}.run([&](node& home) { expected = both(home); });
  explore({.nodes = 3}, 60, [&](cluster& job) {
    for (int turn = 0; turn < 4; ++turn) {
      job.at(8ms + (job.seed() * 200us) + (turn * 25ms), [&job, turn] { job.restart(turn % 3); });
    }
    int finished = 0;
    job.run([&](node& home) { finished += both(home) == expected ? 1 : 0; });
    BOOST_TEST(finished == 3);
  });
}

BOOST_AUTO_TEST_CASE(a_newcomer_is_told_when_it_has_missed_rows_or_too_many_runs) {
  for (const int runs : {max_kept_results, max_kept_results + 1}) {
    cluster job{{.nodes = 2}};
    std::string told;
    job.at(1s, [&] { job.restart(1); });
    job.run([&](node& home) {
      const bool is_newcomer = job.elapsed() >= 1s;
      const std::string outcome = thrown_by([&] {
        for (int count = 0; count < runs; ++count) {
          training run = start_toy(home, {.samples = 2, .batch = 2, .tables = {{.name = "t", .width = 1}}});
          while (training_step* step = run.next()) {
            take_toy_step(*step);
          }
          std::ignore = run.rows("t", std::vector<std::uint64_t>{1});
        }
      });
      told = is_newcomer ? outcome : told;
      home.sleep(2s);
    });
    CHECK_CONTAINS(told, runs == max_kept_results ? "it has no rows here" : "no member has kept its result");
  }
}

BOOST_AUTO_TEST_CASE(a_trainer_leaves_two_runs_in_turn_that_have_one_copy) {
  const training_options options{
      .samples = 60, .batch = 3, .slices = 3, .optimizer = {.type = "adam"}, .copies = 1};
  std::vector<float> expected;
  cluster{{}}.run([&](node& home) { expected = train_toy(home, options); });
  explore({.nodes = 3}, 12, [&](cluster& job) {
    at_step leave{5, [&] { job.terminate(static_cast<int>(job.seed() % 3)); }};
    int finished = 0;
    job.run([&](node& home) {
      std::array runs{start_toy(home, options), start_toy(home, options)};
      for (bool more = true; more;) {
        for (training& run : runs) {
          training_step* step = run.next();
          for (; step != nullptr && step->is_replay(); step = run.next()) {
            take_toy_step(*step);
          }
          more = step != nullptr;
          if (more) {
            take_toy_step(*step);
          }
        }
        leave(runs[0]);
      }
      finished += same_bits(runs[0].weights(), expected) && same_bits(runs[1].weights(), expected) ? 1 : 0;
    });
    BOOST_TEST(finished == 2);
  });
}

BOOST_AUTO_TEST_CASE(newcomers_are_still_admitted_after_every_trainer_has_been_replaced) {
  witness seen = calm_witness(false);
  explore({.nodes = 3}, 10, [&](cluster& job) {
    training_options options = witnessed_options(false);
    options.min_trainers = 1;
    at_step drain{2, [&] {
                    job.terminate(0), job.terminate(1);
                    job.at(job.elapsed() + 10s, [&] { job.restart(0); });
                  }};
    at_step join{7, [&] { job.restart(1); }};
    int finished = 0;
    job.run([&](node& home) {
      if (home.rank() == 2) {
        host_shard(home);
        return;
      }
      seen.train(home, options, [&](training& run, training_step*) {
        drain(run), join(run);
        home.sleep(5ms);
      });
      ++finished;
    });
    BOOST_TEST((finished == 2 && seen.setbacks == 0));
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

BOOST_AUTO_TEST_CASE(leaving_and_joining_redo_nothing_and_too_few_wait) {
  witness seen = calm_witness(true);
  explore({.nodes = 3}, 20, [&](cluster& job) {
    training_options options = witnessed_options(true);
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
        BOOST_TEST((step == nullptr || !step->is_replay()));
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
  explore(
      {.nodes = 4, .faults = {.delays = 2, .freezes = 2, .restarts = 1, .until = 20ms, .longest = 10ms}}, 100,
      [](cluster& job) {
        int finished = 0;
        job.run([&](node& home) {
          std::optional<training> started;
          const std::string refusal = thrown_by([&] {
            started.emplace(
                home, std::vector<parameter>{{"w", spread(0)}},
                training_options{.samples = 320,
                                 .batch = 4,
                                 .slices = 4,
                                 .optimizer = {.rate = 1},
                                 .consistency = consistency::parse(job.seed() % 2 == 0 ? "async" : "stale:2"),
                                 .clip_norm = job.seed() % 3 == 0 ? std::optional{INFINITY} : std::nullopt});
          });
          if (!started) {
            CHECK_CONTAINS(refusal, "the run has ended");
            return;
          }
          training& run = *started;
          while (training_step* step = run.next()) {
            for (slice& part : step->slices()) {
              std::ranges::fill(part.gradients(),
                                static_cast<float>(step->slices().size()));  // An update is their mean.
              part.report(0);
            }
            home.sleep(home.rank() * 300us);
          }
          BOOST_TEST(same_bits(run.weights(), spread(-320)));
          ++finished;
        });
        BOOST_TEST(finished >= 3);
      });
}

BOOST_AUTO_TEST_CASE(trainers_stand_in_for_the_only_shard_on_a_device_of_their_own) {
  const training_options options{.samples = 9, .batch = 3, .slices = 2};
  std::vector<float> expected;
  cluster{{}}.run([&](node& home) { expected = train_toy(home, options); });
  cluster job{{.nodes = 3}};
  job.run([&](node& home) {
    if (home.rank() == 2) {
      host_shard(home);
      return;
    }
    training_options apart = options;
    apart.shard_device = "/task:2/cpu:0";
    training run = start_toy(home, apart);
    while (training_step* step = run.next()) {
      take_toy_step(*step);
      job.crash(2);
    }
    BOOST_TEST(same_bits(run.weights(), expected));
  });
}

BOOST_AUTO_TEST_CASE(with_every_process_gone_before_a_checkpoint_a_newcomer_starts_afresh) {
  witness seen = calm_witness(true);
  explore({.nodes = 2}, 10, [&](cluster& job) {
    training_options options = witnessed_options(true);
    options.min_trainers = 1;
    at_step crash{5, [&] {
                    job.at(job.elapsed() + 1s, [&] { job.restart(1); });
                    job.at(job.elapsed(), [&] { job.crash(0), job.crash(1); });
                  }};
    int finished = 0;
    job.run([&](node& home) {
      seen.train(home, options, [&](training& run, training_step*) { crash(run); });
      ++finished;
    });
    BOOST_TEST(finished == 1);
  });
}

BOOST_AUTO_TEST_CASE(a_loop_with_no_state_goes_on_from_the_shards_when_all_trainers_are_lost) {
  training_options options{
      .samples = 40, .batch = 4, .slices = 4, .optimizer = {.type = "adam"}, .min_trainers = 1};
  std::vector<float> expected;
  cluster{{}}.run([&](node& home) { expected = train_toy(home, options); });
  explore({.nodes = 3}, 40, [&](cluster& job) {
    at_step crash{5, [&] {
                    job.at(job.elapsed() + (job.seed() * 10us), [&] { job.crash(0); });
                    job.at(job.elapsed() + 1s, [&] { job.restart(0); });
                  }};
    job.run([&](node& home) {
      if (home.rank() > 0) {
        host_shard(home);
        return;
      }
      training run = start_toy(home, options);
      BOOST_TEST((job.elapsed() < 1s || run.progress().steps >= 5));
      while (training_step* step = run.next()) {
        crash(run);
        take_toy_step(*step);
      }
      BOOST_TEST(same_bits(run.weights(), expected));
    });
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
