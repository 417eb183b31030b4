#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/service.hpp>
#include <tests/support/toy_job.hpp>
#include <tests/support/toy_tables.hpp>

#include <set>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using std::filesystem::path;
using testing::cluster;
using file_copies = std::map<path, std::vector<std::byte>>;

training_options saving(std::int64_t every = 2) {
  training_options options = table_toy_options();
  options.checkpoints.folder = "saved";
  options.checkpoint_every = every;
  return options;
}

const std::vector<double>& unbroken() {
  static const std::vector<double> weights = [] {
    std::vector<double> reached;
    cluster{{}}.run([&](node& home) { reached = train_table_toy(home, table_toy_options()); });
    return reached;
  }();
  return weights;
}

file_copies copy_files(disk& files) {
  file_copies copies;
  for (const std::string& folder : files.list("saved")) {
    for (const std::string& name : folder.find('-') != std::string::npos && folder != "job-log"
                                       ? files.list("saved" / path{folder})
                                       : std::vector<std::string>{}) {
      copies["saved" / path{folder} / name] = files.read_all("saved" / path{folder} / name);
    }
  }
  return copies;
}

void put_files(disk& files, const file_copies& copies) {
  for (const auto& [name, contents] : copies) {
    files.write(name, contents);
    files.sync(name);
  }
}

/// Those of steps 6, 8 and 9, from two shards.
file_copies finished_run() {
  cluster job{{.nodes = 2}};
  job.run([](node& home) { train_table_toy(home, saving()); });
  return copy_files(job.disk());
}

/// Checks that the run ends as an unbroken one does, and gives the step that it started from.
std::int64_t resume(const file_copies& stored, int trainers, int shards = 0) {
  cluster job{{.nodes = trainers + shards}};
  put_files(job.disk(), stored);
  std::int64_t first = -1;
  job.run([&](node& home) {
    if (home.rank() >= trainers) {
      host_shard(home);
      return;
    }
    const auto note = [&](const training& run) { first = first < 0 ? run.progress().steps : first; };
    BOOST_TEST(same_bits(train_table_toy(home, saving(), note), unbroken()));
  });
  const folder_survey left = survey_folder(job.disk(), "saved");
  BOOST_TEST((left.newest.value().contents.step == 9 && left.warnings().empty()));
  return first;
}

