#include <troupe/actors/parameters/placement/piece_map.hpp>
#include <troupe/actors/parameters/placement/placement.hpp>

#include <tests/support/checks.hpp>

#include <map>
#include <numeric>
#include <set>

namespace troupe::test {
namespace {

std::vector<candidate> on_hosts(int nodes, int hosts) {
  std::vector<candidate> all;
  all.reserve(nodes);
  for (int node = 0; node < nodes; ++node) {
    all.push_back({static_cast<std::uint64_t>(node + 1), std::to_string(node % hosts)});
  }
  return all;
}

std::map<std::uint64_t, int> loads_in(const placement& holders) {
  std::map<std::uint64_t, int> loads;
  for (const std::vector<std::uint64_t>& nodes : holders) {
    std::ranges::for_each(nodes, [&](std::uint64_t node) { ++loads[node]; });
  }
  return loads;
}

int copies_made(const placement& before, const placement& after) {
  int count = 0;
  for (std::size_t piece = 0; piece < after.size(); ++piece) {
    std::ranges::for_each(after[piece], [&](std::uint64_t node) {
      count += std::ranges::count(before[piece], node) == 0 ? 1 : 0;
    });
  }
  return count;
}

BOOST_AUTO_TEST_SUITE(placement_test)

BOOST_AUTO_TEST_CASE(holders_are_on_different_hosts_and_a_placement_is_stable) {
  CHECK_PROPERTY([] {
    const int nodes = *rc::gen::inRange(1, 10);
    const int hosts = *rc::gen::inRange(1, nodes + 1);
    const int copies = *rc::gen::inRange(1, 4);
    const int pieces = *rc::gen::inRange(1, 60);
    const std::vector<candidate> all = on_hosts(nodes, hosts);
    const placement first = place(placement(pieces), pieces, all, copies);
    for (const std::vector<std::uint64_t>& holders : first) {
      std::set<std::string> used;
      std::ranges::for_each(holders, [&](std::uint64_t node) { used.insert(all[node - 1].host); });
      RC_ASSERT(std::ssize(std::set(holders.begin(), holders.end())) == std::min(copies, nodes));
      RC_ASSERT(std::ssize(used) == std::min(copies, hosts));
    }
    RC_ASSERT(copies_made(first, place(first, pieces, all, copies)) == 0);
  });
}

BOOST_AUTO_TEST_CASE(a_join_or_a_loss_copies_only_what_it_must) {
  CHECK_PROPERTY([] {
    const int nodes = *rc::gen::inRange(3, 9);
    const int pieces = *rc::gen::inRange(20, 200);
    const std::vector<candidate> more = on_hosts(nodes + 1, nodes + 1);
    const placement before = place(placement(pieces), pieces, std::span{more}.first(nodes), 2);
    const placement joined = place(before, pieces, more, 2);
    RC_ASSERT(copies_made(before, joined) == loads_in(joined).at(nodes + 1));
    const placement lost = place(joined, pieces, std::span{more}.subspan(1), 2);
    RC_ASSERT(copies_made(joined, lost) <= loads_in(joined).at(1) + nodes);
    for (const placement* even : {&joined, &lost}) {
      const std::map<std::uint64_t, int> loads = loads_in(*even);
      for (const auto& [node, load] : loads) {
        RC_ASSERT(std::abs((load * std::ssize(loads)) - (std::int64_t{2} * pieces)) < std::ssize(loads));
      }
    }
  });
}

BOOST_AUTO_TEST_CASE(a_trainer_stands_in_only_for_a_replica_that_has_no_other_host) {
  const auto holders_with = [](const std::string& second_host) {
    return place(placement(1), 1, std::vector<candidate>{{1, "b", true}, {2, "a"}, {3, second_host}}, 2)
        .front();
  };
  BOOST_TEST(holders_with("c") == (std::vector<std::uint64_t>{2, 3}));
  BOOST_TEST(holders_with("a") == (std::vector<std::uint64_t>{2, 1}));
}

BOOST_AUTO_TEST_CASE(a_slow_node_holds_a_piece_only_where_no_other_host_can) {
  for (const int nodes : {2, 3, 5}) {
    std::vector<candidate> all = on_hosts(nodes, nodes);
    const placement even = place(placement(20), 20, all, 2);
    all[1].is_slow = true;
    const placement spared = place(even, 20, all, 2);
    BOOST_TEST(loads_in(spared)[2] == (nodes == 2 ? 20 : 0));
    BOOST_TEST(std::ranges::count(spared, 2U, [](const auto& holders) { return holders.front(); }) == 0);
    BOOST_TEST((place(spared, 20, all, 2) == spared));
    all[1].is_slow = false;
    BOOST_TEST(loads_in(place(spared, 20, all, 2))[2] >= 40 / nodes);
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
