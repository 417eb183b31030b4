// The role of head passes on.

#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/actors/collectives/group.hpp>
#include <troupe/runtime/membership/folder_claim.hpp>
#include <troupe/runtime/membership/job_log.hpp>
#include <troupe/runtime/supervision.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/counter.hpp>
#include <tests/support/service.hpp>
#include <tests/support/witness.hpp>

#include <chrono>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;
using testing::launcher;

constexpr duration timeout = 100ms;

training_options saving(training_options options, const std::string& folder = "saved") {
  options.checkpoints = {.folder = folder, .keep = 100};
  options.checkpoint_every = 4;
  return options;
}

proto::JobRecord newest_record(cluster& job) {
  return read_newest(job.disk(), "saved").record;
}

/// The rank in whose process the head is.
int head_rank(cluster& job) {
  const proto::JobRecord record = newest_record(job);
  const auto holder = std::ranges::find_if(record.members(), std::bind_front(holds_head_of, record));
  return holder != record.members().end() ? holder->rank() : launcher;
}

/// A run that is checked against an undisturbed one, and says which ranks have finished it.
struct watched_run {
  explicit watched_run(training_options given) : options{saving(std::move(given))} {
    cluster{{}}.run([this](node& home) { seen.train(home, options); });
  }

  /// The first trainer to get there calls `strike` after each number of steps.
  std::set<int> run(cluster& job, const std::function<void(std::int64_t)>& strike) {
    std::set<int> finished;
    std::int64_t reached = -1;
    seen.setbacks = 0;
    job.run([&](node& home) {
      errors[home.rank()] = thrown_by([&] {
        seen.train(home, options, [&](training& own, training_step*) {
          steps[home.rank()] = own.progress().steps;
          if (own.progress().steps > reached) {
            strike(reached = own.progress().steps);
          }
          home.sleep(2ms);
        });
        finished.insert(home.rank());
      });
    });
    return finished;
  }

  training_options options;
  witness seen;
  std::map<int, std::string> errors;
  std::map<int, std::int64_t> steps;
};

/// Runs `work` on each rank while a run keeps the job's log open.
void with_log(cluster& job, const std::function<void(node&)>& work) {
  job.run([&](node& home) {
    training run = start_toy(home, saving(witnessed_options(false)));
    work(home);
    while (training_step* step = run.next()) {
      take_toy_step(*step);
    }
  });
}

