// libFuzzer's entry. FUZZ_TARGET names the parser.

#include <troupe/messages/error.hpp>

#include <tests/fuzz/targets.hpp>

#include <cstdint>
#include <cstdlib>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const char* const name = std::getenv("FUZZ_TARGET");  // NOLINT(concurrency-mt-unsafe)
  static const auto& target = troupe::test::fuzz_targets().at(name != nullptr ? name : "");
  try {
    target({reinterpret_cast<const char*>(data), size});
  } catch (const troupe::error&) {
    return 0;
  }
  return 0;
}
