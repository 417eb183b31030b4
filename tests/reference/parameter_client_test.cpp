#include <troupe/actors/parameters/parameter_client.hpp>

#include <tests/support/checks.hpp>

#include <set>

namespace troupe::test {
namespace {

BOOST_AUTO_TEST_SUITE(parameter_client_test)

BOOST_AUTO_TEST_CASE(a_hundred_parameters_on_ten_shards) {
  const std::string secret = "a test's secret";
  std::vector<node> servers;
  std::vector<std::string> addresses;
  for (int i = 0; i < 10; ++i) {
    node& server = servers.emplace_back(node::join({.listen = "127.0.0.1:0", .token = secret}));
    serve_parameters_async(server);
    addresses.push_back(server.address());
  }
  BOOST_TEST(std::set(addresses.begin(), addresses.end()).size() == 10U);

  node home = node::join({.token = secret});
  parameter_client client{home, {.addresses = addresses, .selector = [] { return true; }}};
  BOOST_TEST_REQUIRE(client.begin_init());

  std::vector<std::string> names;
  std::vector<std::vector<float>> values;
  for (int i = 0; i < 100; ++i) {
    names.push_back("p_" + std::to_string(i));
    values.emplace_back((i + 1) * std::size_t{100} / sizeof(float), static_cast<float>(i));
    client.init(names.back(), values.back());
  }
  client.finish_init();

  std::vector<gradient> gradients(50);
  for (int i = 0; i < 50; ++i) {
    gradients[i] = {names[i], values[i]};
  }
  client.push(gradients);

  std::ranges::reverse(names);
  const std::vector<pulled> parameters = client.pull(names);
  BOOST_TEST_REQUIRE(parameters.size() == 100U);
  for (int i = 0; i < 100; ++i) {
    const auto first = static_cast<float>(i);
    const std::vector expected(values[i].size(), i < 50 ? first - (0.01F * first) : first);
    BOOST_TEST(same_bits(parameters[99 - i].values, expected));
    BOOST_TEST(parameters[99 - i].version == (i < 50 ? 1 : 0));
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
