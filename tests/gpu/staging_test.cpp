// What the clients do with arrays on a fake GPU: where the bytes go, what is waited for, and what fails.

#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/devices/fake_gpu.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/gpu/loops.hpp>
#include <tests/support/checks.hpp>
#include <tests/support/conformance.hpp>
#include <tests/support/service.hpp>

namespace troupe::test {
namespace {

testing::fake_gpu install_gpu(node& home) {
  testing::fake_gpu card{home};
  const device_manager started{home, {.devices = testing::devices_with({card})}};
  return card;
}

/// Queues the filling of GPU memory with one value.
void fill_later(const testing::fake_gpu& card, std::uint64_t stream, const array_view& target, float value) {
  card.enqueue(stream,
               [=] { std::fill_n(reinterpret_cast<float*>(target.writable_data()), target.size(), value); });
}

std::int64_t bytes_moved(const testing::fake_gpu& card) {
  return card.counts().bytes_uploaded + card.counts().bytes_downloaded;
}

BOOST_FIXTURE_TEST_SUITE(staging_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(every_collective_in_many_chunks_and_both_topologies) {
  explore({.nodes = 3}, 2, [](testing::cluster& job) {
    job.run([&] {
      node home = node::join({.topology = job.seed() % 2 == 0 ? topology::star : topology::peers});
      install_gpu(home);
      set_tuning(home, {.ride_bytes = 32, .local_chunk_bytes = 1024, .remote_chunk_bytes = 1024});
      group world{home};
      check_every_call(home, world, std::array<std::int64_t, 2>{5, 2300}, true);
    });
  });
}

BOOST_AUTO_TEST_CASE(an_allreduce_waits_for_the_stream_and_sends_before_all_has_come) {
  testing::cluster job{{.nodes = 2}};
  job.run([&](node& home) {
    const testing::fake_gpu card = install_gpu(home);
    set_tuning(home, {.local_chunk_bytes = 1024, .remote_chunk_bytes = 1024});
    group world{home};
    const array values = card.upload(std::vector<float>(100'000), 1);
    fill_later(card, 1, values.writable(), 1.5F);
    future<void> summed = world.allreduce_async(values);
    bool overlapped = false;
    for (; !summed.ready(); home.sleep(std::chrono::microseconds{200})) {
      overlapped =
          overlapped || (card.counts().bytes_downloaded > 0 && card.counts().bytes_downloaded < 200'000);
    }
    summed.get();
    BOOST_TEST(overlapped);
    BOOST_TEST(same_bits(card.peek(values), std::vector<float>(100'000, 3)));
    // Each element crosses once each way. So do a job of 104 bytes for each of 49 batches, and the pieces
    // that are fetched ahead into the rank's own half.
    BOOST_TEST(card.counts().bytes_uploaded == 400'000 + (49 * 104));
    BOOST_TEST(card.counts().bytes_downloaded < 400'000 + (3 * 4096));
  });
}

BOOST_AUTO_TEST_CASE(collectives_wait_for_a_stream_in_the_background_and_pin_their_memory_once) {
  testing::cluster{{.nodes = 2}}.run([](node& home) {
    const testing::fake_gpu card = install_gpu(home);
    group world{home};
    std::vector<array> buckets(40);
    std::ranges::generate(buckets, [&] { return card.upload(std::vector<float>(4), 1); });
    std::vector<std::int64_t> pinnings;
    for (int step = 0; step < 3; ++step) {
      bool begun = false;
      card.enqueue(1, [&] { begun = true; });
      std::vector<future<void>> calls;
      for (const array& bucket : buckets) {
        fill_later(card, 1, bucket.writable(), 2);
        calls.push_back(world.allreduce_async(bucket));
      }
      BOOST_TEST(!begun);
      when_all(std::move(calls)).get();
      BOOST_TEST(same_bits(card.peek(buckets.back()), std::vector<float>(4, 4)));
      pinnings.push_back(card.counts().pinnings);
    }
    BOOST_TEST((pinnings[0] >= 40 && pinnings[2] == pinnings[1]));
  });
}

BOOST_AUTO_TEST_CASE(a_report_that_fails_never_leads_to_a_wrong_step) {
  for (std::int64_t passing = 0; passing < 20; ++passing) {
    testing::cluster{{}}.run([&](node& home) {
      const testing::fake_gpu card = install_gpu(home);
      training run = start_toy(
          home, {.samples = 4, .batch = 4, .slices = 4, .optimizer = {.rate = 1}, .arrays_on = "gpu"});
      for (slice& part : run.next()->slices()) {
        fill_later(card, 1, part.gradient("w"), static_cast<float>(part.index()));
        card.fail_after(part.index() == 3 ? passing : 1'000'000);
        const bool reported = static_cast<bool>(detail::attempt([&] { part.report(0); }));
        card.fail_after(1'000'000);
        if (!reported) {
          part.report(0);
        }
      }
      if (const result<training_step*> outcome = run.next_async().get_result()) {
        BOOST_TEST(same_bits(card.peek(run.weight("w")), std::vector<float>(toy_size, -1)));
      } else {
        CHECK_CONTAINS(outcome.failure().what(), "adding slice 3");
      }
    });
  }
}

BOOST_AUTO_TEST_CASE(a_runs_arrays_are_freed_with_it) {
  testing::cluster{{}}.run([](node& home) {
    const testing::fake_gpu card = install_gpu(home);
    train_toy_anywhere(home, toy_on("gpu", "gpu"));
    home.sleep(std::chrono::seconds{1});
    BOOST_TEST(card.counts().bytes_in_use == 0);
  });
}

BOOST_AUTO_TEST_CASE(a_failure_of_staging_reaches_every_rank) {
  for (const std::int64_t passing : {0, 20}) {
    testing::cluster{{.nodes = 2}}.run([&](node& home) {
      const testing::fake_gpu card = install_gpu(home);
      group world{home};
      const array values = card.upload(std::vector<float>(100'000));
      card.fail_after(home.rank() == 1 ? passing : 1'000'000);
      CHECK_THROWS(home.rank() == 1 || passing > 0 ? "the test has failed a call" : "rank 1",
                   world.allreduce(values.writable()));
      if (passing == 0) {  // It was refused before it began.
        world.allreduce(values.writable());
      }
    });
  }
}

BOOST_AUTO_TEST_CASE(within_a_process_nothing_leaves_the_card) {
  testing::cluster{{}}.run([](node& home) {
    const testing::fake_gpu card = install_gpu(home);
    const array ones = card.upload(spread(0), 2);
    const array copy = card.upload(spread(0));
    fill_later(card, 2, ones.writable(), 1);
    group{home}.allgather(ones, copy.writable());
    BOOST_TEST(bytes_moved(card) == 0);

    serve_parameters_async(home);
    parameter_client client{home, {.arrays_on = "gpu"}};
    init_plain(client);
    const std::int64_t before = bytes_moved(card);
    const round_trip made = client.push_pull({{"w", copy}}, {"w"});
    BOOST_TEST(same_bits(card.peek(made.parameters.at(0).values), spread(-1)));
    BOOST_TEST(bytes_moved(card) - before < 1000);  // The table of jobs, and the finite check's answer.

    fill_later(card, 2, ones.part(3000, 1).writable(), INFINITY);
    CHECK_THROWS("a gradient of 'v' that is not finite (inf)", client.push({{"w", copy}, {"v", ones}}));
  });
}

BOOST_AUTO_TEST_CASE(nor_does_it_in_training_which_waits_for_the_loops_stream) {
  testing::cluster{{}}.run([](node& home) {
    const testing::fake_gpu card = install_gpu(home);
    const std::uint64_t stream = card.make_stream();
    const std::vector<float> zeros(100'000);
    training run{home,
                 {{"w", zeros}},
                 {.samples = 12,
                  .batch = 4,
                  .slices = 4,
                  .optimizer = {.rate = 1},
                  .arrays_on = "gpu",
                  .stream = stream}};
    const std::int64_t before = bytes_moved(card);
    while (training_step* step = run.next()) {
      CHECK_THROWS("is in GPU memory", step->weights());
      for (slice& part : step->slices()) {
        fill_later(card, stream, part.gradient("w"), 3);
        part.report(0);
      }
      BOOST_TEST(bytes_moved(card) - before < 5000);
    }
    BOOST_TEST(same_bits(card.peek(run.weight("w")), std::vector<float>(zeros.size(), -9)));
    // A simulated node may be replaced, so the host keeps the result for one that comes late.
    BOOST_TEST((bytes_moved(card) - before) / 5000 == 4 * std::ssize(zeros) / 5000);
  });
}

BOOST_AUTO_TEST_CASE(a_checkpoint_moves_between_gpus_and_cpus_with_the_same_bits) {
  std::vector<float> wanted;
  testing::cluster{{}}.run([&](node& home) { wanted = train_toy(home, toy_on("", "")); });
  for (const auto& devices : {std::array{"gpu", "cpu"}, std::array{"cpu", "gpu"}}) {
    testing::cluster{{.nodes = 2}}.run([&](node& home) {
      install_gpu(home);
      for (int epochs = 1; epochs <= 2; ++epochs) {
        training_options options = toy_on(devices.at(epochs - 1), devices.at(epochs - 1));
        options.epochs = epochs;
        options.checkpoints.folder = "saved";
        BOOST_TEST(same_bits(train_toy_anywhere(home, options), wanted) == (epochs == 2));
      }
    });
  }
}

BOOST_AUTO_TEST_CASE(a_shards_broken_gpu_ends_the_run_everywhere_with_its_cause) {
  testing::cluster{{.nodes = 2}}.run([](node& home) {
    const testing::fake_gpu card = install_gpu(home);
    training run = start_toy(home, toy_on("gpu", ""));
    if (home.rank() == 1) {
      card.break_context();
    }
    take_toy_step(*run.next());
    CHECK_THROWS("its context is broken", run.next());
  });
}

BOOST_AUTO_TEST_CASE(without_a_gpu_asking_for_one_says_why) {
  testing::cluster{{}}.run([](node& home) {
    CHECK_THROWS("'arrays_on': no device fits '/device:GPU:*': a simulation has only fake ones",
                 start_toy(home, toy_on("", "gpu")));
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
