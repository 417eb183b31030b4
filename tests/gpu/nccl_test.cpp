// Arrays from card to card, over the fake NCCL.

#include <troupe/actors/devices/cards/transfer_order.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/devices/fake_gpu.hpp>
#include <troupe/kernels/gpu/nccl.hpp>
#include <troupe/kernels/gpu/pools.hpp>
#include <troupe/kernels/testing/fake_driver.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/settings/job_settings.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>
#include <troupe/runtime/watch/node_status.hpp>

#include <tests/gpu/loops.hpp>
#include <tests/support/captured_log.hpp>
#include <tests/support/checks.hpp>
#include <tests/support/conformance.hpp>
#include <tests/support/layered_job.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;
using testing::fake_nccl;

testing::fake_gpu install_gpu_with_nccl(node& home, fake_nccl kind = fake_nccl::sound) {
  testing::fake_gpu card{home, {.delay = 50us, .nccl = kind}};
  const device_manager started{home, {.devices = testing::devices_with({card})}};
  return card;
}

proto::NodeStatus::Lane nccl_lane(node& home) {
  const proto::NodeStatus status = node_access(home)->status().describe();
  const auto found = std::ranges::find(status.lanes(), "nccl", &proto::NodeStatus::Lane::name);
  return found != status.lanes().end() ? *found : proto::NodeStatus::Lane{};
}

/// The first call opens the mesh, which has long formed when this returns.
void link_cards(node& home, group& members, const testing::fake_gpu& card) {
  members.allreduce(card.upload(std::array{1.0F}).writable());
  home.sleep(100ms);
}

std::int64_t host_bytes(const testing::fake_gpu& card) {
  return card.counts().bytes_uploaded + card.counts().bytes_downloaded;
}

layered_job model_on(const std::string& device, std::uint64_t seed) {
  layered_job model;
  model.options.epochs = 6;
  model.options.shard_device = model.options.arrays_on = device;
  model.options.shard_weights = seed % 3 == 0;
  model.options.gradient_type = seed % 2 == 0 ? element_type::float32 : element_type::bfloat16;
  return model;
}

std::vector<float> on_one_cpu(std::uint64_t seed) {
  std::vector<float> weights;
  cluster{{}}.run([&](node& home) { weights = model_on("cpu", seed).train(home); });
  return weights;
}

/// A rank of the fake, with four bytes on its card.
struct bare_rank {
  std::shared_ptr<gpu::fake_driver> card = std::make_shared<gpu::fake_driver>(
      gpu::fake_driver::traits{.nccl = gpu::fake_driver::nccl_kind::sound});
  std::unique_ptr<gpu::nccl> calls = card->load_nccl();
  gpu::stream_id stream = card->make_stream();
  std::shared_ptr<void> memory = std::make_shared<gpu::device_pool>(card)->allocate_apart(4);
  gpu::nccl::handle handle = nullptr;

  [[nodiscard]] std::span<std::byte> bytes() const { return {static_cast<std::byte*>(memory.get()), 4}; }
  void settle() const {
    while (!calls->is_settled(handle)) {
    }
  }
};

