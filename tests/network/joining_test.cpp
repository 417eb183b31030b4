#include <troupe/runtime/os/descriptor.hpp>

#include <netinet/in.h>
#include <sys/socket.h>
#include <tests/support/checks.hpp>
#include <tests/support/real_job.hpp>

namespace troupe::test {
namespace {

node join(const job_settings& job) {
  return node_core::start(make_os_environment(), job);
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
  CHECK_THROWS("check that TROUPE_TOKEN is the job's secret", join(stranger));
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

BOOST_AUTO_TEST_CASE(half_a_set_of_variables_is_an_error_and_not_a_job_of_one) {
  const auto read = [](const std::map<std::string, const char*>& variables) {
    return job_settings::from_variables(
        [&](const char* name) { return variables.contains(name) ? variables.at(name) : nullptr; });
  };
  BOOST_TEST(read({}).size == 1);
  CHECK_THROWS("TROUPE_ADDRESS is not set", read({{"TROUPE_RANK", "0"}}));
  CHECK_THROWS(
      "TROUPE_RANK is '1x'",
      read({{"TROUPE_RANK", "1x"}, {"TROUPE_ADDRESS", "a:1"}, {"TROUPE_TOKEN", "t"}, {"TROUPE_SIZE", "2"}}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
