#include <troupe/actors/collectives/group.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>

#include <chrono>
#include <climits>
#include <set>
#include <vector>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

BOOST_FIXTURE_TEST_SUITE(tagged_transfer_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(tags_match_in_any_order) {
  explore({.nodes = 2}, 10, [](cluster& job) {
    job.run([](node& home) {
      group world{home};
      if (world.rank() == 0) {
        std::vector<future<void>> sent;
        for (const int tag : {0, 7, INT_MAX}) {
          sent.push_back(world.send_async(std::vector<int>(100'000, tag), 1, tag));
        }
        when_all(std::move(sent)).get();
        CHECK_THROWS("cannot be negative", world.send(std::vector{1}, 1, -1));
        return;
      }
      for (const int tag : {INT_MAX, 0, 7}) {
        std::vector<int> values(100'000, -1);
        world.receive(values, 0, tag);
        BOOST_TEST(std::ranges::count(values, tag) == 100'000);
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(a_receive_from_any_takes_each_send_of_its_tag_once_and_in_order) {
  explore({.nodes = 4}, 40, [](cluster& job) {
    job.run([&](node& home) {
      group world{home};
      home.sleep((job.seed() >> static_cast<unsigned>(home.rank())) % 2 * 1ms);
      if (world.rank() > 0) {
        future<void> other = world.send_async(std::vector{-1}, 0, 6);
        for (int count = 0; count < 3; ++count) {
          world.send(std::vector{(10 * world.rank()) + count}, 0, 5);
        }
        other.get();
        return;
      }
      std::vector<int> counts(4);
      std::vector<int> value(1);
      for (int turn = 0; turn < 9; ++turn) {
        const int sender = world.receive_any(value, 5);
        BOOST_TEST(value[0] == (10 * sender) + counts.at(sender)++);
      }
      std::vector<future<int>> open;
      open.reserve(3);
      for (int turn = 0; turn < 3; ++turn) {
        open.push_back(world.receive_any_async(std::vector<int>(1), 6));
      }
      const std::vector<int> senders = when_all(std::move(open)).get();
      BOOST_TEST((std::set(senders.begin(), senders.end()) == std::set{1, 2, 3}));
    });
  });
}

BOOST_AUTO_TEST_CASE(a_receive_from_any_ends_at_the_timeout_or_with_a_loss) {
  cluster job{{.nodes = 2}};
  job.at(1500ms, [&] { job.crash(1); });
  job.run([](node& home) {
    group world{home, {.timeout = 1s}};
    std::vector<int> value(1);
    if (world.rank() == 0) {
      CHECK_THROWS("no rank has sent anything with tag 3 within 1 s", world.receive_any(value, 3));
      CHECK_THROWS("was lost", world.receive_any(value, 3));
    }
    home.sleep(2s);
  });
}

BOOST_AUTO_TEST_CASE(a_receive_from_any_ends_when_all_others_have_left) {
  cluster{{.nodes = 3}}.run([](node& home) {
    group world{home};
    std::vector<int> value(1);
    home.sleep(home.rank() * 1s);
    for (int turn = 0; turn < 2 && world.rank() == 0; ++turn) {
      CHECK_THROWS("rank 2", world.receive_any(value));
    }
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
