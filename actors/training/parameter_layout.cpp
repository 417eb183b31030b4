#include <troupe/actors/training/parameter_layout.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/messages/spelling.hpp>

#include <algorithm>

namespace troupe {

parameter_layout::parameter_layout(const std::vector<parameter>& parameters) {
  for (const auto& [name, initial] : parameters) {
    if (initial.type() != element_type::float32) {
      refuse("parameter '{}' is {}, and training needs float32", name, to_string(initial.spec()));
    }
    if (!places_.emplace(name, place{size_, initial.spec()}).second) {
      refuse("two parameters are named '{}'", name);
    }
    size_ += initial.size();
  }
}

array parameter_layout::part(const array& all, std::string_view name) const {
  const auto found = places_.find(name);
  if (found == places_.end()) {
    std::vector<std::string> known;
    std::ranges::transform(places_, std::back_inserter(known), [](const auto& entry) { return entry.first; });
    fail(errc::not_found, "unknown parameter '{}'{}", name, suggest(name, known));
  }
  const auto& [first, spec] = found->second;
  return all.part(first, spec.size()).reshaped(spec.shape);
}

const std::string& parameter_layout::name_at(std::int64_t position) const {
  return std::ranges::find_if(places_,
                              [&](const auto& entry) {
                                return position >= entry.second.first &&
                                       position < entry.second.first + entry.second.spec.size();
                              })
      ->first;
}

}  // namespace troupe
