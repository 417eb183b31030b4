#pragma once

// Each target gives one parser any bytes. It returns if they are good, and throws a `troupe::error` if the
// parser refuses them. Anything else is a finding.

#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace troupe::test {

/// Each says what it has read.
[[nodiscard]] const std::map<std::string, std::function<std::string(std::string_view)>>& fuzz_targets();

}  // namespace troupe::test
