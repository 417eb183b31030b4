#include <troupe/kernels/workspace.hpp>
#include <troupe/messages/array_sharing.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/messages/spelling.hpp>

#include <algorithm>
#include <utility>

namespace troupe {
namespace {

std::span<std::byte> bytes_of(const array_view& view) {
  return {view.writable_data(), static_cast<std::size_t>(view.size_bytes())};
}

}  // namespace

workspace::variable workspace::make_variable(array_spec spec) {
  const std::int64_t bytes = spec.size_bytes();
  const std::int64_t available = device_.backend->memory_bytes() - device_.bytes_in_use;
  if (bytes > available) {
    fail(errc::out_of_memory, "out of memory: {} needs {} bytes, and {} are free", to_string(spec), bytes,
         available);
  }
  if (bytes == 0) {
    return {{nullptr, std::move(spec)}, nullptr};
  }
  std::shared_ptr<void> memory = device_.backend->allocate(bytes);
  array_view view{memory.get(), std::move(spec), {.on_gpu = !device_.backend->uses_host_memory()}};
  device_.bytes_in_use += bytes;
  return {std::move(view),
          block{memory.get(), [memory, bytes, &used = device_.bytes_in_use](void*) { used -= bytes; }}};
}

void workspace::upload(const array& value, variable& target) const {
  if (value.size() > 0) {
    device_.backend->copy_to_device(value.bytes(), target.view.writable_data());
  }
}

void workspace::allocate(const std::string& name, const array_spec& spec) {
  variable made = make_variable(spec);
  if (device_.backend->uses_host_memory()) {
    std::ranges::fill(bytes_of(made.view), std::byte{});
  } else {
    upload(array::zeros(spec), made);
  }
  variables_.insert_or_assign(name, std::move(made));
}

void workspace::write(const std::string& name, const array& value) {
  auto known = variables_.find(name);
  if (known == variables_.end() || known->second.view.spec() != value.spec()) {
    known = variables_.insert_or_assign(name, make_variable(value.spec())).first;
  }
  upload(value, known->second);
}

array workspace::read(const std::string& name) {
  const array_view& view = at(name).view;
  array copy = array::allocate(view.spec());
  device_.backend->sync();
  if (view.size() > 0) {
    device_.backend->copy_to_host(view.data(), bytes_of(copy.writable()));
  }
  return copy;
}

void workspace::release(const std::string& name) {
  at(name);
  device_.backend->sync();
  variables_.erase(name);
}

void workspace::bind(const std::string& name, const array& memory) {
  binding bound{.host = memory};
  if (device_.backend->uses_host_memory()) {
    bound.value.view = array_sharing::is_writable(memory) ? memory.writable() : array_view{memory};
  } else {
    bound.value = make_variable(memory.spec());
    upload(memory, bound.value);
  }
  if (!bindings_.emplace(name, std::move(bound)).second) {
    refuse("variable '{}' is bound twice", name);
  }
}

void workspace::bind_part(const std::string& name, const std::string& whole, std::int64_t first,
                          std::int64_t count) {
  const variable& source = at(whole);
  const array_view part = array::adopt(source.view, nullptr).part(first, count).writable();
  if (!bindings_.emplace(name, binding{.value = {part, source.memory}}).second) {
    refuse("variable '{}' is bound twice", name);
  }
}

void workspace::unbind() {
  const auto ended = std::exchange(bindings_, {});
  device_.backend->sync();
  for (const auto& [name, bound] : ended) {
    if (bound.written && bound.value.memory && bound.host.size() > 0) {
      device_.backend->copy_to_host(bound.value.view.data(), bytes_of(bound.host.writable()));
    }
  }
}

workspace::variable* workspace::lookup(const std::string& name) {
  if (const auto bound = bindings_.find(name); bound != bindings_.end()) {
    return &bound->second.value;
  }
  const auto found = variables_.find(name);
  return found == variables_.end() ? nullptr : &found->second;
}

workspace::variable& workspace::at(const std::string& name) {
  variable* found = lookup(name);
  if (found == nullptr) {
    std::vector<std::string> known;
    const auto key = [](const auto& entry) { return entry.first; };
    std::ranges::transform(variables_, std::back_inserter(known), key);
    std::ranges::transform(bindings_, std::back_inserter(known), key);
    std::ranges::sort(known);
    fail(errc::not_found, "unknown variable '{}'{}", name, suggest(name, known));
  }
  return *found;
}

array_view workspace::output_for(const std::string& name, array_spec spec) {
  if (const auto bound = bindings_.find(name); bound != bindings_.end()) {
    const array_view& view = bound->second.value.view;
    if (view.spec() != spec) {
      refuse("output '{}' is {}, but is bound to {}", name, to_string(spec), to_string(view.spec()));
    }
    if (!array_sharing::is_writable(bound->second.host)) {
      refuse("output '{}' is bound to a read-only view", name);
    }
    bound->second.written = true;
    return view;
  }
  const variable* known = lookup(name);
  if (known != nullptr && known->view.spec() == spec) {
    return known->view;
  }
  return variables_.insert_or_assign(name, make_variable(std::move(spec))).first->second.view;
}

void workspace::run(operator_descriptor descriptor) {
  std::vector<bool> scratch;  // Outputs that nobody can name later.
  for (const std::string& name : descriptor.outputs()) {
    scratch.push_back(name == temporary_name || name == unused_name);
  }
  const operation op = device_.operators.instantiate(std::move(descriptor));
  explain_failure([&] { return "operator " + op.type(); }, [&] { execute(op, scratch); });
}

void workspace::execute(const operation& op, const std::vector<bool>& scratch) {
  const auto kernel = op.definition().kernels.find(device_.type);
  if (kernel == op.definition().kernels.end()) {
    fail(errc::not_found, "it has no kernel for {} devices", device_.type);
  }
  std::vector<array_spec> specs =
      op.infer([&](const std::string& name) -> const array_spec& { return at(name).view.spec(); });

  const auto& outputs = op.descriptor().outputs();
  operands<array_view> views{op, {}, {}};
  std::vector<variable> short_lived;
  for (const std::string& name : op.descriptor().inputs()) {
    if (std::ranges::find(outputs, name) == outputs.end()) {
      views.all_inputs.push_back(at(name).view.as_read_only());
    } else {  // The kernel reads a copy, so that none has to allow for an output that is also an input.
      upload(read(name), short_lived.emplace_back(make_variable(at(name).view.spec())));
      views.all_inputs.push_back(short_lived.back().view.as_read_only());
    }
  }
  for (int position = 0; position < outputs.size(); ++position) {
    if (!scratch[position]) {
      views.all_outputs.push_back(output_for(outputs[position], std::move(specs[position])));
    } else if (op.slot_of_output(position).optional()) {
      views.all_outputs.emplace_back();
    } else {
      views.all_outputs.push_back(short_lived.emplace_back(make_variable(std::move(specs[position]))).view);
    }
  }
  kernel->second(views, *device_.backend);
  if (!short_lived.empty()) {
    device_.backend->sync();
  }
}

}  // namespace troupe