BOOST_FIXTURE_TEST_SUITE(nccl_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(the_fake_hangs_where_nccl_would_and_only_an_abort_ends_that) {
  for (const bool is_grouped : {false, true}) {
    std::array<bare_rank, 2> ranks;
    const std::string id = ranks[0].calls->unique_id();
    std::vector<gpu::event> ends;
    for (int rank = 0; rank < 2; ++rank) {
      ranks.at(rank).handle = ranks.at(rank).calls->init_rank(id, rank, 2);
    }
    for (int rank = 0; rank < 2; ++rank) {  // Both send first.
      const bare_rank& own = ranks.at(rank);
      own.settle();
      is_grouped ? own.calls->group_start() : void();
      own.calls->send(own.handle, own.bytes().first(2), 1 - rank, own.stream);
      is_grouped ? void() : own.settle();
      own.calls->receive(own.handle, own.bytes().last(2), 1 - rank, own.stream);
      is_grouped ? own.calls->group_end() : void();
      own.settle();
      ends.push_back(own.card->record(own.stream));
    }
    BOOST_TEST(ranks[0].card->is_done(ends[0]) == is_grouped);
    ranks[1].calls->abort(ranks[1].handle);
    BOOST_TEST(ranks[0].card->is_done(ends[0]) == is_grouped);
    ranks[0].calls->abort(ranks[0].handle);
    BOOST_TEST(ranks[0].card->is_done(ends[0]));
    CHECK_THROWS("used after its abort", ranks[0].calls->is_settled(ranks[0].handle));
  }
}

BOOST_AUTO_TEST_CASE(nodes_never_wait_for_each_other_in_a_circle) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    std::mt19937_64 random{seed};
    std::array<transfer_order, 4> nodes;
    std::array<std::optional<transfer_id>, 4> running;
    std::vector<std::function<void()>> messages;
    int asked = 0;
    int ended = 0;
    for (int event = 0; event < 4000; ++event) {
      const std::size_t own = random() % 4;
      if (asked < 40 && random() % 4 == 0) {
        const transfer_id id{own, ++asked};
        messages.emplace_back(
            [&, id, lender = (own + 1 + (random() % 3)) % 4, proposed = nodes.at(own).propose(id)] {
              messages.emplace_back([&, id, turn = nodes.at(lender).answer(id, proposed)] {
                nodes.at(id.first).fix(id, turn);
              });
            });
      } else if (!messages.empty() && random() % 2 == 0) {
        std::swap(messages[random() % messages.size()], messages.back());
        const std::function<void()> arrived = std::move(messages.back());
        messages.pop_back();
        arrived();
      } else if (!running.at(own)) {
        running.at(own) = nodes.at(own).take_next();
      } else if (std::ranges::count(running, running.at(own)) == 2) {
        std::ranges::replace(running, std::optional{running.at(own)}, std::optional<transfer_id>{});
        ++ended;
      }
    }
    BOOST_TEST(ended == 40, "seed " << seed);
  }
}

BOOST_AUTO_TEST_CASE(every_collective_and_reduction_gives_the_hosts_bits) {
  for (const int nodes : {2, 3, 5}) {
    cluster{{.nodes = nodes}}.run([&](node& home) {
      const testing::fake_gpu card = install_gpu_with_nccl(home);
      set_tuning(home, {.ride_bytes = 8});
      group world{home};
      link_cards(home, world, card);
      check_every_call(home, world, std::array<std::int64_t, 3>{0, 5, 700}, true);
      check_every_reduction(home, world, 130, 0);
      BOOST_TEST(nccl_lane(home).links() == nodes - 1);
      home.barrier();
    });
  }
}

