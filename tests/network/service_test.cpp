#include <troupe/actors/parameters/parameter_client.hpp>
#include <troupe/runtime/links/link_table.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/real_job.hpp>
#include <tests/support/scratch_folder.hpp>
#include <tests/support/toy_job.hpp>

#include <numeric>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

constexpr const char* shared_secret = "a test's secret";

node start_server(lane_choice lane = lane_choice::automatic) {
  node server = node::join({.lane = lane, .listen = "127.0.0.1:0", .token = shared_secret});
  serve_parameters_async(server);
  return server;
}

BOOST_AUTO_TEST_SUITE(service_test)

BOOST_AUTO_TEST_CASE(large_and_strided_parameters_cross_every_lane_and_results_can_be_kept) {
  for (const lane_choice lane : {lane_choice::shm, lane_choice::tcp}) {
    for (const std::size_t shards : {1, 2}) {
      const std::array servers{start_server(lane), start_server(lane)};
      std::vector addresses{servers[0].address(), servers[1].address()};
      addresses.resize(shards);
      node home = node::join({.token = shared_secret});
      parameter_client client{home, {.addresses = addresses}};
      std::vector<float> counting(700'001);
      std::iota(counting.begin(), counting.end(), 0.0F);
      const array_view every_other{counting.data(), {element_type::float32, {300'000}}, {.strides = {8}}};
      BOOST_TEST_REQUIRE(client.begin_init());
      client.init("large", counting, optimizer_options{.rate = 1});
      client.init("strided", every_other, optimizer_options{.rate = 1});
      client.finish_init();

      std::vector<round_trip> kept(12);  // More than there are buffers to reuse.
      std::ranges::generate(kept, [&] {
        return client.push_pull({{"large", counting}, {"strided", every_other}}, {"large", "strided"});
      });
      for (std::size_t step = 0; step < kept.size(); ++step) {
        const float factor = -static_cast<float>(step);
        const auto is_scaled = [factor](float value, float first) { return value == factor * first; };
        BOOST_TEST(std::ranges::equal(kept[step].parameters[0].values.values<float>(), counting, is_scaled));
        BOOST_TEST(std::ranges::equal(kept[step].parameters[1].values.values<float>(),
                                      values_of<float>(every_other), is_scaled));
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(huge_gradients_and_many_rows_are_lent_in_shared_memory) {
  for (const std::size_t shards : {1, 2}) {
    const std::array servers{start_server(lane_choice::shm), start_server(lane_choice::shm)};
    std::vector addresses{servers[0].address(), servers[1].address()};
    addresses.resize(shards);
    node home = node::join({.token = shared_secret});
    parameter_client client{home, {.addresses = addresses}};
    const array own =
        client.allocate({element_type::float32, {9'000'003}});  // Past the size for streaming stores.
    const std::span counting = own.writable().values<float>();
    std::iota(counting.begin(), counting.end(), 0.0F);
    std::vector<std::uint64_t> keys(30'000);
    std::iota(keys.rbegin(), keys.rend(), 0);
    BOOST_TEST_REQUIRE(client.begin_init());
    client.init("w", own, optimizer_options{.rate = 0.5});
    client.init({.name = "t", .width = 3, .bound = 0, .optimizer = optimizer_options{.rate = 1}});
    client.finish_init();

    const std::vector<gradient> gradients{{"w", own}, {"t", counting.first(keys.size() * 3), keys}};
    const array half = client.push_pull(gradients, {"w"}).parameters.at(0).values;
    const array once = client.pull_rows("t", keys).values;
    const array none = client.push_pull_async(gradients, {"w"}).get().parameters.at(0).values;  // It copies.
    const array twice = client.pull_rows("t", keys).values;
    for (const auto& [pulled, factor] :
         {std::pair{half, 0.5F}, {none, 0.0F}, {once, -1.0F}, {twice, -2.0F}}) {
      BOOST_TEST(std::ranges::equal(pulled.values<float>(), counting.first(pulled.size()), {}, {},
                                    [by = factor](float value) { return value * by; }));
    }
  }
}

BOOST_AUTO_TEST_CASE(a_push_that_times_out_lets_go_of_the_callers_memory) {
  const node server = start_server(lane_choice::tcp);
  node home = node::join({.timeout = 3s, .token = shared_secret});
  parameter_client client{home, {.addresses = {server.address()}}};
  std::vector<float> values(std::size_t{8} << 20, 0);  // More than the sockets hold.
  BOOST_TEST_REQUIRE(client.begin_init());
  client.init("w", values, optimizer_options{.rate = 1});
  client.finish_init_async().within(10min).get();
  std::ranges::fill(values, 1.0F);
  {
    const node_lock frozen{server};
    CHECK_THROWS("no answer within 3 s",
                 std::async(std::launch::async, [&] { client.push({{"w", values}}); }).get());
    std::ranges::fill(values, 100.0F);
  }
  const array after = client.pull_async({"w"}).within(10min).get().at(0).values;
  BOOST_TEST(std::ranges::count(after.values<float>(), -1.0F) == std::ssize(values));
}

BOOST_AUTO_TEST_CASE(a_job_serves_outsiders_who_have_its_secret_and_does_not_count_them) {
  const real_job job{2};
  std::vector<node> members = job.join_all();
  std::ranges::for_each(members, serve_parameters_async);
  const std::vector addresses{members[0].address(), members[1].address()};
  parameter_client inside{members[0], {.addresses = addresses, .trainers = 1}};
  BOOST_TEST_REQUIRE(inside.begin_init());
  inside.init("w", std::vector<float>(5000, 2));
  inside.finish_init();
  future<loss> lost = members[0].next_loss_async();
  {
    node outside = node::join({.token = shared_secret});
    for (int i = 0; i < 2; ++i) {
      parameter_client guest{outside, {.addresses = addresses, .pull_only = true}};
      BOOST_TEST(same_bits(guest.pull({"w"}).at(0).values, std::vector<float>(5000, 2)));
    }
    BOOST_TEST(members[0].members() == (std::vector{0, 1}));
  }
  node stranger = node::join({.token = "another"});
  CHECK_THROWS("secret", parameter_client(stranger, {.addresses = addresses}));
  inside.push({});
  BOOST_TEST(!lost.ready());
}

BOOST_AUTO_TEST_CASE(a_node_whose_link_to_a_service_was_reset_can_connect_again) {
  for (const lane_choice lane : {lane_choice::shm, lane_choice::tcp}) {
    const node server = start_server(lane);
    node home = node::join({.token = shared_secret});
    const client_options options{.addresses = {server.address()}};
    std::optional<parameter_client> client{std::in_place, home, options};
    BOOST_TEST_REQUIRE(client->begin_init());
    client->init("w", std::vector<float>{1, 2, 3});
    client->finish_init({.consistency = consistency::async()});
    for (const node* end : {&std::as_const(home), &server}) {
      node_access(*end)->links().guest_links().begin()->second->close({error{errc::lost_peer, "reset"}});
      BOOST_TEST((client->pull_async({"w"}).get_result().failure().code() == errc::lost_peer));
      client.emplace(home, options);
      BOOST_TEST(values_of<float>(client->pull({"w"}).at(0).values) == (std::vector<float>{1, 2, 3}));
    }
  }
}

BOOST_AUTO_TEST_CASE(two_runs_of_one_process_cannot_write_one_folder) {
  const scratch_folder folder;
  const training_options options{.samples = 4, .batch = 2, .checkpoints = {.folder = folder.path}};
  node other = node::join();
  {
    node home = node::join();
    const training first = start_toy(home, options);
    CHECK_THROWS("another job is writing checkpoints to", start_toy(other, options));
  }
  train_toy(other, options);
  BOOST_TEST(std::filesystem::exists(folder.path / "step-000000000002"));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