BOOST_FIXTURE_TEST_SUITE(head_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(a_run_goes_on_from_memory_whenever_its_head_dies) {
  for (const training_options& options :
       {witnessed_options(false), witnessed_options(true), with_own_optimizer(witnessed_options(false))}) {
    watched_run toy{options};
    explore({.nodes = 3, .failure_timeout = timeout}, 28, [&](cluster& job) {
      const std::set<int> finished = toy.run(job, [&](std::int64_t steps) {
        if (std::cmp_equal(steps, job.seed() % 14)) {
          job.at(job.elapsed() + (job.seed() * 197us), [&] { job.crash(launcher); });
        }
      });
      BOOST_TEST(finished.size() == 3U, toy.errors[0]);
      BOOST_TEST(toy.seen.setbacks == 0);
      BOOST_TEST(step_of(list_checkpoints(job.disk(), "saved").at(0)) == 18);
      BOOST_TEST(list_drafts(job.disk(), "saved").empty());
      BOOST_TEST(!newest_record(job).is_open());
    });
  }
}

BOOST_AUTO_TEST_CASE(the_role_passes_on_down_to_the_last_process) {
  watched_run toy{witnessed_options(true)};
  explore({.nodes = 3, .failure_timeout = timeout, .name_cache = 5ms}, 30, [&](cluster& job) {
    const std::set<int> finished = toy.run(job, [&](std::int64_t steps) {
      if (steps == 1 || steps == 6 || steps == 13) {
        job.at(job.elapsed() + (job.seed() * 50us),
               [&] { job.seed() % 3 == 0 ? job.freeze(head_rank(job)) : job.crash(head_rank(job)); });
      }
    });
    BOOST_TEST(finished.size() == 1U);
    BOOST_TEST(toy.seen.setbacks == 0);
    BOOST_TEST(newest_record(job).term() == 3);
  });
}

BOOST_AUTO_TEST_CASE(the_last_process_may_pause_at_any_point_of_taking_the_role) {
  watched_run toy{witnessed_options(false)};
  explore({.nodes = 1, .failure_timeout = timeout}, 200, [&](cluster& job) {
    const std::set<int> finished = toy.run(job, [&](std::int64_t steps) {
      if (steps == 5) {
        job.crash(launcher);
        job.at(job.elapsed() + (job.seed() % 200 * 50us), [&] { job.freeze(0, 2 * timeout); });
      }
    });
    BOOST_TEST(finished.size() == 1U, toy.errors[0]);
    BOOST_TEST(toy.seen.setbacks == 0);
  });
}

BOOST_AUTO_TEST_CASE(a_run_without_sync_loses_no_push_with_its_head) {
  for (const char* mode : {"async", "stale:1"}) {
    explore({.nodes = 3, .failure_timeout = timeout}, 40, [&](cluster& job) {
      const training_options options = saving({.samples = 60,
                                               .batch = 3,
                                               .slices = 3,
                                               .optimizer = {.rate = 1},
                                               .consistency = consistency::parse(mode)});
      int finished = 0;
      std::set<std::int64_t> struck;
      job.run([&](node& home) {
        training run{home, {{"w", spread(0)}}, options};
        while (training_step* step = run.next()) {
          if ((step->index() == 2 || step->index() == 9) && struck.insert(step->index()).second) {
            job.at(job.elapsed() + (job.seed() * 60us), [&] { job.crash(head_rank(job)); });
          }
          home.sleep(2ms);
          for (slice& part : step->slices()) {
            std::ranges::fill(part.gradients(),
                              static_cast<float>(step->slices().size()));  // An update is their mean.
            part.report(0);
          }
        }
        BOOST_TEST(std::ranges::max(run.weights()) == -60);
        BOOST_TEST(std::ranges::min(run.weights()) == -60);
        ++finished;
      });
      BOOST_TEST(finished >= 2);
    });
  }
}

BOOST_AUTO_TEST_CASE(in_a_partition_only_the_larger_side_goes_on) {
  watched_run toy{with_own_optimizer(witnessed_options(false))};  // Either side has all that it needs.
  const std::map<std::vector<int>, std::set<int>> survivors{
      {{launcher}, {0, 1, 2}}, {{launcher, 0}, {1, 2}}, {{launcher, 0, 1}, {0, 1}}, {{2}, {0, 1}}};
  for (const auto& split : survivors) {
    explore({.nodes = 3, .failure_timeout = timeout}, 10, [&](cluster& job) {
      const std::set<int> finished = toy.run(job, [&](std::int64_t steps) {
        if (steps == 5) {
          job.partition(split.first);
        }
      });
      BOOST_TEST(finished == split.second);
      for (const auto& [rank, steps] : toy.steps) {
        BOOST_TEST((finished.contains(rank) || steps <= 6),
                   "rank " << rank << " has taken " << steps << " steps");
      }
    });
  }
}

BOOST_AUTO_TEST_CASE(a_head_that_wakes_goes_on_if_nobody_has_followed_it) {
  watched_run toy{witnessed_options(false)};
  for (const auto& [length, term] : {std::pair{timeout * 6 / 5, 0}, {timeout * 3, 1}}) {
    explore(
        {.nodes = 3, .failure_timeout = timeout}, 10, [&, frozen = length, expected = term](cluster& job) {
          BOOST_TEST(
              toy.run(job, [&](std::int64_t steps) { steps == 2 ? job.freeze(launcher, frozen) : void(); })
                  .size() == 3U);
          BOOST_TEST(newest_record(job).term() == expected);
        });
  }
}

BOOST_AUTO_TEST_CASE(a_head_that_has_been_followed_publishes_nothing) {
  watched_run toy{witnessed_options(false)};
  explore({.nodes = 2, .failure_timeout = timeout}, 10, [&](cluster& job) {
    // The next head must not get to discard the draft.
    std::function<void()> stall_successor = [&] {
      if (newest_record(job).term() == 0) {
        job.at(job.elapsed() + 20us, stall_successor);
        return;
      }
      job.stall_disk(head_rank(job), 1s);
      job.at(job.elapsed() + 900ms, [&] { BOOST_TEST(list_checkpoints(job.disk(), "saved").empty()); });
    };
    const std::set<int> finished = toy.run(job, [&](std::int64_t steps) {
      if (steps == 3) {
        job.stall_disk(launcher, 600ms);
        job.at(job.elapsed() + 50ms, [&] {
          BOOST_TEST(list_drafts(job.disk(), "saved").size() == 1U);
          job.partition({launcher});
          stall_successor();
        });
      }
    });
    BOOST_TEST(!finished.empty());
  });
}

BOOST_AUTO_TEST_CASE(steps_go_on_while_the_folder_is_out_of_reach_and_changes_wait) {
  watched_run toy{witnessed_options(false)};
  toy.options.checkpoint_every = 100;
  cluster job{{.nodes = 3, .failure_timeout = timeout}};
  const std::set<int> finished = toy.run(job, [&](std::int64_t steps) {
    if (steps == 1) {
      job.stall_disk(launcher, 10s);
    } else if (steps == 8) {
      BOOST_TEST((job.elapsed() < 1s));
      job.at(job.elapsed(), [&] { job.crash(2); });
    } else if (steps == 10) {
      BOOST_TEST((job.elapsed() > 10s));
    }
  });
  BOOST_TEST(finished == (std::set{0, 1}));
}

// A head that has been deposed never closes its log, and so ends no loop that the next one could serve.
BOOST_AUTO_TEST_CASE(a_newcomer_hears_of_the_end_of_a_run_only_once_its_log_is_closed) {
  training_options options = saving(witnessed_options(false));
  options.checkpoint_every = 100;
  explore({.nodes = 2, .failure_timeout = timeout}, 10, [&](cluster& job) {
    bool has_restarted = false;
    bool is_stalled = false;
    std::string refusal;
    job.run([&](node& home) {
      if (has_restarted) {
        job.stall_disk(launcher, 1s);
        is_stalled = true;
        home.sleep(500ms);
        refusal = thrown_by([&] { std::ignore = start_toy(home, options); });
        BOOST_TEST(!newest_record(job).is_open());
        return;
      }
      std::ignore = thrown_by([&] {
        training run = start_toy(home, options);
        while (training_step* step = run.next()) {
          if (is_stalled) {
            throw std::runtime_error{"out of cheese"};
          }
          if (step->index() == 1 && home.rank() == 0 && !std::exchange(has_restarted, true)) {
            job.crash(1);
            job.at(job.elapsed() + 20ms, [&] { job.restart(1); });
          }
          take_toy_step(*step);
          home.sleep(10ms);
        }
      });
      home.sleep(2s);
    });
    BOOST_TEST(!refusal.empty());
  });
}

BOOST_AUTO_TEST_CASE(a_job_with_no_folder_ends_with_its_head) {
  watched_run toy{witnessed_options(false)};
  toy.options = witnessed_options(false);
  cluster job{{.nodes = 2}};
  BOOST_TEST(toy.run(job, [&](std::int64_t steps) { steps == 3 ? job.crash(launcher) : void(); }).empty());
  CHECK_CONTAINS(toy.errors[1], "the launcher (pid 1000 on host head) was lost");
}

BOOST_AUTO_TEST_CASE(a_barrier_that_the_head_leaves_half_answered_counts_once) {
  explore({.nodes = 4, .failure_timeout = timeout}, 60, [](cluster& job) {
    std::vector<int> entered(4);
    with_log(job, [&](node& home) {
      if (home.rank() == 0) {
        job.at(job.elapsed() + (job.seed() * 40us), [&] {
          job.partition({launcher, 3}, 1ms);  // What is on its way there is lost with the head.
          job.break_link(launcher, static_cast<int>(job.seed() % 3));
          job.crash(launcher);
        });
      }
      for (int round = 1; round <= 20; ++round) {
        entered[home.rank()] = round;
        home.barrier();
        BOOST_TEST(std::ranges::min(entered) >= round);
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(names_and_supervision_carry_on) {
  explore({.nodes = 3, .failure_timeout = timeout}, 20, [](cluster& job) {
    with_log(job, [&](node& home) {
      offer<counter>(home);
      if (home.rank() == 1) {
        give_name(home, spawn<counter>(home, number(7)), "seven");
        const counter_actor brief = spawn<counter>(home);
        give_name(home, brief, "brief");
        stop(home, brief);
        std::ignore = supervise<counter>(home, "kept", number(0), {.ranks = {2}});
      }
      home.barrier();
      if (home.rank() == 0) {
        job.crash(launcher);
        BOOST_TEST(add(home, find<counter_actor>(home, "seven"), 1) == 8);
        CHECK_THROWS("is taken", give_name(home, spawn<counter>(home), "seven"));
        CHECK_THROWS("has ended", add(home, find<counter_actor>(home, "brief"), 1));
        const auto kept = find<counter_actor>(home, "kept");
        BOOST_TEST(add(home, kept, 5) == 5);
        CHECK_THROWS("boom", call(home, kept, text("boom")));
        BOOST_TEST(add(home, kept, 1) == 1);
      }
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(a_group_carries_on_and_shrinks_when_the_head_dies_with_a_member) {
  explore({.nodes = 3, .failure_timeout = timeout}, 30, [](cluster& job) {
    int finished = 0;
    with_log(job, [&](node& home) {
      group all{home};
      const auto count = [](group& among) {
        std::vector one{1};
        among.allreduce(one);
        return one[0];
      };
      home.barrier();
      job.crash(launcher);
      BOOST_TEST(count(all) == 3);
      home.barrier();
      BOOST_TEST(count(all) == 3);
      home.sleep(5ms);
      if (home.rank() == head_rank(job)) {
        job.crash(home.rank());
      }
      BOOST_CHECK_THROW(count(all), error);
      group rest = all.shrink();
      BOOST_TEST(count(rest) == 2);
      ++finished;
    });
    BOOST_TEST(finished == 2);
  });
}

BOOST_AUTO_TEST_CASE(a_plain_service_carries_on_and_outlives_the_next_head_too) {
  explore({.nodes = 4, .failure_timeout = timeout}, 40, [](cluster& job) {
    with_log(job, [&](node& home) {
      if (home.rank() < 3) {
        serve_parameters(home);
        return;
      }
      parameter_client client{home, {.ranks = {0, 1, 2}}};
      init_plain(client);
      for (int push = 1; push <= 40; ++push) {
        if (push == 3 || push == 20) {
          job.at(job.elapsed() + (job.seed() * 30us), [&] { job.crash(head_rank(job)); });
        }
        client.push({{"w", spread(1)}});
        BOOST_TEST(level(client.pull({"w"}).at(0)) == static_cast<float>(-push));
        home.sleep(1ms);
      }
    });
    BOOST_TEST(newest_record(job).term() == 2);
  });
}

BOOST_AUTO_TEST_CASE(the_log_moves_to_the_next_run_that_has_a_folder) {
  explore({.nodes = 2, .failure_timeout = timeout}, 20, [](cluster& job) {
    std::vector<std::vector<float>> weights;
    job.run([&](node& home) {
      training first = start_toy(home, saving(witnessed_options(false), "first"));
      training second = start_toy(home, saving(witnessed_options(false)));
      while (training_step* step = first.next()) {
        take_toy_step(*step);
      }
      while (training_step* step = second.next()) {
        if (step->index() == 3) {
          job.crash(launcher);
        }
        take_toy_step(*step);
      }
      BOOST_TEST(same_bits(first.weights(), second.weights()));
      weights.emplace_back(second.weights().begin(), second.weights().end());
    });
    BOOST_TEST(weights.size() == 2U);
    BOOST_TEST(read_newest(job.disk(), "first").record.term() == 0);
    BOOST_TEST(newest_record(job).term() == 1);
  });
}

BOOST_AUTO_TEST_CASE(a_restart_takes_the_folder_from_a_dead_host_that_still_has_the_lock) {
  cluster job{{}};
  proto::JobRecord dead;
  dead.set_is_open(true);
  dead.set_lineage(1);
  dead.mutable_head()->set_host("crashed");
  dead.set_failure_timeout_nanoseconds(duration{10s}.count());
  BOOST_TEST(write_after(job.disk(), {"saved"}, dead));
  const std::shared_ptr<void> stale_lock = job.disk().lock("saved/lock");
  job.run([&](node& home) { train_toy(home, saving(witnessed_options(false))); });
  BOOST_TEST((job.elapsed() > 10s && job.elapsed() < 13s));
  BOOST_TEST(list_checkpoints(job.disk(), "saved").size() == 5U);
}

BOOST_AUTO_TEST_CASE(no_other_writer_gets_the_folder_of_a_job_that_has_lost_its_head) {
  explore({.nodes = 2, .failure_timeout = timeout}, 10, [](cluster& job) {
    with_log(job, [&](node& home) {
      if (home.rank() == 1) {
        job.seed() % 2 == 0 ? job.crash(launcher) : job.freeze(launcher);
        CHECK_THROWS("another job is writing", claim_folder(home, "saved"));
      }
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(one_writer_gets_each_number_even_after_its_record_has_been_removed) {
  cluster job{{}};
  proto::JobRecord record;
  BOOST_TEST(write_after(job.disk(), {"saved"}, record));
  const log_entry seen = read_newest(job.disk(), "saved");
  for (int term = 1; term <= 40; ++term) {
    record.set_term(term);
    BOOST_TEST(write_after(job.disk(), read_newest(job.disk(), "saved"), record));
    BOOST_TEST(!write_after(job.disk(), seen, {}));
    BOOST_TEST(newest_record(job).term() == term);
  }
  BOOST_TEST(job.disk().list("saved/job-log").size() == 16U);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
