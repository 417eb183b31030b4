#include <troupe/kernels/device_registry.hpp>
#include <troupe/kernels/device_set.hpp>

#include <tests/support/checks.hpp>

namespace troupe::test {
namespace {

BOOST_AUTO_TEST_SUITE(device_set_test)

BOOST_AUTO_TEST_CASE(types_are_listed_by_priority) {
  const device_factory none = [](const device_resources&) {
    return std::vector<std::unique_ptr<device_backend>>{};
  };
  device_registry registry;
  registry.add("d1", none);
  registry.add("d2", none, 51);
  registry.add("d3", none, 49);
  BOOST_TEST(registry.priority("d1") == 50);
  BOOST_TEST(registry.priority("d2") == 51);
  BOOST_TEST(registry.priority("d3") == 49);

  device_set set;
  BOOST_TEST(set.types().empty());
  const auto types_after = [&](const std::string& type, const std::string& id) {
    set.add(
        {device_name::parse("/job:a/replica:0/task:0/device:" + type + ":" + id), registry.priority(type)});
    return set.types();
  };
  using names = std::vector<std::string>;
  BOOST_TEST(types_after("d1", "0") == names{"d1"});
  BOOST_TEST(types_after("d1", "1") == names{"d1"});
  BOOST_TEST(types_after("d2", "0") == (names{"d2", "d1"}));
  BOOST_TEST(types_after("d3", "0") == (names{"d2", "d1", "d3"}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
