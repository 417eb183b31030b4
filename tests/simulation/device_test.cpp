#include <troupe/actors/collectives/group.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>

#include <algorithm>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;
using floats = std::vector<float>;

/// A device whose memory the host cannot read: it stores every bit inverted.
class inverting_backend final : public device_backend {
public:
  [[nodiscard]] std::string description() const override { return "inverting"; }
  [[nodiscard]] std::int64_t memory_bytes() const override { return 1000; }
  [[nodiscard]] bool uses_host_memory() const override { return false; }

  [[nodiscard]] std::shared_ptr<void> allocate(std::int64_t bytes) override {
    const auto memory = std::make_shared<array>(array::allocate({element_type::uint8, {bytes}}));
    return {memory, memory->writable().writable_data()};
  }

  void copy_to_device(std::span<const std::byte> source, std::byte* target) override {
    std::ranges::transform(source, target, std::bit_not{});
  }
  void copy_to_host(const std::byte* source, std::span<std::byte> target) override {
    copy_to_device({source, target.size()}, target.data());
  }
};

device_options with_inverter() {
  device_options options;
  options.devices.add(
      "Inverter",
      [](const device_resources&) {
        std::vector<std::unique_ptr<device_backend>> found;
        found.push_back(std::make_unique<inverting_backend>());
        return found;
      },
      100);
  options.operators.add_kernel("scale", "Inverter", [](operands<array_view>& views, device_backend& device) {
    floats values(views.input("X").size());
    device.copy_to_host(views.input("X").data(), std::as_writable_bytes(std::span{values}));
    for (float& value : values) {
      value *= static_cast<float>(views.op.attribute<double>("factor"));
    }
    device.copy_to_device(std::as_bytes(std::span{values}), views.output("Out").writable_data());
  });
  return options;
}

std::vector<operator_descriptor> doubling(const std::string& from, const std::string& to) {
  return {operator_registry::built_in().describe("scale", {{"X", from}, {"Out", to}, {"factor", 2}})};
}

void exercise(const device& on) {
  auto written = on.write_async("x", floats{1, 2, 3});
  auto doubled = on.run_async(doubling("x", "x"));
  BOOST_TEST(values_of<float>(on.read("x")) == (floats{2, 4, 6}));  // It did not wait for the two before.
  CHECK_THROWS(to_string(on.info().name) + ": operator scale: unknown variable 'y'",
               on.run(doubling("y", "z")));
  CHECK_THROWS("out of memory", on.allocate("huge", {element_type::float64, {1LL << 50}}));
  on.allocate("zeros", {element_type::float32, {2}});
  BOOST_TEST(values_of<float>(on.read("zeros")) == (floats{0, 0}));

  floats mixed{1, -1, 2, -1, 3, -1};
  const auto every_other = [&](std::size_t first) {
    return array_view{&mixed[first], {element_type::float32, {3}}, {.strides = {8}}};
  };
  on.run(doubling("in", "out"), std::vector<binding>{{"in", every_other(0)}, {"out", every_other(1)}});
  BOOST_TEST(mixed == (floats{1, 2, 2, 4, 3, 6}));
  CHECK_THROWS("overlaps that of 'in'",
               on.run(doubling("in", "out"), std::vector<binding>{{"in", std::span{mixed}.first(5)},
                                                                  {"out", std::span{mixed}.last(5)}}));
  on.read("x", every_other(0));
  BOOST_TEST(mixed == (floats{2, 2, 4, 4, 6, 6}));
  CHECK_THROWS("read-only",
               on.run(doubling("x", "out"), std::vector<binding>{{"out", every_other(0).as_read_only()}}));
  on.release("x");
  CHECK_THROWS("unknown variable 'x'", on.read("x"));
}

BOOST_FIXTURE_TEST_SUITE(device_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(the_same_calls_work_on_any_device_of_any_node) {
  explore({.nodes = 2}, 5, [](cluster& job) {
    job.run([](node& home) {
      const device_manager devices{home, with_inverter()};
      const device_set all = devices.all();
      BOOST_TEST(all.devices().size() == 4U);
      BOOST_TEST(all.types() == (std::vector<std::string>{"Inverter", "CPU"}));
      for (const device_info& found : all.devices()) {
        exercise(devices.open(to_string(found.name)));
      }
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(placement_prefers_a_new_type_where_it_has_the_kernel) {
  cluster{{}}.run([](node& home) {
    const device_manager devices{home, with_inverter()};
    BOOST_CHECK(devices.open("", {"scale"}).info().name.type == "Inverter");
    BOOST_CHECK(devices.open("", {"scale", "cast"}).info().name.type == "CPU");
    CHECK_THROWS(
        "present: /job:troupe/replica:0/task:0/device:Inverter:0, /job:troupe/replica:0/task:0/device:CPU:0",
        devices.open("gpu"));
    CHECK_THROWS("rank 3 is not in this job", devices.open("/task:3"));
    CHECK_THROWS("has a device manager already", device_manager(home, {}));
  });
}

BOOST_AUTO_TEST_CASE(the_memory_of_a_closed_or_dead_client_is_freed) {
  explore({.nodes = 2}, 10, [](cluster& job) {
    job.run([&](node& home) {
      const device_manager devices{home};
      const device shared = devices.open("/task:0");
      shared.allocate("kept", {element_type::uint8, {home.rank() == 0 ? 1 : 100}});
      devices.open("/task:0").allocate("closed", {element_type::uint8, {10}});
      shared.sync();
      home.barrier();
      if (home.rank() == 0) {
        BOOST_TEST(shared.sync() == 101);
        job.crash(1);
        home.sleep(1s);
        BOOST_TEST(shared.sync() == 1);
      }
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(a_failure_that_nobody_waited_for_fails_the_next_read_or_sync_once) {
  cluster{{.nodes = 2}}.run([](node& home) {
    const device_manager devices{home};
    const device on = devices.open("/task:0/cpu");
    on.write("x", floats{1, 2});
    on.run_async(doubling("missing", "x"));
    CHECK_THROWS("'missing'", on.read("x"));
    on.run_async(doubling("absent", "x"));
    CHECK_THROWS("'absent'", on.sync());

    CHECK_THROWS("'seen'", on.run_async(doubling("seen", "x")).get());
    BOOST_TEST(values_of<float>(on.read("x")) == (floats{1, 2}));
    home.barrier();
  });
}

BOOST_AUTO_TEST_CASE(what_is_read_can_be_reduced_in_place_and_leaves_the_variable_alone) {
  cluster{{.nodes = 2}}.run([](node& home) {
    const device on = device_manager{home}.open("/task:0/cpu");
    on.write("x", floats{1, 2});
    const array read = on.read("x");
    group{home}.allreduce_async(read).get();
    BOOST_TEST(values_of<float>(read) == (floats{2, 4}));
    BOOST_TEST(values_of<float>(on.read("x")) == (floats{1, 2}));
    home.barrier();
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
