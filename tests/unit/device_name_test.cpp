#include <troupe/kernels/device_registry.hpp>
#include <troupe/kernels/device_set.hpp>

#include <tests/support/checks.hpp>

#include <algorithm>

namespace troupe::test {
namespace {

/// From so few values that two names often agree.
device_name random_name() {
  const auto word = [] {
    return *rc::gen::arbitrary<bool>() ? std::optional{*rc::gen::element<std::string>("a", "Tpu_2")}
                                       : std::nullopt;
  };
  const auto count = [] {
    return *rc::gen::arbitrary<bool>() ? std::optional{*rc::gen::element(0, 2147483647)} : std::nullopt;
  };
  return {word(), count(), count(), word(), count()};
}

std::string canonical(std::string_view text) {
  return to_string(device_name::parse(text));
}

BOOST_AUTO_TEST_SUITE(device_name_test)

BOOST_AUTO_TEST_CASE(a_name_parses_back_with_its_parts_in_any_order) {
  CHECK_PROPERTY([](unsigned seed) {
    const device_name name = random_name();
    RC_ASSERT(device_name::parse(to_string(name)) == name);
    std::array parts{to_string({.job = name.job}), to_string({.replica = name.replica}),
                     to_string({.task = name.task}), to_string({.type = name.type, .id = name.id})};
    std::shuffle(parts.begin(), parts.end(), std::mt19937{seed});
    RC_ASSERT(device_name::parse(parts[0] + parts[1] + parts[2] + parts[3]) == name);
  });
}

BOOST_AUTO_TEST_CASE(a_merged_name_matches_what_both_match) {
  CHECK_PROPERTY([] {
    const device_name left = random_name();
    const device_name right = random_name();
    const device_name other = random_name();
    if (thrown_by([&] { std::ignore = left.merged_with(right); }).find("disagree") != std::string::npos) {
      RC_ASSERT(!(left.matches(other) && right.matches(other)));
      return;
    }
    const device_name both = left.merged_with(right);
    RC_ASSERT(both == right.merged_with(left));
    RC_ASSERT((left.matches(both) && right.matches(both)));
    RC_ASSERT(both.matches(other) == (left.matches(other) && right.matches(other)));
  });
}

BOOST_AUTO_TEST_CASE(short_forms_and_wildcards) {
  BOOST_TEST(canonical("/cpu:0") == "/device:CPU:0");
  BOOST_TEST(canonical("/gpu:0") == "/device:GPU:0");
  BOOST_TEST(canonical("cpu") == "/device:CPU:*");
  BOOST_TEST(canonical("gpu:1") == "/device:GPU:1");
  BOOST_TEST(canonical("cuda:1") == "/device:GPU:1");
  BOOST_TEST(canonical("/device:gpu:1") == "/device:gpu:1");
  BOOST_TEST(canonical("/job:*/replica:*/task:3/device:*:*") == "/task:3");
}

BOOST_AUTO_TEST_CASE(bad_names_are_refused) {
  CHECK_THROWS("task is repeated", canonical("/task:*/task:1"));
  CHECK_THROWS("device is repeated", canonical("/cpu:0/device:GPU:0"));
  CHECK_THROWS("overflows", canonical("/task:2147483648"));
  CHECK_THROWS("not a number", canonical("/task:-1"));
  CHECK_THROWS("not a word", canonical("/job:1a"));
  CHECK_THROWS("'tpu:0' is not one of", canonical("tpu:0"));
  CHECK_THROWS("disagree on the device type",
               device_name::parse("cpu").merged_with(device_name::parse("gpu")));
}

BOOST_AUTO_TEST_CASE(registering_a_type_again_goes_by_priority) {
  const auto making = [](std::size_t count) {
    return [count](const device_resources&) { return std::vector<std::unique_ptr<device_backend>>(count); };
  };
  BOOST_TEST(device_registry::built_in().priority("CPU") == 60);
  BOOST_TEST(device_registry::built_in().priority("GPU") == 210);
  device_registry registry;
  registry.add("GPU", making(1));
  BOOST_TEST(registry.priority("GPU") == 210);
  registry.add("GPU", making(2), 209);
  BOOST_TEST(registry.factory("GPU")({}).size() == 1U);
  registry.add("GPU", making(3), 211);
  BOOST_TEST(registry.factory("GPU")({}).size() == 3U);
  CHECK_THROWS("same priority", registry.add("GPU", making(4), 211));
}

BOOST_AUTO_TEST_CASE(placement_takes_the_best_device_with_the_kernel) {
  const auto on = [](const std::string& device) {
    return device_name::parse("/job:a/replica:0/task:0/device:" + device);
  };
  device_set set;
  set.add({.name = on("b:0"), .priority = 50, .kernels = {"scale", "cast"}});
  set.add({.name = on("a:0"), .priority = 50, .kernels = {"scale"}});
  set.add({.name = on("z:0"), .priority = 70});
  BOOST_TEST(set.types() == (std::vector<std::string>{"z", "a", "b"}));
  BOOST_CHECK(set.place({}).name == on("z:0"));
  BOOST_CHECK(set.place({}, {"scale"}).name == on("a:0"));
  BOOST_CHECK(set.place({}, {"scale", "cast"}).name == on("b:0"));
  BOOST_TEST(set.matching({.id = 0}).size() == 3U);
  CHECK_THROWS("present: " + to_string(on("z:0")), set.place(device_name::parse("gpu")));
  CHECK_THROWS("(no kernel for cast)", set.place({.type = "a"}, {"cast"}));
  CHECK_THROWS("duplicate device", set.add({.name = on("a:0")}));
  CHECK_THROWS("not a full device name", set.add({.name = device_name::parse("cpu")}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
