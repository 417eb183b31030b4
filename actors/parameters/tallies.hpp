#pragma once

#include <troupe/messages/error.hpp>
#include <troupe/messages/message.hpp>
#include <troupe/messages/parameters.pb.h>

#include <map>

namespace troupe {

/// Sums each column over the rows of all `tallies` in order.
[[nodiscard]] result<proto::Tallied> sum_columns(const std::map<int, message<proto::Tally>>& tallies);

}  // namespace troupe
