#pragma once

#include <stdexcept>

namespace troupe::testing {

/// What the kits throw when a test has failed. Its text has the cause, the seed and the last messages.
class failure : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

}  // namespace troupe::testing
