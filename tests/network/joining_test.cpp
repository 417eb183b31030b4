#include <troupe/assembly/start_node.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/os/descriptor.hpp>

#include <netinet/in.h>
#include <sys/socket.h>
#include <tests/support/checks.hpp>
#include <tests/support/real_job.hpp>

namespace troupe::test {
namespace {

node join(const job_settings& job) {
  return start_node(make_os_environment(), job);
}

/// Sends `bytes` to the test's own head, and gives all that it answers before it hangs up.
std::string exchange_with(const std::string& address, const std::string& bytes) {
  const descriptor connection{checked(socket(AF_INET, SOCK_STREAM, 0), "socket")};
  const auto port = static_cast<std::uint16_t>(std::stoi(address.substr(address.find(':') + 1)));
  const sockaddr_in peer{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  checked(connect(connection.get(), reinterpret_cast<const sockaddr*>(&peer), sizeof peer), "connect");
  checked(::send(connection.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), "send");
  std::string answer;
  for (char byte = 0; read(connection.get(), &byte, 1) == 1;) {
    answer += byte;
  }
  return answer;
}

BOOST_AUTO_TEST_SUITE(joining_test)

BOOST_AUTO_TEST_CASE(only_the_secret_lets_a_node_in) {
  const real_job job{1};
  job_settings stranger = job.settings_for(0);
  stranger.secret += "?";
  CHECK_THROWS("check that both ends have the same secret", join(stranger));
  BOOST_TEST(join(job.settings_for(0)).size() == 1);
}

BOOST_AUTO_TEST_CASE(a_stranger_gets_a_greeting_and_nothing_else) {
  const real_job job{1};
  constexpr std::size_t greeting_size = 48;
  const std::string address = job.settings_for(0).address;
  BOOST_TEST(exchange_with(address, std::string(greeting_size, 'x')).size() == greeting_size);
  BOOST_TEST(exchange_with(address, "TROUPE\x01" + std::string(73, '\0')).size() == greeting_size);
  BOOST_TEST(join(job.settings_for(0)).size() == 1);
}

BOOST_AUTO_TEST_CASE(a_duplicate_rank_or_another_size_is_refused) {
  const real_job job{2};
  const std::vector<node> nodes = job.join_all();
  CHECK_THROWS("duplicate rank: rank 1", join(job.settings_for(1)));
  job_settings larger = job.settings_for(2);
  larger.size = 3;
  CHECK_THROWS("rank 2 of 3 cannot join a job of 2", join(larger));
  BOOST_TEST(nodes[0].members() == (std::vector{0, 1}));
}

BOOST_AUTO_TEST_CASE(a_member_of_another_job_is_refused_though_it_has_the_secret) {
  const node head = join({.address = "127.0.0.1:0", .secret = "s", .rank = launcher_rank, .id = "ours"});
  job_settings member{.address = head.address(), .secret = "s", .head = false, .id = "theirs"};
  CHECK_THROWS("belongs to the job 'ours', and this process to 'theirs'", join(member));
  member.id = "ours";
  BOOST_TEST(join(member).size() == 1);
}

BOOST_AUTO_TEST_CASE(a_dropped_node_is_told_why) {
  const real_job job{2};
  std::vector<node> nodes = job.join_all();
  node_access(nodes[0])->links().ban(nodes[1].id(), {errc::lost_peer, "a test's whim"});
  // Either may be reported first. The one that stays hears of the loss, and the other has an error.
  const result<loss> first = nodes[0].next_loss_async().get_result();
  const result<loss> second = nodes[1].next_loss_async().get_result();
  BOOST_TEST_REQUIRE(static_cast<bool>(first) != static_cast<bool>(second));
  CHECK_CONTAINS((first ? second : first).failure().what(), "the job has dropped this node: ");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
