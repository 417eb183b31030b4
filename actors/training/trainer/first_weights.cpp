#include <troupe/actors/checkpoints/format/safetensors.hpp>
#include <troupe/actors/training/trainer/first_weights.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/hashing/mix.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

first_weights::first_weights(catalog layout, array_copier carrier, std::vector<parameter> sources)
    : layout_{std::move(layout)},
      carrier_{std::move(carrier)},
      is_deferred_{
          std::ranges::any_of(sources, [](const parameter& one) { return one.deferred.has_value(); })},
      sources_{std::move(sources)} {}

std::uint64_t first_weights::checksum() {
  const std::lock_guard guard{mutex_};
  std::uint64_t all = 0;
  for (int parameter = 0; parameter < std::ssize(sources_); ++parameter) {
    if (!sources_[parameter].deferred) {
      all = mix(all, checksum_of(values_of(parameter, layout_.elements(parameter)).bytes()));
    }
  }
  return all;
}

array first_weights::values_of(int parameter, const range& part) {
  const troupe::parameter& source = sources_[parameter];
  const range whole = layout_.elements(parameter);
  if (!source.deferred && source.initial.contiguous()) {
    carrier_.wait_for(source.initial);
    const array values = part.of(array::adopt(source.initial, nullptr), whole);
    return source.initial.on_gpu() ? carrier_.copy_of(values) : values;
  }
  if (last_made_ != parameter) {
    last_made_ = -1;
    last_values_ = {};
    last_values_ = source.deferred ? explain_failure([&] { return fmt::format("making '{}'", source.name); },
                                                     source.deferred->make)
                                   : carrier_.copy_of(source.initial);
    if (!is_float(last_values_.type()) || last_values_.shape() != layout_.spec(parameter).shape) {
      refuse("the first values of '{}' are {}, and it is {}", source.name, to_string(last_values_.spec()),
             to_string(layout_.spec(parameter)));
    }
    last_made_ = parameter;
  }
  return carrier_.copy_of(part.of(last_values_, whole));
}

array first_weights::read(const range& elements) {
  const std::lock_guard guard{mutex_};
  if (std::ssize(sources_) < layout_.parameters()) {
    fail(errc::invalid_state,
         "every copy of a part of the weights is gone, and there is no checkpoint to go back to");
  }
  array made = array::zeros({element_type::float32, {elements.size()}});
  for (int parameter = layout_.parameter_at(elements.first);
       parameter < layout_.parameters() && layout_.elements(parameter).first < elements.end; ++parameter) {
    if (const range part = layout_.elements(parameter).within(elements); part.size() > 0) {
      const array values = values_of(parameter, part);
      cpu::cast(values.type(), values.bytes().data(), made.type(),
                part.of(made, elements).writable().writable_data(), part.size());
    }
  }
  return made;
}

void first_weights::forget() {
  const std::lock_guard guard{mutex_};
  sources_.clear();
  last_values_ = {};
}

}  // namespace troupe
