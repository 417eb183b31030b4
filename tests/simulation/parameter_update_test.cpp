#include <troupe/kernels/arithmetic/convert.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/service.hpp>
#include <tests/support/toy_job.hpp>

namespace troupe::test {
namespace {

std::vector<float> noise(std::size_t size, std::int64_t seed) {
  std::vector<float> values(size);
  for (std::size_t i = 0; i < size; ++i) {
    values[i] = toy_target(seed, i);
  }
  return values;
}

/// The numbers are from PyTorch 2.16 in float64: AdamW for a, Nesterov's SGD for b, and clip_grad_norm_ at 2.
template <class T>
void follow_pytorch(parameter_client& client, double tolerance) {
  BOOST_TEST_REQUIRE(client.begin_init());
  client.init("a", std::vector<T>{1, -2, 0.5},
              optimizer_options{
                  .type = "adamw", .rate = 0.1, .settings = {{"weight_decay", 0.2}}, .group = "decayed"});
  client.init("b", std::vector<T>{0.25, 3},
              optimizer_options{.type = "momentum", .rate = 0.05, .settings = {{"nesterov", true}}});
  client.finish_init({.clip_norm = 2});
  T step = 0;
  for (const double norm : {1.22474487139159, 1.11803398874989, 3.70809924354783, 5.10514446416553}) {
    const std::vector<T> for_a{step + 1, -0.5, step / 4};
    const std::vector<T> for_b{0.5, -step};
    std::vector<gradient> gradients{{"b", for_b}, {"a", for_a}};
    gradients.resize(step == 1 ? 1 : 2);  // Then Adam's count of steps must stand still.
    push_options options;
    if (step == 2) {
      options.settings = {{"decayed", {{"rate", 0.3}, {"beta1", 0.5}}}};
    }
    BOOST_TEST(std::abs(client.push(gradients, options).norm.value() - norm) < 1e-13);
    ++step;
  }
  const std::vector<pulled> reached = client.pull({"a", "b"});
  std::vector<T> all = values_of<T>(reached.at(0).values);
  std::ranges::copy(reached.at(1).values.values<T>(), std::back_inserter(all));
  // NOLINTNEXTLINE(modernize-use-std-numbers): near 1/pi by chance.
  const std::array expected{0.319210665757719, -1.38354011668389, -0.0672292600184212, 0.0064972008928914,
                            3.42976854926072};
  for (std::size_t i = 0; i < expected.size(); ++i) {
    BOOST_TEST(std::abs(all.at(i) - expected[i]) < tolerance);
  }
  CHECK_THROWS("unknown group 'decay'; did you mean 'decayed'",
               client.push({}, {.settings = {{"decay", {}}}}));
  CHECK_THROWS("has no setting 'beta1'", client.push({}, {.settings = {{"", {{"beta1", 0.5}}}}}));
  CHECK_THROWS("rate", client.push({}, {.settings = {{"", {{"rate", -1}}}}}));
}

BOOST_FIXTURE_TEST_SUITE(parameter_update_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(clipping_and_groups_follow_pytorch) {
  with_service(1, 2, [](node&, parameter_client& client) { follow_pytorch<float>(client, 5e-7); });
  with_service(1, 2, [](node&, parameter_client& client) { follow_pytorch<double>(client, 1e-13); });
}

BOOST_AUTO_TEST_CASE(a_schedule_counts_pushes) {
  with_service(1, 1, [](node&, parameter_client& client) {
    BOOST_TEST_REQUIRE(client.begin_init());
    client.init("w", spread(0),
                optimizer_options{.rate = 4, .schedule = rate_schedule::linear, .warm_up = 2, .period = 4});
    client.finish_init();
    for (const float expected : {-2.0F, -6.0F, -10.0F, -13.0F, -15.0F, -16.0F, -16.0F}) {
      BOOST_TEST(level(client.push_pull({{"w", spread(1)}}, {"w"}).parameters.at(0)) == expected);
      client.push({{"w", spread(1)}}, {.id = client.last_push()});
    }
  });
}

BOOST_AUTO_TEST_CASE(clipped_updates_have_the_same_bits_on_any_number_of_shards) {
  std::vector<double> expected;
  for (const int shards : {1, 2, 3, 7}) {
    std::vector<double> seen;
    with_service(3, shards, [&](node& home, parameter_client& client) {
      const std::vector<std::string> names{"a", "b", "c"};
      const std::array<std::size_t, 3> sizes{1500, 4097, 700};
      if (client.begin_init()) {
        for (int i = 0; i < 3; ++i) {
          client.init(names[i], noise(sizes.at(i), i),
                      optimizer_options{.type = i == 1 ? "rmsprop" : "adam"});
        }
        client.init({.name = "t", .width = 5});
        client.finish_init({.clip_norm = 0.5});
      }
      const std::vector<std::uint64_t> keys{3, 9, 3, 1000U + home.rank(), 77};
      for (int step = 0; step < 3; ++step) {
        const int i = (step + home.rank()) % 3;
        const int j = (i + 1) % 3;
        const push_outcome outcome = client.push({{names[i], noise(sizes.at(i), step)},
                                                  {names[j], noise(sizes.at(j), home.rank())},
                                                  {"t", noise(25, step + home.rank()), keys}});
        if (home.rank() == 0) {
          BOOST_TEST(outcome.norm.value() > 0.5);
          seen.push_back(outcome.norm.value());
        }
      }
      std::vector<pulled> all = client.pull(names);
      all.push_back(client.pull_rows("t", keys));
      for (const pulled& parameter : home.rank() == 0 ? all : std::vector<pulled>{}) {
        std::ranges::copy(parameter.values.values<float>(), std::back_inserter(seen));
      }
    });
    expected = shards == 1 ? seen : expected;
    BOOST_TEST(same_bits(seen, expected));
  }
}

BOOST_AUTO_TEST_CASE(every_element_type_is_kept_and_updated_as_itself) {
  with_service(2, 3, [](node&, parameter_client& client) {
    const auto filled = [](element_type type, auto value) {
      return visit(type, [&]<class T>(T) {
        return array{std::vector<T>(spread_size, convert<T>(value))}.reshaped({100, 31});
      });
    };
    // Neither float32 nor float64 could hold the 64-bit ones.
    const auto first = [&](element_type type) {
      return is_float(type) ? filled(type, 8) : filled(type, std::uint64_t{0x7FFF'FFFF'FFFF'FFFF});
    };
    std::vector<element_type> types(detail::element_type_count);
    std::ranges::generate(types, [next = 0]() mutable { return static_cast<element_type>(next++); });
    if (client.begin_init()) {
      for (const element_type type : types) {
        client.init(std::string{to_string(type)}, first(type),
                    is_float(type) ? std::optional{optimizer_options{.rate = 1}} : std::nullopt);
      }
      client.finish_init({.clip_norm = 1e9});
    }
    for (const element_type type : types) {
      const std::string name{to_string(type)};
      const pulled after = client.push_pull({{name, filled(type, 3)}}, {name}).parameters.at(0);
      BOOST_TEST(after.values.shape() == (extents{100, 31}));
      BOOST_TEST(same_bits(after.values, is_float(type) ? filled(type, 5)
                                                        : filled(type, std::uint64_t{0x8000'0000'0000'0005})),
                 name);
    }
  });
}

BOOST_AUTO_TEST_CASE(steps_too_small_for_16_bits_add_up_in_the_master_weights) {
  with_service(1, 1, [](node&, parameter_client& client) {
    const std::vector one{bfloat16::from(1)};
    BOOST_TEST_REQUIRE(client.begin_init());
    client.init("w", one, optimizer_options{.rate = 0x1p-12});
    client.finish_init();
    BOOST_TEST(same_bits(client.push_pull({{"w", one}}, {"w"}).parameters.at(0).values, one));
    for (int step = 1; step < 32; ++step) {
      client.push({{"w", one}});
    }
    BOOST_TEST(same_bits(client.pull({"w"}).at(0).values, std::vector{bfloat16::from(1 - 0x1p-7F)}));
  });
}

BOOST_AUTO_TEST_CASE(a_wrong_name_type_or_size_refuses_the_whole_call) {
  with_service(1, 3, [](node&, parameter_client& client) {
    init_plain(client);
    const std::vector ones = spread(1);
    CHECK_THROWS("unknown parameter 'x'", client.push({{"w", ones}, {"x", ones}}));
    CHECK_THROWS("unknown parameter 'x'", client.push_pull({{"w", ones}}, {"x"}));
    CHECK_THROWS("'v' is float64[3100], and the parameter is float32[3100]",
                 client.push({{"w", ones}, {"v", std::vector<double>(spread_size)}}));
    CHECK_THROWS("'v' is float32[2]", client.push({{"w", ones}, {"v", std::vector<float>(2)}}));
    CHECK_THROWS("two gradients for 'w'", client.push({{"w", ones}, {"w", ones}}));
    CHECK_THROWS("the weight of a push is -1", client.push({{"w", ones}}, {.weight = -1}));
    BOOST_TEST(client.last_push() == 0);
    for (const pulled& parameter : client.pull({"w", "v", "w"})) {
      BOOST_TEST((level(parameter) == 0 && parameter.version == 0));
    }
  });
}

BOOST_AUTO_TEST_CASE(empty_lists_and_empty_parameters_are_valid) {
  for (const bool has_any : {false, true}) {
    with_service(1, 2, [&](node&, parameter_client& client) {
      const std::vector<float> nothing;
      BOOST_TEST_REQUIRE(client.begin_init());
      if (has_any) {
        client.init("empty", nothing);
      }
      client.finish_init({.clip_norm = 1});
      BOOST_TEST(client.push({}).norm.value() == 0);
      BOOST_TEST(client.pull({}).empty());
      if (has_any) {
        const pulled after = client.push_pull({{"empty", nothing}}, {"empty"}).parameters.at(0);
        BOOST_TEST((after.values.size() == 0 && after.version == 1));
      }
    });
  }
}

BOOST_AUTO_TEST_CASE(a_call_is_one_message_to_each_shard) {
  testing::cluster{{.nodes = 3}}.run([](node& home) {
    int messages = 0;
    serve_parameters_async(home);
    std::optional<parameter_client> client;
    std::vector<std::string> names;
    std::vector<gradient> gradients;
    const std::vector<float> values(40, 1);
    if (home.rank() == 0 && client.emplace(home, client_options{.trainers = 1}).begin_init()) {
      for (int i = 0; i < 100; ++i) {
        client->init(names.emplace_back(std::to_string(i)), values);
      }
      for (int i = 0; i < 100; i += 2) {
        gradients.push_back({names[i], values});
      }
      client->finish_init({.copies = 1});
      std::ignore = client->pull({});
    }
    home.barrier();
    node_access(home)->loop()->observer = [&](const delivery& seen) {
      messages += seen.receiver.starts_with("shard") ? 1 : 0;
    };
    home.barrier();
    if (client) {
      BOOST_TEST(client->push_pull(gradients, names).parameters.size() == 100U);
    }
    home.barrier();
    node_access(home)->loop()->observer = nullptr;
    BOOST_TEST(messages == 1);
    home.barrier();
  });
}

BOOST_AUTO_TEST_CASE(a_gradient_that_is_not_finite_changes_no_weight_or_moment_unless_ignored) {
  const auto weights_after = [](non_finite policy, std::optional<double> clip_norm, bool poisoned) {
    std::vector<float> weights;
    with_service(2, 3, [&](node& home, parameter_client& client) {
      if (client.begin_init()) {
        client.init("v", spread(0), optimizer_options{.type = "adam"});
        client.init("w", spread(0), optimizer_options{.type = "adam"});
        client.finish_init({.clip_norm = clip_norm, .non_finite = policy});
      }
      std::vector bad = spread(7);
      bad.back() = home.rank() == 1 ? NAN : 1;
      const auto push = [&] { return client.push({{"v", spread(7)}, {"w", bad}}); };
      if (poisoned && policy == non_finite::error) {
        CHECK_THROWS("trainer 1 pushed a gradient of 'w' that is not finite (nan)", push());
      } else if (poisoned) {
        BOOST_TEST(push().skipped == (policy == non_finite::skip));
      }
      client.push({{"v", noise(spread_size, 1)}, {"w", noise(spread_size, 2)}});
      for (const pulled& parameter : client.pull({"v", "w"})) {
        std::ranges::copy(parameter.values.values<float>().first(spread_size * home.rank()),
                          std::back_inserter(weights));
      }
    });
    return weights;
  };
  for (const std::optional<double> clip_norm : {std::optional<double>{}, std::optional{1.0}}) {
    const std::vector clean = weights_after(non_finite::error, clip_norm, false);
    BOOST_TEST(same_bits(weights_after(non_finite::error, clip_norm, true), clean));
    BOOST_TEST(same_bits(weights_after(non_finite::skip, clip_norm, true), clean));
    BOOST_TEST(std::isnan(weights_after(non_finite::ignore, clip_norm, true).back()));
  }
}

BOOST_AUTO_TEST_CASE(a_divisor_that_float32_cannot_hold_is_an_error) {
  with_service(1, 1, [](node&, parameter_client& client) {
    init_plain(client, {.clip_norm = 1});
    CHECK_THROWS("must be 0 or from 1e-30", client.push({{"w", spread(0)}}, {.weight = 1e-50}));
    CHECK_THROWS("its norm is not", client.push({{"w", spread(1e37F)}}));
    BOOST_TEST(client.pull({"w"}).at(0).version == 0);
  });
}

BOOST_AUTO_TEST_CASE(with_a_norm_a_sum_that_overflows_is_caught_too) {
  with_service(2, 2, [](node&, parameter_client& client) {
    init_plain(client, {.clip_norm = 1, .non_finite = non_finite::skip});
    const round_trip made = client.push_pull({{"w", spread(3e38F)}}, {"w"});
    BOOST_TEST(made.outcome.skipped);
    BOOST_TEST(level(made.parameters.at(0)) == 0);
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
