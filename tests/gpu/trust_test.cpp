// Which cards are used: those that are new enough, and give the known answers.

#include <troupe/actors/collectives/group.hpp>
#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/devices/fake_gpu.hpp>
#include <troupe/kernels/testing/fake_driver.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <fmt/format.h>
#include <tests/support/checks.hpp>
#include <tests/support/real_job.hpp>

namespace troupe::test {
namespace {

using kernel_runner = std::function<void(const gpu::launch&)>;

/// A node whose one card has yet to be checked.
void with_new_card(const kernel_runner& run_kernel,
                   const std::function<void(node&, const device_manager&, gpu::fake_driver&)>& program) {
  const auto card = std::make_shared<gpu::fake_driver>(
      gpu::fake_driver::traits{.trusted = false, .run_kernel = run_kernel});
  device_registry registry;
  registry.add("CPU", device_registry::built_in().factory("CPU"));
  registry.add("GPU", [card](const device_resources&) {
    std::vector<std::unique_ptr<device_backend>> found;
    found.push_back(std::make_unique<gpu::backend>(card));
    return found;
  });
  testing::cluster{{}}.run(
      [&](node& home) { program(home, device_manager{home, {.devices = registry}}, *card); });
}

void run_rightly(const gpu::launch& work) {
  gpu::run_on_host(work);
}

BOOST_FIXTURE_TEST_SUITE(trust_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(a_card_is_checked_once_when_it_is_first_opened) {
  with_new_card(run_rightly, [](node&, const device_manager& devices, gpu::fake_driver& card) {
    std::ignore = devices.open("cpu");
    BOOST_TEST(card.counts().calls == 0);
    std::ignore = devices.open("gpu");
    const std::int64_t kernels = card.counts().kernels_run;
    BOOST_TEST(kernels > 30);
    BOOST_TEST(devices.open("gpu").sync() == 0);
    BOOST_TEST(card.counts().kernels_run == kernels);
    BOOST_TEST(card.counts().bytes_in_use == 0);
  });
}

BOOST_AUTO_TEST_CASE(every_family_of_kernels_is_checked_and_named) {
  constexpr std::array<std::string_view, std::variant_size_v<gpu::launch>> names{
      "sgd on float32",
      "reduce (average) on float16",
      "cast to float16 on float32",
      "scale on float32",
      "fill_like on float32",
      "find_non_finite on float32",
      "square_sums on float32",
      "square_sums on float32",
      "activation",
      "sum of columns",
      "loss"};
  for (std::size_t family = 0; family < names.size(); ++family) {
    const auto skip_family = [family](const gpu::launch& work) {
      if (work.index() != family) {
        run_rightly(work);
      }
    };
    with_new_card(skip_family, [&](node& home, const device_manager& devices, gpu::fake_driver&) {
      const std::string named =
          fmt::format("fails its known-answer check: the kernel '{}'", names.at(family));
      CHECK_THROWS(named, devices.open());
      CHECK_THROWS(named, array_copier{home}.allocate(0, {element_type::float32, {1}}));
      BOOST_TEST(devices.open("cpu").sync() == 0);
    });
  }
}

BOOST_AUTO_TEST_CASE(one_wrong_bit_or_a_flushed_subnormal_is_found) {
  const auto flip_a_bit_in_adam = [](const gpu::launch& work) {
    run_rightly(work);
    if (const auto* update = std::get_if<gpu::update_launch>(&work);
        update && update->rule == update_rule::adam) {
      update->jobs->state[1][60 * sizeof(float)] ^= std::byte{1};
    }
  };
  with_new_card(flip_a_bit_in_adam, [](node&, const device_manager& devices, gpu::fake_driver&) {
    CHECK_THROWS("the kernel 'adam on float32'", devices.open());
  });
  const auto flush_when_scaling = [](const gpu::launch& work) {
    run_rightly(work);
    if (const auto* scale = std::get_if<gpu::scale_launch>(&work)) {
      for (float& value : std::span{reinterpret_cast<float*>(scale->target),
                                    static_cast<std::size_t>(scale->elements.count)}) {
        value = std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value;
      }
    }
  };
  with_new_card(flush_when_scaling, [](node&, const device_manager& devices, gpu::fake_driver&) {
    CHECK_THROWS("the kernel 'scale on float32' gives 0 ", devices.open());
  });
}

BOOST_AUTO_TEST_CASE(a_failed_call_is_no_verdict) {
  with_new_card(run_rightly, [](node&, const device_manager& devices, gpu::fake_driver& card) {
    card.fail_after(40);
    CHECK_THROWS("checking the kernel", devices.open());
    BOOST_TEST(devices.open().sync() == 0);
  });
}

BOOST_AUTO_TEST_CASE(an_old_card_keeps_its_number_and_hides_no_other) {
  const real_job job{3};
  for (node& home : job.join_all()) {
    const testing::fake_gpu old{home, {.capability = 61}};
    const std::vector cards{old, testing::fake_gpu{home, {.capability = 75}}, testing::fake_gpu{home}};
    const device_manager devices{home, {.devices = testing::devices_with(cards)}};
    BOOST_TEST(devices.local().devices().size() == 3);
    BOOST_TEST(devices.open().info().name.id.value() == 1 + (home.rank() % 2));
    CHECK_THROWS("no device fits '/device:GPU:0': 'a fake GPU' is too old", devices.open("gpu:0"));
    BOOST_TEST(thrown_by([&] { std::ignore = devices.open("gpu:3"); }).find("too old") == std::string::npos);
    CHECK_THROWS("is too old", array_copier{home}.copy_of(old.upload(std::vector<float>{1})));
    BOOST_TEST(array_copier{home}.place_of(cards[2].upload(std::vector<float>{1})).value() == 2);
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
