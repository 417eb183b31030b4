#include <troupe/actors/checkpoints/format/manifest.hpp>
#include <troupe/messages/device_name.hpp>
#include <troupe/messages/text/json.hpp>
#include <troupe/runtime/os/os_disk.hpp>

#include <tests/fuzz/targets.hpp>
#include <tests/support/checks.hpp>

namespace troupe::test {
namespace {

BOOST_AUTO_TEST_SUITE(parser_test)

BOOST_AUTO_TEST_CASE(the_fuzzers_kept_inputs_give_their_values_or_are_refused) {
  const std::map<std::string, std::string> values{
      {"array_json/good-strided", "float32[2, 3] at 0x1000 by [-4 8]"},
      {"device_name/good-full", "/job:troupe/replica:0/task:2/device:GPU:1"},
      {"device_name/good-short", "/device:GPU:1"},
      {"export/good-table", "1 weights, t with seed 5: float32[2] = 3 4"},
      {"frames/good-call-and-parcel", "'hi' freeing [], float32[2, 3] = 1 2 3 4 5 6"},
      {"frames/good-large-parcel-begun", ""},
      {"frames/good-lent", "'' freeing [2], float32[4] = 0 0 0 0"},
      {"handshake/good-greeting", "under way"},
      {"idx/good-gzip", "float32[2, 3] = 1 515 1029 1543 2057 2571"},
      {"idx/good-int16", "float32[2, 3] = 1 515 1029 1543 2057 2571"},
      {"manifest/good-small", "step 3 of 2 slices, w float32[2, 3] at version 3, 2 files"},
      {"npy/good-bool", "float32[2] = 1 0"},
      {"npy/good-fortran", "float32[3, 2] = 0 3 1 4 2 5"},
      {"npz/good-deflated", "x.npy: float32[2, 2] = 1 2 3 4; "},
      {"npz/good-stored", "x.npy: float32[2, 2] = 1 2 3 4; y.npy: float32[2] = 0 1; "},
      {"safetensors/good-two", "b: bfloat16[2] = 803f00c0; w: float32[2, 3] = 1 2 3 4 5 6; "}};
  const std::filesystem::path inputs = FUZZ_INPUTS;
  os_disk files;
  for (const auto& [name, target] : fuzz_targets()) {
    BOOST_TEST(!files.list(inputs / name).empty());
    for (const std::string& file : files.list(inputs / name)) {
      BOOST_TEST_INFO_SCOPE(inputs / name / file);
      const std::vector<std::byte> bytes = files.read_all(inputs / name / file);
      const std::string_view input{reinterpret_cast<const char*>(bytes.data()), bytes.size()};
      if (file.starts_with("good-")) {
        BOOST_TEST(target(input) == values.at(std::filesystem::path{name} / file));
      } else {
        BOOST_CHECK_THROW(target(input), error);
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(json_past_a_limit_is_refused_before_it_is_parsed) {
  const auto nested = [](std::size_t depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  check_json_limits(nested(16) + nested(16));
  check_json_limits(R"("\")" + nested(17) + '"');
  CHECK_THROWS("nests deeper than 16", check_json_limits(R"("\\")" + nested(17)));
  CHECK_THROWS("nests deeper than 16", array_view::from_array_interface(nested(1'000'000)));
  CHECK_THROWS("nests deeper than 16", fuzz_targets().at("manifest")(R"("step":)" + nested(16) + "}"));
  CHECK_THROWS("nests deeper than 16",
               fuzz_targets().at("safetensors")(std::string{"\x22\0\0\0\0\0\0\0", 8} + nested(17)));
  check_json_limits(std::string(max_json_values, ','));
  CHECK_THROWS("more than 4000000 values", check_json_limits(std::string(max_json_values + 1, ',')));
}

BOOST_AUTO_TEST_CASE(what_could_not_be_read_is_not_written) {
  const std::string name(max_json_bytes, 'x');
  CHECK_THROWS("the limit is 100000000", manifest{.settings = {{"name", name}}}.encode());
  CHECK_THROWS("the limit is 100000000",
               encode_tensors({tensor_of(name, array::zeros({element_type::uint8, {1}}))},
                              [](std::span<const std::byte>) { BOOST_ERROR("it has written"); }));
}

BOOST_AUTO_TEST_CASE(shapes_and_device_names_have_limits) {
  BOOST_TEST(array::zeros({element_type::uint8, extents(64, 1)}).size() == 1);
  CHECK_THROWS("65 dimensions", array::zeros({element_type::uint8, extents(65, 1)}));
  BOOST_TEST(device_name::parse("job:" + std::string(1020, 'a')).job.has_value());
  CHECK_THROWS("1025 bytes", device_name::parse("job:" + std::string(1021, 'a')));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
