#pragma once

#include <troupe/cli/train/model_syntax.hpp>
#include <troupe/cli/train/train.pb.h>

#include <filesystem>
#include <string>
#include <string_view>

namespace troupe::cli {

/// The variables that hold a slice's samples.
inline constexpr const char* features_variable = "features";
inline constexpr const char* labels_variable = "labels";

/// Checks a model against the data's shape, and derives its backward pass. A mistake is thrown as
/// "SOURCE:LINE: cause".
[[nodiscard]] proto::Model compile_model(std::string_view text, const std::string& source,
                                         const operator_registry& operators, data_shape data);

/// The same for a file, or for the default network if the path is empty.
[[nodiscard]] proto::Model load_model(const std::filesystem::path& file, const operator_registry& operators,
                                      data_shape data);

/// The types of all operators in both passes.
[[nodiscard]] std::vector<std::string> operator_types(const proto::Model& model);

}  // namespace troupe::cli
