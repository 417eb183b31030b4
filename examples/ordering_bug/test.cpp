// A unit test in which the kit finds an ordering bug. The first case fails, on purpose, and prints its seed:
//
//     build/bin/ordering_bug
//     TROUPE_SEED=N build/bin/ordering_bug --run_test=announcing_too_early

#include <troupe/runtime/directory.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <ordering_bug/messages.pb.h>

namespace store {
namespace {

using troupe::message;
using store_actor = troupe::actor<troupe::takes<Put>, troupe::takes<Get, Value>>;

struct store_state {
  using interface = store_actor;
  static constexpr const char* name = "store";

  explicit store_state(troupe::actor_context& /*self*/) {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Put>& put) { held.body.set_value(put.body.value()); },
            [this](const message<Get>&) { return held; }};
  }

  message<Value> held;
};

/// Rank 0 has the store. Rank 1 writes, and lets the others know through a barrier. Rank 2 then reads.
void write_then_read(troupe::node& node, bool wait_for_the_write) {
  if (node.rank() == 0) {
    troupe::give_name(node, troupe::spawn<store_state>(node), "store");
  }
  const auto store = troupe::find<store_actor>(node, "store");
  BOOST_TEST(troupe::call(node, store, message<Get>{}).body.value() == 0);
  node.barrier();

  if (node.rank() == 1) {
    message<Put> put;
    put.body.set_value(42);
    troupe::future<void> written = troupe::call_async(node, store, put);
    if (wait_for_the_write) {  // Without this the barrier may overtake the write, for it takes other links.
      written.get();
    }
  }
  node.barrier();
  if (node.rank() == 2) {
    BOOST_TEST(troupe::call(node, store, message<Get>{}).body.value() == 42);
  }
  node.barrier();
}

BOOST_FIXTURE_TEST_CASE(announcing_too_early, troupe::testing::boost_fixture) {
  explore({.nodes = 3}, 1000, [](troupe::testing::cluster& cluster) {
    cluster.run([](troupe::node& node) { write_then_read(node, false); });
  });
}

BOOST_FIXTURE_TEST_CASE(waiting_for_the_write, troupe::testing::boost_fixture) {
  explore({.nodes = 3}, 200, [](troupe::testing::cluster& cluster) {
    cluster.run([](troupe::node& node) { write_then_read(node, true); });
  });
}

}  // namespace
}  // namespace store

int main(int argc, char** argv) {
  return boost::unit_test::unit_test_main([] { return true; }, argc, argv);
}
