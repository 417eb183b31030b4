#pragma once

#include <troupe/actors/training/training.hpp>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// Where each parameter lies in the one list of floats that holds a model's weights, or its gradients.
class parameter_layout {
public:
  /// Throws on a repeated name or a type other than float32.
  explicit parameter_layout(const std::vector<parameter>& parameters);

  [[nodiscard]] array_spec spec() const { return {element_type::float32, {size_}}; }

  /// One parameter's part of `all`, in its shape.
  [[nodiscard]] array part(const array& all, std::string_view name) const;

  /// The name of the parameter that holds an element.
  [[nodiscard]] const std::string& name_at(std::int64_t position) const;

private:
  struct place {
    std::int64_t first;
    array_spec spec;
  };

  std::map<std::string, place, std::less<>> places_;
  std::int64_t size_ = 0;
};

}  // namespace troupe
