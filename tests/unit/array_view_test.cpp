#include <troupe/actors/collectives/algorithms/elements.hpp>
#include <troupe/messages/array.hpp>
#include <troupe/messages/arrays/overlap.hpp>

#include <dlpack/dlpack.h>
#include <nlohmann/json.hpp>
#include <tests/support/checks.hpp>

#include <array>
#include <numeric>
#include <set>

namespace troupe::test {
namespace {

using nlohmann::json;

struct interface_fixture {
  std::vector<float> storage{0, 1, 2, 3, 4, 5};

  [[nodiscard]] std::string with(const json& changes) const {
    json object{{"version", 3}, {"typestr", "<f4"}, {"shape", {2, 3}}, {"data", {address(0), false}}};
    object.update(changes);
    return object.dump();
  }

  [[nodiscard]] std::uintptr_t address(std::size_t byte) const {
    return reinterpret_cast<std::uintptr_t>(storage.data()) + byte;
  }
  [[nodiscard]] array_view host(const json& changes) const {
    return array_view::from_array_interface(with(changes));
  }
  [[nodiscard]] array_view cuda(const json& changes) const {
    return array_view::from_cuda_array_interface(with(changes));
  }
};

/// A view with permuted, spread and reversed axes, and the position in `storage` of each element in C order.
struct random_layout {
  random_layout() {
    const auto shape = *rc::gen::resize(
        4, rc::gen::container<extents>(rc::gen::resize(100, rc::gen::inRange<std::int64_t>(1, 5))));
    std::vector<std::size_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::mt19937{*rc::gen::arbitrary<unsigned>()});
    extents strides(shape.size());
    std::int64_t reach = 1;
    std::int64_t start = 0;
    for (const std::size_t axis : order) {
      strides[axis] = reach * *rc::gen::element(1, 2, -1, -3);
      reach = std::abs(strides[axis]) * shape[axis];
      start -= std::min<std::int64_t>(strides[axis], 0) * (shape[axis] - 1);
    }
    positions = {start};
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      for (const std::int64_t outer : std::exchange(positions, {})) {
        for (std::int64_t i = 0; i < shape[axis]; ++i) {
          positions.push_back(outer + (i * strides[axis]));
        }
      }
      strides[axis] *= 4;
    }
    storage.resize(2 * reach);
    std::iota(storage.begin(), storage.end(), 0);
    view = {&storage[start], {element_type::int32, shape}, {.strides = strides}};
  }

  std::vector<std::int32_t> storage;
  std::vector<std::int64_t> positions;
  array_view view;
};

BOOST_FIXTURE_TEST_SUITE(array_view_test, interface_fixture)

BOOST_AUTO_TEST_CASE(ranges_are_viewed_in_place) {
  BOOST_TEST(array_view{storage}.values<float>().data() == storage.data());
  BOOST_TEST(array_view{std::span{storage}.subspan(2)}.values<float>().data() == &storage[2]);
  CHECK_THROWS("read-only", array_view{std::as_const(storage)}.values<float>());
  CHECK_THROWS("cannot use float32[6] as float64", array_view{storage}.values<double>());
}

BOOST_AUTO_TEST_CASE(a_strided_view_reads_like_its_contiguous_copy) {
  CHECK_PROPERTY([] {
    const random_layout layout;
    RC_ASSERT(values_of<std::int32_t>(layout.view) ==
              std::vector<std::int32_t>(layout.positions.begin(), layout.positions.end()));
  });
}

BOOST_AUTO_TEST_CASE(writing_a_strided_view_leaves_the_gaps_alone) {
  CHECK_PROPERTY([] {
    const random_layout layout;
    std::vector<std::int32_t> expected = layout.storage;
    std::vector<std::int32_t> written;
    for (const std::int64_t position : layout.positions) {
      expected[position] = written.emplace_back(-1 - static_cast<int>(written.size()));
    }
    array_view{written}.copy_to(layout.view);
    RC_ASSERT(layout.storage == expected);
  });
}

BOOST_AUTO_TEST_CASE(any_run_of_a_strided_view_is_packed_and_unpacked) {
  CHECK_PROPERTY([] {
    const random_layout layout;
    const auto up_to = [](std::int64_t most) {
      return *rc::gen::resize(100, rc::gen::inRange<std::int64_t>(0, most + 1));
    };
    const std::int64_t first = up_to(layout.view.size());
    const std::span wanted = std::span{layout.positions}.subspan(first, up_to(layout.view.size() - first));
    std::vector<std::int32_t> run(wanted.size());
    auto* const bytes = reinterpret_cast<std::byte*>(run.data());
    pack(layout.view, first, std::ssize(run), bytes);
    RC_ASSERT(std::ranges::equal(run, wanted));

    std::vector<std::int32_t> expected = layout.storage;
    for (std::int32_t& value : run) {
      const std::int32_t position = std::exchange(value, -1 - value);
      expected[position] = value;
    }
    unpack(bytes, layout.view, first, std::ssize(run));
    RC_ASSERT(layout.storage == expected);
  });
}

BOOST_AUTO_TEST_CASE(json_gives_the_same_view_back) {
  CHECK_PROPERTY([](bool read_only) {
    const random_layout layout;
    const array_view back = array_view::from_array_interface(
        (read_only ? layout.view.as_read_only() : layout.view).to_array_interface());
    RC_ASSERT((back.data() == layout.view.data() && back.spec() == layout.view.spec()));
    RC_ASSERT(back.strides() == layout.view.strides());
    RC_ASSERT(back.read_only() == read_only);
  });
}

