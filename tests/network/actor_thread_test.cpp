// What needs real threads: actors that have their own, and offloaded work that fills the pool.

#include <troupe/actors/parameters/parameter_client.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/plain_actors.hpp>
#include <tests/support/real_job.hpp>
#include <tests/support/scratch_folder.hpp>

#include <atomic>
#include <latch>
#include <thread>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

/// Waits at a latch outside Troupe, and then passes its number on.
struct relay_at_gate {
  using interface = actor<takes<Number, Number>>;
  static constexpr bool own_thread = true;

  relay_at_gate(actor_context& context, std::latch& given_gate, counter_actor given_total)
      : self{context}, gate{given_gate}, total{std::move(given_total)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Number>& next) {
      gate.wait();
      return call(self, total, next);
    }};
  }

  actor_context& self;
  std::latch& gate;
  counter_actor total;
};

struct threaded_counter : counter {
  using counter::counter;
  static constexpr const char* name = "threaded counter";
  static constexpr bool own_thread = true;
};

BOOST_AUTO_TEST_SUITE(actor_thread_test)

BOOST_AUTO_TEST_CASE(an_actor_with_a_thread_ends_while_its_link_does) {
  const real_job job{2};
  std::vector<node> nodes = job.join_all();
  offer<threaded_counter>(nodes[1]);
  for (int round = 0; round < 3000; ++round) {
    const counter_actor remote = spawn_on<threaded_counter>(nodes[0], 1, number(0));
    nodes[0].actor_system().spawn([remote](caf::event_based_actor* self) {
      self->link_to(remote);
      self->send_exit(remote, caf::exit_reason::normal);
    });
    stop(nodes[0], remote);
  }
  BOOST_TEST(add(nodes[0], spawn_on<threaded_counter>(nodes[0], 1, number(1)), 1) == 2);
}

BOOST_AUTO_TEST_CASE(a_handler_that_is_stuck_on_its_own_thread_holds_up_nobody) {
  std::latch gate{1};
  const real_job job{2};
  std::vector<node> nodes = job.join_all();
  offer<counter>(nodes[1]);
  const counter_actor total = spawn_on<counter>(nodes[0], 1, number(0));
  const std::array stuck{spawn<relay_at_gate>(nodes[0], gate, total),
                         spawn<relay_at_gate>(nodes[0], gate, total)};
  std::vector<future<message<Number>>> calls;
  calls.reserve(2000);
  for (int i = 0; i < 2000; ++i) {
    calls.push_back(call_async(nodes[0], stuck.at(i % 2), number(1)));
  }
  BOOST_TEST(add(nodes[0], spawn<counter>(nodes[0]), 5) == 5);
  BOOST_TEST(add(nodes[0], total, 0) == 0);
  gate.count_down();
  when_all(std::move(calls)).get();
  BOOST_TEST(add(nodes[0], total, 0) == 2000);
}

BOOST_AUTO_TEST_CASE(work_that_fills_the_pool_does_not_hold_up_a_checkpoint) {
  const scratch_folder folder;
  std::latch gate{1};
  node home = node::join();
  std::vector<future<void>> busy(100);
  std::ranges::generate(busy, [&] { return home.offload([&] { gate.wait(); }); });

  serve_parameters_async(home);
  parameter_client client{home};
  BOOST_TEST(client.begin_init());
  client.init("w", std::vector<float>{1});
  const result<std::filesystem::path> saved =
      client.finish_init_async({.checkpoints = {.folder = folder.path}})
          .then([&] { return client.save_async(); })
          .within(1min)
          .get_result();
  gate.count_down();
  BOOST_TEST(std::filesystem::exists(saved.value() / "manifest.json"));
  when_all(std::move(busy)).get();
}

BOOST_AUTO_TEST_CASE(a_node_waits_for_work_that_is_offloaded_while_it_leaves) {
  const auto has_run = std::make_shared<std::atomic<bool>>();
  {
    node home = node::join();
    home.next_loss_async().on_ready([&home, has_run](const auto& /*the node has left*/) {
      std::ignore = home.offload([has_run] {
        std::this_thread::sleep_for(100ms);
        *has_run = true;
      });
    });
  }
  BOOST_TEST(has_run->load());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