BOOST_AUTO_TEST_CASE(an_allreduce_stays_off_the_host_and_the_status_says_so) {
  cluster{{.nodes = 4}}.run([](node& home) {
    const testing::fake_gpu card = install_gpu_with_nccl(home);
    group world{home};
    link_cards(home, world, card);
    const array values = card.upload(std::vector<float>(102'400, 2));
    const std::int64_t crossed = host_bytes(card);
    const std::uint64_t sent = nccl_lane(home).sent_bytes();
    world.allreduce(values.writable());
    BOOST_TEST(same_bits(card.peek(values), std::vector<float>(102'400, 8)));
    BOOST_TEST(host_bytes(card) - crossed < 1000);
    BOOST_TEST(nccl_lane(home).sent_bytes() - sent == 2 * 3 * 102'400);
  });
}

BOOST_AUTO_TEST_CASE(an_allreduce_needs_room_for_only_a_batch_of_the_others_terms) {
  cluster{{.nodes = 4}}.run([](node& home) {
    const testing::fake_gpu card{home, {.memory_bytes = 8'000'000, .nccl = fake_nccl::sound}};
    const device_manager started{home, {.devices = testing::devices_with({card})}};
    set_tuning(home, {.local_chunk_bytes = 1024, .remote_chunk_bytes = 1024});
    group world{home};
    link_cards(home, world, card);
    const array values = card.upload(std::vector<float>(1'200'000, 2));
    world.allreduce(values.writable());
    BOOST_TEST(same_bits(card.peek(values), std::vector<float>(1'200'000, 8)));
    BOOST_TEST(card.counts().bytes_from_cards > 7'000'000);
  });
}

BOOST_AUTO_TEST_CASE(by_default_nccl_carries_nothing_that_would_have_been_encrypted) {
  BOOST_TEST((job_settings{}.allows_nccl(true) && !job_settings{}.allows_nccl(false)));
  BOOST_TEST(!job_settings{.tls = "certificates"}.allows_nccl(true));
  BOOST_TEST(job_settings{.plain_text = true}.allows_nccl(false));
  BOOST_TEST(job_settings{.nccl = nccl_choice::on}.allows_nccl(false));
  BOOST_TEST(!job_settings{.nccl = nccl_choice::off}.allows_nccl(true));
}

BOOST_AUTO_TEST_CASE(without_a_sound_nccl_on_all_the_bytes_cross_the_host) {
  for (const fake_nccl kind : {fake_nccl::none, fake_nccl::flips_a_bit}) {
    const captured_log log;
    cluster{{.nodes = 3}}.run([&](node& home) {
      const testing::fake_gpu card = install_gpu_with_nccl(home, home.rank() == 1 ? kind : fake_nccl::sound);
      group world{home};
      link_cards(home, world, card);
      const std::int64_t checked = card.counts().bytes_from_cards;
      const array values = card.upload(std::vector<float>(50'000, 2));
      world.allreduce(values.writable());
      BOOST_TEST(same_bits(card.peek(values), std::vector<float>(50'000, 6)));
      BOOST_TEST((card.counts().bytes_from_cards == checked && nccl_lane(home).links() == 0));
    });
    BOOST_TEST(static_cast<bool>(contains(log.text(), "has given rank 1 a wrong answer")) ==
               (kind == fake_nccl::flips_a_bit));
  }
}

BOOST_AUTO_TEST_CASE(a_loss_fails_a_collective_and_hangs_no_stream) {
  explore({.nodes = 3, .failure_timeout = 200ms}, 30, [](cluster& job) {
    job.run([&](node& home) {
      const testing::fake_gpu card = install_gpu_with_nccl(home);
      group world{home};
      link_cards(home, world, card);
      if (home.rank() == 0) {
        job.at(job.elapsed() + (job.seed() * 97us),
               [&] { job.seed() % 2 == 0 ? job.crash(2) : job.freeze(2); });
      }
      const array values = card.upload(std::vector<float>(20'000));
      while (world.allreduce_async(values).get_result()) {
      }
      group rest = world.shrink();
      link_cards(home, rest, card);
      const array ones = card.upload(std::vector<float>(20'000, 1));
      rest.allreduce(ones.writable());
      BOOST_TEST(same_bits(card.peek(ones), std::vector<float>(20'000, 2)));
      BOOST_TEST(nccl_lane(home).links() == 1);
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(a_fault_of_nccl_at_any_time_costs_no_call) {
  const captured_log log;
  explore({.nodes = 3}, 30, [](cluster& job) {
    const std::vector<float> expected =
        job.seed() % 3 == 0 ? on_one_cpu(job.seed() / 3) : std::vector<float>{};
    job.run([&](node& home) {
      const testing::fake_gpu card = install_gpu_with_nccl(home);
      group world{home};
      link_cards(home, world, card);
      if (std::cmp_equal(home.rank(), job.seed() / 3 % 3)) {
        job.at(job.elapsed() + (job.seed() * (expected.empty() ? 71us : 901us)),
               [card] { card.break_nccl(); });
      }
      if (!expected.empty()) {
        BOOST_TEST(same_bits(model_on("gpu", job.seed() / 3).train(home), expected), "seed " << job.seed());
      }
      for (int call = 0; call < 4; ++call) {
        const array values = card.upload(std::vector<float>(20'000, static_cast<float>(home.rank() + call)));
        world.allreduce(values.writable());
        BOOST_TEST(
            same_bits(card.peek(values), std::vector<float>(20'000, static_cast<float>(3 + (3 * call)))));
      }
      BOOST_TEST(nccl_lane(home).links() == 0);
    });
  });
  CHECK_CONTAINS(log.text(), "not through NCCL: fake NCCL: the test has broken its network");
}

BOOST_AUTO_TEST_CASE(gradients_sums_and_weights_go_from_card_to_card) {
  // With six, two share each host and relay for each other.
  for (const auto& [own_optimizer, nodes] : {std::pair{false, 3}, {true, 3}, {false, 6}, {true, 6}}) {
    cluster{{.nodes = nodes, .nodes_per_host = nodes / 3}}.run([&](node& home) {
      const testing::fake_gpu card = install_gpu_with_nccl(home);
      constexpr std::int64_t size = 300 << 10;
      training_options options{
          .batch = nodes, .steps = 3, .optimizer = {.rate = 1}, .own_optimizer = own_optimizer};
      options.arrays_on = "gpu";
      options.save_state = [] { return std::string{}; };
      options.load_state = [](std::string_view) {};
      training run{home, {{"w", std::vector<float>(size)}}, options};
      const array ones = card.upload(std::vector<float>(size, 1));
      home.sleep(100ms);
      const std::int64_t crossed = host_bytes(card);
      const std::int64_t checked = card.counts().bytes_from_cards;
      while (training_step* step = run.next()) {
        for (slice& part : step->slices()) {
          part.done("w", ones);
          part.report(0);
        }
        if (step->index() == 2) {
          BOOST_TEST(same_bits(card.peek(own_optimizer ? step->sum("w") : step->weight("w")),
                               std::vector<float>(size, own_optimizer ? static_cast<float>(nodes) : -2)));
          BOOST_TEST(host_bytes(card) - crossed < 10'000);
          // Two terms of a third. Then the other sums, or a replica's third and the last third of the
          // weights.
          BOOST_TEST(card.counts().bytes_from_cards - checked >= size * 2 * 4 * 4 / 3);
        }
      }
    });
  }
}

BOOST_AUTO_TEST_CASE(a_service_keeps_its_bits) {
  std::array<std::vector<array>, 2> results;
  for (const bool on_cards : {false, true}) {
    cluster{{.nodes = 3}}.run([&](node& home) {
      const testing::fake_gpu card = install_gpu_with_nccl(home);
      group world{home};
      link_cards(home, world, card);
      const std::int64_t checked = card.counts().bytes_from_cards;
      const std::string device = on_cards ? "gpu" : "cpu";
      const std::vector<array> own = push_and_pull_anywhere(home, device, device);
      if (home.rank() == 0) {
        results.at(on_cards ? 1 : 0) = own;
      }
      BOOST_TEST((card.counts().bytes_from_cards > checked) == on_cards);
    });
  }
  BOOST_TEST(std::ranges::equal(results[0], results[1],
                                [](const array& one, const array& other) { return same_bits(one, other); }));
}

BOOST_AUTO_TEST_CASE(training_keeps_its_bits_through_a_loss) {
  const auto lose_one = [](int nodes, cluster& job) {
    const std::vector<float> expected = on_one_cpu(job.seed());
    int finished = 0;
    job.run([&](node& home) {
      const testing::fake_gpu card = install_gpu_with_nccl(home);
      if (home.rank() == 0) {
        const auto victim = static_cast<int>(job.seed() / 6 % 3);
        job.at(job.elapsed() + 10ms + (job.seed() * 1277us),
               [&job, victim] { job.seed() % 4 == 0 ? job.freeze(victim) : job.crash(victim); });
      }
      finished += same_bits(model_on("gpu", job.seed()).train(home), expected) ? 1 : 0;
      BOOST_TEST(card.counts().bytes_from_cards > 0);
    });
    BOOST_TEST(finished == nodes - 1, "seed " << job.seed());
  };
  explore({.nodes = 3, .failure_timeout = 100ms}, 18, std::bind_front(lose_one, 3));
  explore({.nodes = 5, .failure_timeout = 100ms, .nodes_per_host = 2}, 6, std::bind_front(lose_one, 5));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
