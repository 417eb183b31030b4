#pragma once

#include <troupe/actors/parameters/placement/catalog.hpp>
#include <troupe/messages/arrays/buffer_pool.hpp>

#include <numeric>

namespace troupe {

/// A loop's memory for some of the parameters: an array for each span.
struct weight_spans {
  std::vector<proto::Span> spans;
  std::vector<array> arrays;
  array memory;  ///< That they lie in.

  /// `parameters` rise. `allocate` is called once, for a list of bytes.
  [[nodiscard]] static weight_spans of(const catalog& layout, std::span<const int> parameters,
                                       const std::function<array(array_spec)>& allocate) {
    weight_spans made{layout.spans_of(parameters)};
    std::vector<array_spec> specs;
    std::ranges::transform(made.spans, std::back_inserter(specs),
                           [&](const proto::Span& span) { return layout.spec(span); });
    made.arrays = carve(specs, [&](array_spec all) { return made.memory = allocate(std::move(all)); });
    return made;
  }

  [[nodiscard]] static weight_spans of_all(const catalog& layout,
                                           const std::function<array(array_spec)>& allocate) {
    std::vector<int> all(layout.parameters());
    std::iota(all.begin(), all.end(), 0);
    return of(layout, all, allocate);
  }

  /// One of them, in its shape.
  [[nodiscard]] array part(const catalog& layout, int parameter) const {
    const auto span = std::ranges::upper_bound(spans, parameter, {}, &proto::Span::end);
    return layout.elements(parameter)
        .of(arrays.at(span - spans.begin()), layout.elements(*span))
        .reshaped(layout.spec(parameter).shape);
  }
};

}  // namespace troupe
