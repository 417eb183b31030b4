// Hosts with several fake GPUs: which card gets what, and what its actor does for the clients.

#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/devices/fake_gpu.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/gpu/loops.hpp>
#include <tests/support/checks.hpp>
#include <tests/support/conformance.hpp>
#include <tests/support/real_job.hpp>

namespace troupe::test {
namespace {

using numbers = std::vector<int>;

std::vector<testing::fake_gpu> install_cards(node& home, int count,
                                             const testing::fake_gpu_options& options = {}) {
  std::vector cards = testing::fake_gpus(home, count, options);
  const device_manager started{home, {.devices = testing::devices_with(cards)}};
  return cards;
}

numbers cards_that_ran(const std::vector<testing::fake_gpu>& cards) {
  numbers used;
  for (int number = 0; number < std::ssize(cards); ++number) {
    if (cards[number].counts().kernels_run > 0) {
      used.push_back(number);
    }
  }
  return used;
}

/// The cards that each of 4 processes on one host has used. The first `trainers` train with those options.
std::vector<numbers> cards_used(int trainers, const std::function<training_options(int)>& options_of) {
  const real_job job{4};
  std::vector<node> nodes = job.join_all();
  return job.on_each_rank([&](int rank) {
    const std::vector cards = install_cards(nodes[rank], 8, {.delay = {}});
    if (rank < trainers) {
      training_options options = options_of(rank);
      options.alignment = 4096;  // A block for each shard.
      const std::vector<float> one(1);
      training run{nodes[rank], {{"a", one}, {"b", one}, {"c", one}, {"d", one}}, options};
      while (training_step* step = run.next()) {
        std::ranges::for_each(step->slices(), [](slice& part) { part.report(0); });
      }
    } else {
      host_shard(nodes[rank]);
    }
    return cards_that_ran(cards);
  });
}

std::string card_named(int number) {
  return "gpu:" + std::to_string(number);
}

BOOST_FIXTURE_TEST_SUITE(cards_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(each_shard_takes_its_own_nodes_card) {
  const std::vector<numbers> from_the_last{{7}, {6}, {5}, {4}};
  BOOST_TEST(cards_used(4, [](int rank) { return toy_on(card_named(7 - rank), ""); }) == from_the_last);
  for (const std::string open : {"", "gpu"}) {
    BOOST_TEST(cards_used(4, [&](int rank) { return toy_on(open, card_named(7 - rank)); }) == from_the_last);
    BOOST_TEST(cards_used(4, [&](int) { return toy_on(open, ""); }) ==
               (std::vector<numbers>{{0}, {1}, {2}, {3}}));
  }
  BOOST_TEST(cards_used(4, [](int rank) { return toy_on(rank == 2 ? "gpu:5" : "cpu", ""); }) ==
             (std::vector<numbers>{{}, {}, {5}, {}}));
}

BOOST_AUTO_TEST_CASE(a_node_without_a_loop_takes_a_number_only_if_all_trainers_name_it) {
  BOOST_TEST(cards_used(2, [](int) { return toy_on("gpu:6", ""); }) ==
             (std::vector<numbers>{{}, {}, {6}, {6}}));
  BOOST_TEST(cards_used(2, [](int rank) { return toy_on(card_named(rank), ""); }) ==
             (std::vector<numbers>{{}, {}, {2}, {3}}));
  BOOST_TEST(cards_used(1, [](int) { return toy_on("", "gpu:0"); }) ==
             (std::vector<numbers>{{0}, {1}, {2}, {3}}));
}

BOOST_AUTO_TEST_CASE(a_card_refuses_anothers_stream) {
  testing::cluster{{}}.run([](node& home) {
    const std::vector cards = install_cards(home, 2);
    const array values = cards[0].upload(std::vector<float>{1}, cards[1].make_stream());
    CHECK_THROWS("there is no stream", array_copier{home}.copy_of(values));
  });
}

// Ranks 0 and 1 share a host, as do 2 and 3, so that partial results travel. Rank 4's arrays are on the CPU.
BOOST_AUTO_TEST_CASE(the_actor_of_the_arrays_card_reduces_every_type_to_the_cpus_bits) {
  testing::cluster{{.nodes = 5}}.run([](node& home) {
    const std::vector cards = install_cards(home, 3);
    set_tuning(home, {.local_chunk_bytes = 1024,
                      .remote_chunk_bytes = 1024,
                      .host = static_cast<std::uint64_t>(1 + (home.rank() / 2))});
    group world{home};
    const array_copier::place where = home.rank() < 4 ? array_copier::place{home.rank() % 3} : std::nullopt;
    for (const std::int64_t length : {300, 11'000}) {
      check_every_reduction(home, world, length, where);
    }
    BOOST_TEST(cards_that_ran(cards) == (where ? numbers{*where} : numbers{}));
  });
}

BOOST_AUTO_TEST_CASE(a_reduction_waits_its_turn_in_the_actor) {
  using namespace std::chrono_literals;
  for (const std::size_t length : {1, 100'000}) {
    testing::cluster{{.nodes = 2}}.run([&](node& home) {
      const testing::fake_gpu card = install_cards(home, 1, {.delay = home.rank() == 0 ? 1s : 0s}).front();
      group world{home};
      const device gpu = device_manager{home}.open();
      gpu.write("x", std::vector<float>{1});
      const future<array> ahead = gpu.read_async("x");  // It holds later calls back.
      const array values = card.upload(std::vector<float>(length, 2));
      future<void> summed = world.allreduce_async(values);
      home.sleep(500ms);
      BOOST_TEST((home.rank() == 1 || card.counts().kernels_queued == 0));
      summed.get();
      BOOST_TEST(same_bits(card.peek(values), std::vector<float>(length, 4)));
    });
  }
}

BOOST_AUTO_TEST_CASE(a_call_that_fails_ends_only_when_the_actor_has_done_with_its_memory) {
  using namespace std::chrono_literals;
  for (const bool blocks : {true, false}) {
    testing::cluster job{{.nodes = 2}};
    job.run([&](node& home) {
      const testing::fake_gpu card = install_cards(home, 1, {.delay = 1s}).front();
      group world{home};
      const array values = card.upload(std::vector<float>(100'000, 1));
      if (home.rank() == 1) {
        job.at(job.elapsed() + 100ms, [&job] { job.crash(1); });
      }
      CHECK_THROWS("rank 1",
                   blocks ? world.allreduce(values.writable()) : world.allreduce_async(values).get());
      BOOST_TEST(card.counts().kernels_queued > 0);
      BOOST_TEST(card.counts().kernels_run == card.counts().kernels_queued);
    });
  }
}

/// Each slice's gradient is its index, written by a kernel of the loop's.
void report_indices(const testing::fake_gpu& card, training_step& step) {
  for (slice& part : step.slices()) {
    const array_view target = part.gradient("w");
    card.enqueue(1, [target, value = static_cast<float>(part.index())] {
      std::fill_n(reinterpret_cast<float*>(target.writable_data()), target.size(), value);
    });
    part.report(0);
  }
}

BOOST_AUTO_TEST_CASE(a_loop_that_cannot_block_has_its_slices_added_by_the_actor) {
  for (const bool breaks : {false, true}) {
    testing::cluster{{}}.run([&](node& home) {
      const testing::fake_gpu card = install_cards(home, 1).front();
      training run = start_toy(home, {.samples = 16,
                                      .batch = 8,
                                      .slices = 8,
                                      .optimizer = {.rate = 1},
                                      .shard_device = "cpu",
                                      .arrays_on = "gpu"});
      result<training_step*> step = run.next();
      while (step && step.value() != nullptr) {
        future<training_step*> next;
        {
          const node_lock as_in_an_actor{home};
          const std::int64_t before = card.counts().kernels_queued;
          report_indices(card, *step.value());
          BOOST_TEST(card.counts().kernels_queued - before == 8 * 3);  // Zeros, and two for the finite check.
          next = run.next_async();
          card.fail_after(breaks ? 0 : 1'000'000);
        }
        step = next.get_result();
      }
      if (breaks) {
        CHECK_CONTAINS(step.failure().what(), "adding the slices on rank 0");
      }
      BOOST_TEST(same_bits(card.peek(run.weight("w")), std::vector<float>(toy_size, breaks ? 0.5F : -6.5F)));
    });
  }
}

BOOST_AUTO_TEST_CASE(memory_for_python_outlasts_the_kernels_that_use_it) {
  testing::cluster{{}}.run([](node& home) {
    const testing::fake_gpu card = install_cards(home, 2).back();
    const array_copier carrier{home};
    auto values = std::make_shared<array>(carrier.copy_of(std::vector<float>{7}, 1));
    float seen = 0;
    card.enqueue(card.make_stream(), [&seen, address = values->bytes().data()] {
      seen = *reinterpret_cast<const float*>(address);
    });
    std::shared_ptr<const void> owner = carrier.outlasting_kernels(1, std::move(values));
    BOOST_TEST((seen == 0 && card.counts().bytes_in_use == 4));
    owner.reset();
    BOOST_TEST((seen == 7 && card.counts().bytes_in_use == 0));
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
