// The GPU actor's order, lifetimes and failures, on a fake GPU in the simulator.

#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/devices/fake_gpu.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/real_job.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using floats = std::vector<float>;
using testing::cluster;
using testing::fake_gpu;

std::vector<operator_descriptor> times(double factor, const std::string& from, const std::string& to) {
  return {operator_registry::built_in().describe("scale", {{"X", from}, {"Out", to}, {"factor", factor}})};
}

operator_descriptor descend(const std::string& weights, const std::string& gradient) {
  return operator_registry::built_in().describe("sgd",
                                                {{"Weights", weights}, {"Gradients", gradient}, {"rate", 1}});
}

using gpu_program = std::function<void(node&, const fake_gpu&, const device&)>;

void with_fake_gpu(const testing::fake_gpu_options& options, const gpu_program& program) {
  cluster{{}}.run([&](node& home) {
    const fake_gpu card{home, options};
    program(home, card, device_manager{home, {.devices = testing::devices_with({card})}}.open());
  });
}

BOOST_FIXTURE_TEST_SUITE(actor_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(a_users_actor_can_be_tested_with_a_fake_gpu) {
  cluster{{}}.run([](node& home) {
    const troupe::testing::fake_gpu card{home, {.memory_bytes = 1000}};
    const troupe::device_manager devices{home, {.devices = troupe::testing::devices_with({card})}};
    const troupe::device gpu = devices.open("gpu");
    card.fail_after(0);
    BOOST_CHECK_THROW(gpu.write("x", std::vector<float>{1, 2}), troupe::error);
    gpu.write("x", std::vector<float>{1, 2});
    BOOST_TEST(card.counts().bytes_uploaded == 8);
    BOOST_TEST(gpu.info().priority == 210);
  });
}

BOOST_AUTO_TEST_CASE(it_queues_and_returns_to_its_mailbox_and_copies_overlap_kernels) {
  with_fake_gpu({.delay = 1s}, [](node& home, const fake_gpu& card, const device& gpu) {
    gpu.write("x", floats{1});
    std::vector<future<void>> calls;
    calls.push_back(gpu.run_async(times(2, "x", "y")));
    calls.push_back(gpu.write_async("large", floats(100'000)));
    calls.push_back(gpu.run_async(times(3, "y", "z")));
    home.sleep(10ms);
    BOOST_TEST(card.counts().kernels_queued == 2);
    BOOST_TEST(card.counts().kernels_run == 0);
    BOOST_TEST(card.counts().bytes_uploaded > 300'000);
    BOOST_TEST(std::ranges::none_of(calls, &future<void>::ready));
    calls[1].get();
    BOOST_TEST((calls[0].ready() && !calls[2].ready()));
    BOOST_TEST(values_of<float>(gpu.read("z")) == floats{6});
  });
}

BOOST_AUTO_TEST_CASE(calls_take_effect_in_order_and_memory_outlives_its_last_use) {
  with_fake_gpu({}, [](node&, const fake_gpu& card, const device& gpu) {
    std::vector<future<void>> calls;
    std::vector<future<array>> reads;
    calls.push_back(gpu.allocate_async("w", {element_type::float32, {3000}}));
    for (int step = 1; step <= 4; ++step) {
      calls.push_back(gpu.write_async("g", floats(3000, static_cast<float>(step))));
      calls.push_back(gpu.run_async(std::array{descend("w", "g")}));
      reads.push_back(gpu.read_async("w"));
      calls.push_back(gpu.run_async(times(2, "w", "w")));
      calls.push_back(gpu.release_async("g"));
    }
    calls.push_back(gpu.release_async("w"));
    when_all(std::move(calls)).get();
    for (std::size_t step = 0; step < reads.size(); ++step) {
      BOOST_TEST(
          same_bits(reads[step].get(), floats(3000, std::array{-1.0F, -4.0F, -11.0F, -26.0F}.at(step))));
    }
    BOOST_TEST(gpu.sync() == 0);
    BOOST_TEST(card.counts().bytes_in_use == 0);
  });
}

BOOST_AUTO_TEST_CASE(a_thousand_tensors_take_one_launch) {
  with_fake_gpu({}, [](node&, const fake_gpu& card, const device& gpu) {
    floats weights(3000);
    const floats ones(3, 1);
    std::vector<binding> bindings{{"g", ones}};
    std::vector<operator_descriptor> steps(1000);
    for (std::size_t i = 0; i < steps.size(); ++i) {
      steps[i] =
          descend(bindings.emplace_back(std::to_string(i), std::span{weights}.subspan(3 * i, 3)).name, "g");
    }
    gpu.run(steps, bindings);
    BOOST_TEST(card.counts().kernels_run == 1);
    BOOST_TEST(weights == floats(3000, -1));
  });
}

BOOST_AUTO_TEST_CASE(only_what_is_read_goes_up_and_only_what_is_written_comes_down) {
  with_fake_gpu({}, [](node&, const fake_gpu& card, const device& gpu) {
    floats in(10, 1);
    floats out(10);
    floats unused(10);
    gpu.run(times(2, "in", "out"), std::vector<binding>{{"in", in}, {"out", out}, {"unused", unused}});
    BOOST_TEST((card.counts().bytes_uploaded == 40 && card.counts().bytes_downloaded == 40));
  });
}

BOOST_AUTO_TEST_CASE(a_views_stream_is_waited_for_and_its_memory_used_in_place) {
  with_fake_gpu({}, [](node&, const fake_gpu& card, const device& gpu) {
    for (const std::uint64_t stream : {std::uint64_t{1}, std::uint64_t{2}, card.make_stream()}) {
      const array values = card.upload(floats{1}, stream);
      const array doubled = card.upload(floats{0});
      card.enqueue(stream, [&] { *reinterpret_cast<float*>(values.writable().writable_data()) = 21; });
      const auto input = array_view::from_cuda_array_interface(array_view{values}.to_array_interface());
      gpu.run(times(2, "in", "out"), std::vector<binding>{{"in", input}, {"out", doubled.writable()}});
      BOOST_TEST(values_of<float>(card.peek(doubled)) == floats{42});
    }
    BOOST_TEST(card.counts().bytes_uploaded + card.counts().bytes_downloaded == 0);
  });
}

BOOST_AUTO_TEST_CASE(memory_on_another_device_is_staged_and_on_none_is_refused) {
  explore({.nodes = 2}, 3, [](cluster& job) {
    job.run([](node& home) {
      const fake_gpu first{home};
      const fake_gpu second{home};
      const device_manager devices{home, {.devices = testing::devices_with({first, second})}};
      const device_set all = devices.all();
      const array values = second.upload(floats{1, 2});
      for (const device_info& found : all.devices()) {
        const device on = devices.open(to_string(found.name));
        on.write("x", values);
        on.run(times(2, "in", "in"), std::vector<binding>{{"in", values.writable()}});
        on.read("x", first.upload(floats{0, 0}).writable());
      }
      BOOST_TEST(values_of<float>(second.peek(values)) == (floats{64, 128}));
      floats host(4);
      const auto run_with = [&](void* data, const extents& strides) {
        devices.open().run(
            times(2, "in", "out"),
            std::vector<binding>{
                {"in", {data, {element_type::float32, {2}}, {.strides = strides, .on_gpu = true}}}});
      };
      CHECK_THROWS("not on any of this node's 2 GPUs", run_with(host.data(), {}));
      CHECK_THROWS("strided", run_with(values.writable().writable_data(), {0}));
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(out_of_memory_is_the_callers_error_and_dropped_memory_is_reused) {
  with_fake_gpu({.memory_bytes = 10'000}, [](node&, const fake_gpu& card, const device& gpu) {
    const array others = card.upload(floats(1000));
    CHECK_THROWS("out of memory", gpu.write("x", floats(2000)));
    std::vector<future<void>> calls;
    for (int turn = 0; turn < 3; ++turn) {
      calls.push_back(gpu.write_async("x", floats(1000)));
      calls.push_back(gpu.release_async("x"));
    }
    when_all(std::move(calls)).get();
    gpu.write("x", floats(1000, 7));
    CHECK_THROWS("out of memory", gpu.write("x", floats(1000)));
    BOOST_TEST(same_bits(gpu.read("x"), floats(1000, 7)));
  });
}

BOOST_AUTO_TEST_CASE(any_one_call_may_fail_and_nothing_wrong_arrives_or_leaks) {
  bool failed = true;
  std::int64_t passing = 0;
  for (; failed; ++passing) {
    with_fake_gpu({}, [&](node&, const fake_gpu& card, const device& gpu) {
      const floats in(6000, 1);
      floats out(6000);
      floats weights(6000);
      const auto attempt = [&] {
        gpu.run(std::array{descend("w", "in"), times(2, "w", "out").front()},
                std::vector<binding>{{"in", in}, {"out", out}, {"w", weights}});
      };
      card.fail_after(passing);
      const std::string outcome = thrown_by(attempt);
      failed = card.counts().calls > passing;
      CHECK_CONTAINS(outcome, failed ? "the test has failed a call" : "nothing was thrown");
      BOOST_TEST(std::ranges::all_of(out, [](float value) { return value == 0 || value == -2; }));
      BOOST_TEST(std::ranges::all_of(weights, [](float value) { return value == 0 || value == -1; }));
      card.fail_after(1'000'000);
      std::ranges::fill(weights, 5);
      attempt();
      BOOST_TEST(same_bits(out, floats(6000, 8)));
      BOOST_TEST(card.counts().bytes_in_use == 0);
    });
  }
  BOOST_TEST(passing > 50);
}

BOOST_AUTO_TEST_CASE(a_broken_context_fails_the_actor_and_nothing_falls_back) {
  with_fake_gpu({.delay = 1s}, [](node& home, const fake_gpu& card, const device& gpu) {
    auto queued = gpu.write_async("x", floats{1});
    auto behind = gpu.read_async("x");
    home.sleep(10ms);
    card.break_context();
    const std::string cause = "its context is broken: fake GPU: the test has broken the context";
    CHECK_THROWS(cause, queued.get());
    CHECK_THROWS(cause, behind.get());
    CHECK_THROWS(cause, gpu.sync());
    CHECK_THROWS(cause, device_manager{home}.open());
    BOOST_TEST(device_manager{home}.open("cpu").sync() == 0);
  });
}

BOOST_AUTO_TEST_CASE(a_client_or_the_node_may_go_while_work_is_queued) {
  explore({.nodes = 2}, 40, [](cluster& job) {
    job.run([&](node& home) {
      const fake_gpu card{home, {.delay = 100us}};
      const device_manager devices{home, {.devices = testing::devices_with({card})}};
      const device gpu = devices.open("/task:0/gpu:0");
      const int victim = static_cast<int>(job.seed() % 2);
      home.barrier();
      if (home.rank() == 1) {
        job.at(job.elapsed() + (job.seed() * 15us), [&job, victim] { job.crash(victim); });
      }
      floats out(3000);
      const std::string outcome = thrown_by([&] {
        for (int turn = 0; turn < 10; ++turn) {
          std::ignore = gpu.write_async("x", floats(3000, 1));
          gpu.run(times(2, "x", "out"), std::vector<binding>{{"out", out}});
        }
      });
      home.sleep(1s);
      CHECK_CONTAINS(outcome, victim == 0 ? "rank 0" : "nothing was thrown");
      BOOST_TEST(card.counts().bytes_in_use == (victim == 0 ? 0 : 12'000));
    });
  });
}

BOOST_AUTO_TEST_CASE(the_default_gpu_follows_the_rank_on_the_host) {
  const real_job job{3};
  std::vector<node> nodes = job.join_all();
  for (node& home : nodes) {
    const device_manager devices{home, {.devices = testing::devices_with({fake_gpu{home}, fake_gpu{home}})}};
    BOOST_TEST(devices.open().info().name.id.value() == home.rank() % 2);
    BOOST_TEST(devices.open("gpu").info().name.id.value() == home.rank() % 2);
    BOOST_TEST(devices.open("gpu:0").info().name.id.value() == 0);
  }
  cluster{{.nodes = 2}}.run([](node& home) {  // Each has a host of its own.
    const device_manager devices{home, {.devices = testing::devices_with({fake_gpu{home}, fake_gpu{home}})}};
    BOOST_TEST(devices.open().info().name.id.value() == 0);
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