BOOST_AUTO_TEST_CASE(strides_may_be_null_zero_or_negative) {
  using floats = std::vector<float>;
  BOOST_TEST(values_of<float>(host({{"strides", nullptr}})) == storage);
  BOOST_TEST(values_of<float>(host({{"strides", {0, 4}}})) == (floats{0, 1, 2, 0, 1, 2}));
  const array_view reversed = host({{"strides", {-12, -4}}, {"data", {address(20), false}}});
  array_view{storage}.copy_to(reversed);  // Source and target overlap.
  BOOST_TEST(storage == (floats{5, 4, 3, 2, 1, 0}));
  CHECK_THROWS("stride of 0", array_view{floats(6)}.copy_to(host({{"strides", {0, 4}}})));
}

BOOST_AUTO_TEST_CASE(what_cannot_be_read_is_refused_by_name) {
  CHECK_THROWS("byte order", host({{"typestr", ">f4"}}));
  CHECK_THROWS("<c8", host({{"typestr", "<c8"}}));
  CHECK_THROWS("mask", host({{"mask", json::object()}}));
  CHECK_THROWS("misaligned data", host({{"data", {address(1), false}}}));
  CHECK_THROWS("misaligned strides", host({{"strides", {12, 2}}}));
  CHECK_THROWS("negative", host({{"shape", {2, -3}}}));
  CHECK_THROWS("overflows", host({{"shape", {1LL << 31, 1LL << 31}}}));
  CHECK_THROWS("overflow", host({{"strides", {4, 1LL << 62}}}));
  CHECK_THROWS("differ in length", host({{"strides", {4}}}));
  CHECK_THROWS("too old", host({{"version", 1}}));
  CHECK_THROWS("not a JSON object", array_view::from_array_interface("{"));
  CHECK_THROWS("read-only", host({{"data", {address(0), true}}}).writable_data());
  CHECK_THROWS("outside", host(json::object()).at<float>({2, 0}));
}

BOOST_AUTO_TEST_CASE(sizes_have_64_bits_and_may_be_zero) {
  BOOST_TEST(host({{"shape", {1LL << 20, 1LL << 20}}, {"strides", {0, 0}}, {"version", 4}}).size() ==
             1LL << 40);
  BOOST_TEST(host({{"shape", {0, 3}}, {"data", {0U, false}}}).size() == 0);
  BOOST_TEST(host({{"shape", json::array()}}).size() == 1);
}

BOOST_AUTO_TEST_CASE(streams_say_what_to_wait_for) {
  BOOST_CHECK(!cuda({{"stream", nullptr}}).stream());
  BOOST_CHECK(cuda({{"stream", 2U}}).stream() == 2U);
  BOOST_CHECK(cuda({{"stream", 0xABCDEFU}}).stream() == 0xABCDEFU);
  BOOST_CHECK(cuda({{"version", 2}}).stream() == 1U);
  CHECK_THROWS("stream 0", cuda({{"stream", 0U}}));
  CHECK_THROWS("GPU memory", cuda(json::object()).values<float>());
}

BOOST_AUTO_TEST_CASE(a_dlpack_tensor_is_viewed_in_place) {
  std::array<std::int64_t, 2> shape{2, 2};
  std::array<std::int64_t, 2> strides{1, 3};
  DLManagedTensor tensor{
      {storage.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), strides.data(), 4}, nullptr, nullptr};
  const array_view view = array_view::from_dlpack(tensor);
  BOOST_TEST(&view.at<float>({0, 0}) == &storage[1]);
  BOOST_TEST(values_of<float>(view) == (std::vector<float>{1, 4, 2, 5}));
  tensor.dl_tensor.dtype = {kDLBfloat, 16, 1};
  BOOST_CHECK(array_view::from_dlpack(tensor).type() == element_type::bfloat16);
  BOOST_TEST(!view.stream());
  tensor.dl_tensor.device = {kDLCUDA, 0};
  BOOST_TEST(array_view::from_dlpack(tensor).stream().value() == 1U);
  BOOST_TEST(array_view::from_dlpack(tensor, 77).stream().value() == 77U);
  tensor.dl_tensor.dtype.lanes = 4;
  CHECK_THROWS("4 lanes", array_view::from_dlpack(tensor));
}

BOOST_AUTO_TEST_CASE(strided_views_overlap_if_and_only_if_they_share_an_element) {
  CHECK_PROPERTY([] {
    std::vector<float> memory(100);
    const auto any_view = [&](std::set<std::int64_t>& used) {
      const auto pick = [](std::int64_t least, std::int64_t most) {
        return *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
      };
      const std::int64_t first = pick(45, 55);
      const extents shape{pick(0, 3), pick(1, 4)};
      const extents steps{pick(-6, 6), pick(-6, 6)};
      for (std::int64_t i = 0; i < shape[0] * shape[1]; ++i) {
        used.insert(first + (i / shape[1] * steps[0]) + (i % shape[1] * steps[1]));
      }
      return array_view{
          &memory[first], {element_type::float32, shape}, {.strides = {4 * steps[0], 4 * steps[1]}}};
    };
    std::set<std::int64_t> left;
    std::set<std::int64_t> right;
    const bool found = overlap(any_view(left), any_view(right));
    RC_ASSERT(found ==
              std::ranges::any_of(left, [&](std::int64_t element) { return right.contains(element); }));
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