BOOST_FIXTURE_TEST_SUITE(checkpoint_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(saving_changes_no_bit_and_keeps_the_last_few) {
  std::ignore = unbroken();
  cluster job{{.nodes = 3}};
  std::vector<std::int64_t> reported;
  job.run([&](node& home) {
    BOOST_TEST(same_bits(unbroken(), train_table_toy(home, saving(), [&](const training& run) {
                           for (const auto& [step, folder] : run.checkpoints()) {
                             reported.push_back(step);
                             BOOST_TEST(verify_checkpoint(home.disk(), folder.value()).contents.step == step);
                           }
                         })));
  });
  BOOST_TEST(reported == (std::vector<std::int64_t>{2, 4, 6, 8, 9}));
  BOOST_TEST(job.disk().list("saved") ==
             (std::vector<std::string>{"job-log", "lock", "probe", "step-000000000006", "step-000000000008",
                                       "step-000000000009"}));
}

BOOST_AUTO_TEST_CASE(a_kill_at_any_moment_resumes_on_any_layout_with_the_same_bits) {
  std::ignore = unbroken();
  cluster timed{{.nodes = 3}};
  timed.run([](node& home) { train_table_toy(home, saving()); });
  constexpr int seeds = 270;
  std::vector<std::pair<file_copies, std::int64_t>> wrecks;
  explore({.nodes = 3}, seeds, [&](cluster& job) {
    job.at(timed.elapsed() * job.seed() / seeds,
           [&] { std::ranges::for_each(std::array{0, 1, 2}, [&](int rank) { job.crash(rank); }); });
    std::int64_t promised = 0;
    job.run([&](node& home) {
      train_table_toy(home, saving(), [&](const training& run) {
        promised = run.checkpoints().empty() ? promised : run.checkpoints().back().step;
      });
    });
    BOOST_TEST(survey_folder(job.disk(), "saved").damaged.empty());
    wrecks.emplace_back(copy_files(job.disk()), promised);
  });
  std::set<std::int64_t> starts;
  int with_drafts = 0;
  for (int i = 0; i < std::ssize(wrecks); ++i) {
    const auto& [stored, promised] = wrecks[i];
    with_drafts += !stored.empty() && stored.begin()->first.string().starts_with("saved/draft-") ? 1 : 0;
    const std::int64_t first = resume(stored, 1 + (i % 4), i % 3);
    BOOST_TEST(first >= promised);
    starts.insert(first);
  }
  BOOST_TEST(starts.size() >= 5U);
  BOOST_TEST(with_drafts > 10);
}

BOOST_AUTO_TEST_CASE(a_full_disk_is_reported_and_costs_only_that_checkpoint) {
  std::ignore = unbroken();
  explore({.nodes = 2}, 8, [](cluster& job) {
    std::vector<std::string> failures;
    job.run([&](node& home) {
      training_options options = saving(3);
      BOOST_TEST(same_bits(unbroken(), train_table_toy(home, options, [&](const training& run) {
                             if (run.progress().steps == 8 &&
                                 home.rank() == static_cast<int>(job.seed() % 2)) {
                               home.sleep(1s);
                               job.fail_writes(home.rank());
                             }
                             for (const auto& [step, folder] : run.checkpoints()) {
                               if (!folder) {
                                 failures.emplace_back(folder.failure().what());
                               }
                             }
                           })));
    });
    BOOST_TEST_REQUIRE(failures.size() == 1U);
    CHECK_CONTAINS(failures[0], "saving the checkpoint of step 9");
    CHECK_CONTAINS(failures[0], "No space left on device");
    const folder_survey left = survey_folder(job.disk(), "saved");
    BOOST_TEST((left.newest.value().contents.step == 6 && left.warnings().empty()));
  });
}

BOOST_AUTO_TEST_CASE(a_flipped_byte_or_a_missing_file_falls_back_to_the_newest_whole_one) {
  std::ignore = unbroken();
  const file_copies whole = finished_run();
  BOOST_TEST(resume(whole, 3) == 9);
  for (const char* name : {"manifest.json", "state.safetensors", "shard-00001.safetensors"}) {
    const path victim = path{"saved/step-000000000009"} / name;
    for (const double place : {0.0, 0.02, 0.5, 0.9999}) {
      file_copies flipped = whole;
      flipped.at(victim).at(static_cast<std::size_t>(place * static_cast<double>(whole.at(victim).size()))) ^=
          std::byte{1};
      BOOST_TEST(resume(flipped, 1) == 8);
    }
    file_copies missing = whole;
    missing.erase(victim);
    missing.at(path{"saved/step-000000000008"} / name).pop_back();
    BOOST_TEST(resume(missing, 3) == 6);
  }
}

BOOST_AUTO_TEST_CASE(if_none_is_whole_the_run_stops_and_deletes_nothing) {
  file_copies ruined = finished_run();
  std::erase_if(ruined,
                [](const auto& entry) { return entry.first.filename() == "shard-00000.safetensors"; });
  ruined["saved/draft-000000000010-0123456789abcdef/shard-00000.safetensors"] = {};
  cluster job{{.nodes = 2}};
  put_files(job.disk(), ruined);
  job.run(
      [](node& home) { CHECK_THROWS("no checkpoint in saved is whole", train_table_toy(home, saving())); });
  BOOST_CHECK(copy_files(job.disk()) == ruined);
}

BOOST_AUTO_TEST_CASE(settings_that_would_change_the_result_are_refused_by_name) {
  const file_copies stored = finished_run();
  cluster job{{.nodes = 2}};
  put_files(job.disk(), stored);
  job.run([](node& home) {
    const auto with = [&](const std::function<void(training_options&)>& change) {
      training_options options = saving();
      change(options);
      return thrown_by([&] { train_table_toy(home, options); });
    };
    CHECK_CONTAINS(with([](auto& options) { options.slices = 2; }), "slices was \"7\" and is now \"2\"");
    CHECK_CONTAINS(with([](auto& options) { options.seed = 2; }), "seed was");
    CHECK_CONTAINS(with([](auto& options) { options.epochs = 4; }), "cosine over 10 steps");
    CHECK_CONTAINS(with([](auto& options) { options.clip_norm.reset(); }),
                   "clip_norm was \"1\" and is now absent");
    CHECK_CONTAINS(with([](auto& options) { options.tables[0].seed = 1; }), "table 't' was");
    CHECK_CONTAINS(with([](auto& options) { options.optimizer.settings = {{"beta1", 0.8}}; }), "beta1 0.8");
    CHECK_CONTAINS(with([](auto& options) { options.checkpoints.settings["data"] = "new"; }),
                   "data was absent");
    CHECK_CONTAINS(with([](auto& options) { options.checkpoints.folder /= "step-000000000009"; }),
                   "is one checkpoint");
    CHECK_CONTAINS(with([](training_options& options) {
                     options.slices = 0;
                     options.optimizer.settings = {{"beta1", 0.9}};
                     options.non_finite = non_finite::skip;
                     options.checkpoint_every = 5;
                   }),
                   "nothing was thrown");
  });
  BOOST_CHECK(copy_files(job.disk()) == stored);
}

BOOST_AUTO_TEST_CASE(a_run_at_a_constant_rate_can_be_extended) {
  cluster{{.nodes = 2}}.run([](node& home) {
    training_options options{.samples = 9, .batch = 4, .epochs = 3, .optimizer = {.type = "adam"}};
    const std::vector<float> whole = train_toy(home, options);
    options.checkpoints.folder = "saved";
    options.epochs = 2;
    BOOST_TEST(!same_bits(train_toy(home, options), whole));
    options.epochs = 3;
    BOOST_TEST(same_bits(train_toy(home, options), whole));
    options.epochs = 1;
    CHECK_THROWS("the checkpoint has 9 steps, and this run only 3", train_toy(home, options));
  });
}

BOOST_AUTO_TEST_CASE(without_sync_a_checkpoint_still_has_every_push_of_its_step_and_no_other) {
  explore({.nodes = 3, .faults = {.delays = 3, .freezes = 3, .until = 30ms, .longest = 5ms}}, 20,
          [](cluster& job) {
            job.run([&](node& home) {
              training run{home,
                           {{"w", spread(0)}},
                           {.samples = 30,
                            .batch = 3,
                            .optimizer = {.rate = 1},
                            .consistency = consistency::parse(job.seed() % 2 == 0 ? "async" : "stale:2"),
                            .checkpoints = {.folder = "saved"},
                            .checkpoint_every = 4}};
              while (training_step* step = run.next()) {
                std::ranges::fill(step->slices().front().gradients(), 1.0F);
                step->slices().front().report(0);
              }
              BOOST_TEST(same_bits(run.weights(), spread(-30)));
            });
            for (const path& folder : list_checkpoints(job.disk(), "saved")) {
              const manifest contents = verify_checkpoint(job.disk(), folder).contents;
              for (const std::string& name : contents.shard_files(folder)) {
                const tensor_file file{job.disk(), name};
                BOOST_TEST(level({file.read(file.names().at(0))}) == static_cast<float>(-3 * contents.step));
              }
            }
          });
}

BOOST_AUTO_TEST_CASE(a_client_that_has_left_saves_what_the_others_end_with) {
  explore({.nodes = 5}, 6, [](cluster& job) {
    with_service(job, 3, [](node& home, parameter_client& client) {
      if (client.begin_init()) {
        client.init("w", spread(0), optimizer_options{.rate = 1});
        client.finish_init({.checkpoints = {.folder = "saved"}});
        client.push({{"w", spread(1)}});
        BOOST_TEST(client.save() == "saved/step-000000000001");
        client.leave();
        const manifest last = verify_checkpoint(home.disk(), client.save()).contents;
        BOOST_TEST((last.step == 20 && last.parameters.at(0).version == 20));
        CHECK_THROWS("nothing has been updated since step 20", client.save());
        return;
      }
      for (int step = 0; step < 20; ++step) {
        client.push({{"w", spread(1)}});
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(any_trainer_saves_and_the_newest_values_are_in_the_newest_checkpoint) {
  explore({.nodes = 4}, 6, [](cluster& job) {
    with_service(job, 2, [&](node& home, parameter_client& client) {
      home.sleep(home.rank() * 1s);
      init_plain(client, {.consistency = consistency::async(), .checkpoints = {.folder = "saved"}});
      for (int push = 0; push < (home.rank() == 0 ? 5 : 1); ++push) {
        client.push({{"w", spread(1)}});
      }
      const path saved = client.save("rank " + std::to_string(home.rank()));
      BOOST_TEST(verify_checkpoint(home.disk(), saved).contents.parameters.at(0).version == 5 + home.rank());
      BOOST_TEST(list_checkpoints(home.disk(), "saved").front() == saved);
      home.sleep(job.seed() % 2 * 2s);
      if (home.rank() == 0) {
        job.crash(0);
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(a_draft_that_fills_the_disk_does_not_stop_a_resume) {
  cluster job{{}};
  put_files(job.disk(), finished_run());
  put_files(job.disk(), {{draft_path("saved", 10, 1) / "shard", {std::byte{1}}}});
  job.fail_writes(testing::launcher);
  job.run([](node& home) { BOOST_TEST(same_bits(train_table_toy(home, saving()), unbroken())); });
}

BOOST_AUTO_TEST_CASE(a_client_saves_and_another_service_goes_on_from_there) {
  const std::vector<std::uint64_t> keys{1, 2, 3, 4, 5};
  const auto serve = [&](int shards, const file_copies& stored, int until, std::vector<array>& reached) {
    cluster job{{.nodes = 1 + shards}};
    put_files(job.disk(), stored);
    with_service(job, 1, [&](node&, parameter_client& client) {
      const std::vector halves(spread_size, float16::from(1));
      BOOST_TEST_REQUIRE(client.begin_init());
      client.init("count", std::vector{0});
      client.init("w", halves, optimizer_options{.type = "adam", .rate = 1e-3, .warm_up = 5});
      client.init({.name = "t", .width = 1, .optimizer = optimizer_options{.type = "adam"}});
      client.finish_init({.checkpoints = {.folder = "saved"}});
      const starting_point start = client.origin();
      BOOST_TEST(start.state == (stored.empty() ? "" : "mine"));
      for (std::int64_t step = start.step; step < until; ++step) {
        client.push({{"count", std::vector{1}},
                     {"w", halves},
                     {"t", std::vector(5, static_cast<float>(step)), keys}});
      }
      BOOST_TEST(client.save("mine") == "saved/step-00000000000" + std::to_string(until));
      CHECK_THROWS("has been saved already", client.save());
      reached = {client.pull({"count"}).at(0).values, client.pull({"w"}).at(0).values,
                 client.pull_rows("t", keys).values};
    });
    return copy_files(job.disk());
  };
  std::vector<array> whole;
  std::vector<array> resumed;
  serve(1, {}, 7, whole);
  serve(2, serve(3, {}, 3, resumed), 7, resumed);
  BOOST_TEST(std::ranges::equal(whole, resumed, same_bits));
}

BOOST_AUTO_TEST_CASE(a_loop_that_stops_early_waits_for_the_save_under_way) {
  for (const int first_to_stop : {0, 1}) {
    explore({.nodes = 2}, 20, [&](cluster& job) {
      job.run([&](node& home) {
        const std::string ending = thrown_by([&] {
          training run =
              start_toy(home, {.samples = 40, .batch = 4, .checkpoints = {"saved"}, .checkpoint_every = 3});
          for (training_step* step = run.next(); home.rank() != first_to_stop || step->index() < 3;
               step = run.next()) {
            take_toy_step(*step);
          }
        });
        CHECK_CONTAINS(ending,
                       home.rank() == first_to_stop ? "nothing" : "its loop ended after 3 of 10 steps");
        BOOST_TEST(survey_folder(job.disk(), "saved").newest.value().contents.step == 3);
      });
    });
  }
}

BOOST_AUTO_TEST_CASE(a_folder_that_is_moved_away_is_claimed_again_unless_another_job_has_it) {
  for (const bool is_taken : {false, true}) {
    cluster job{{}};
    std::string last;
    job.run([&](node& home) {
      training run = start_toy(home, {.samples = 40, .batch = 4, .checkpoints = {"saved"}});
      job.disk().rename("saved", "moved");
      if (is_taken) {
        job.disk().write("saved/probe", std::as_bytes(std::span{"the token of another job"}));
      }
      while (training_step* step = run.next()) {
        take_toy_step(*step);
      }
      last = thrown_by([&] { std::ignore = run.checkpoints().at(0).path.value(); });
    });
    CHECK_CONTAINS(last, is_taken ? "another job has taken it" : "nothing was thrown");
    BOOST_TEST(list_checkpoints(job.disk(), "saved").size() == (is_taken ? 0 : 1));
    BOOST_TEST(list_drafts(job.disk(), "saved").empty());
  }
}

BOOST_AUTO_TEST_CASE(the_drafts_of_broken_saves_go_while_the_run_lasts) {
  cluster job{{}};
  job.run([&](node& home) {
    training run =
        start_toy(home, {.samples = 40, .batch = 4, .checkpoints = {"saved"}, .checkpoint_every = 2});
    const path broken = draft_path("saved", 2, 7);
    job.disk().write(broken / "shard-00000.safetensors", std::as_bytes(std::span{"torn"}));
    while (training_step* step = run.next()) {
      BOOST_TEST((step->index() < 6 || !job.disk().exists(broken)));
      take_toy_step(*step);
    }
  });
}

BOOST_AUTO_TEST_CASE(a_url_is_no_folder) {
  cluster{{}}.run([](node& home) {
    for (const char* url : {"s3://bucket/run", "gs:/bucket"}) {
      CHECK_THROWS("is a URL", start_toy(home, {.samples = 4, .batch = 4, .checkpoints = {url}}));
    }
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
