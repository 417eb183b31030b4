#include <troupe/kernels/gpu/arithmetic.hpp>
#include <troupe/kernels/programs/workspace.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/arrays/writable_bytes.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <algorithm>
#include <utility>

namespace troupe {

workspace::workspace(device_context& device)
    : device_{device}, gpu_{dynamic_cast<gpu::backend*>(device.backend.get())} {}

workspace::variable workspace::make_variable(array_spec spec, const array* contents) {
  const std::int64_t bytes = spec.size_bytes();
  const std::int64_t available = device_.backend->memory_bytes() - *device_.bytes_in_use;
  if (bytes > available) {
    fail(errc::out_of_memory, "out of memory: {} needs {} bytes, and {} are free", to_string(spec), bytes,
         available);
  }
  if (bytes == 0) {
    return {{nullptr, std::move(spec)}, nullptr};
  }
  const bool filled = contents != nullptr && gpu_ != nullptr;
  const std::shared_ptr<void> memory =
      filled ? gpu_->allocate_copy(contents->bytes()) : device_.backend->allocate(bytes);
  array_view view{memory.get(), std::move(spec), {.on_gpu = !device_.backend->uses_host_memory()}};
  if (contents != nullptr && !filled) {
    device_.backend->copy_to_device(contents->bytes(), view.writable_data());
  }
  return counted(std::move(view), memory);
}

workspace::variable workspace::counted(array_view view, std::shared_ptr<const void> memory) {
  const std::int64_t bytes = view.size_bytes();
  *device_.bytes_in_use += bytes;
  const std::byte* start = view.data();
  return {std::move(view),
          block{start, [memory = std::move(memory), bytes, used = device_.bytes_in_use](const void*) mutable {
                  memory.reset();
                  *used -= bytes;
                }}};
}

void workspace::unshare(variable& target) {
  if (!target.readers) {
    return;
  }
  if (target.readers->expired()) {
    std::atomic_thread_fence(std::memory_order_acquire);  // Another thread may have read it last.
    target.readers.reset();
  } else {
    const array values = array::adopt(target.view, nullptr);
    target = make_variable(values.spec(), &values);
  }
}

workspace::variable workspace::duplicate(const variable& source) {
  if (gpu_ != nullptr) {
    variable copy = make_variable(source.view.spec());
    gpu::cast(*gpu_, source.view, copy.view);
    return copy;
  }
  const array between = array::allocate(source.view.spec());
  download(source, between);
  return make_variable(between.spec(), &between);
}

void workspace::download(const variable& source, const array& target) {
  if (gpu_ != nullptr) {
    downloads_.push_back({source, target});
    return;
  }
  device_.backend->sync();
  if (target.size() > 0) {
    device_.backend->copy_to_host(source.view.data(), writable_bytes(target.writable()));
  }
}

std::function<void()> workspace::finish() {
  std::vector<gpu::download> due;
  due.reserve(downloads_.size());
  for (const auto& [source, target] : downloads_) {
    due.push_back({source.view.data(), writable_bytes(target.writable())});
  }
  return [wait = gpu_->finish(std::move(due)), kept = std::exchange(downloads_, {})]() mutable {
    const auto dropped_at_the_end = std::move(kept);
    wait();
  };
}

void workspace::before_dropping_memory() const {
  if (gpu_ == nullptr) {  // A GPU frees in the order of its stream.
    device_.backend->sync();
  }
}

void workspace::allocate(const std::string& name, const array_spec& spec) {
  variable made = make_variable(spec);
  if (gpu_ != nullptr) {
    gpu::fill(*gpu_, made.view, 0);
  } else if (device_.backend->uses_host_memory()) {
    std::ranges::fill(writable_bytes(made.view), std::byte{});
  } else if (spec.size() > 0) {
    device_.backend->copy_to_device(array::zeros(spec).bytes(), made.view.writable_data());
  }
  variables_.insert_or_assign(name, std::move(made));
}

void workspace::write(const std::string& name, const array& value) {
  const auto known = variables_.find(name);
  // On a GPU, kernels may still be using the old memory, and the copy should not wait for them.
  if (gpu_ != nullptr || known == variables_.end() || known->second.readers ||
      known->second.view.spec() != value.spec()) {
    variables_.insert_or_assign(name, make_variable(value.spec(), &value));
  } else if (value.size() > 0) {
    device_.backend->copy_to_device(value.bytes(), known->second.view.writable_data());
  }
}

array workspace::read(const std::string& name) {
  const variable& source = at(name);
  array copy = array::allocate(source.view.spec());
  download(source, copy);
  return copy;
}

void workspace::adopt(const std::string& name, const array& value) {
  if (device_.type == "CPU" && array_sharing::is_writable(value)) {
    variables_.insert_or_assign(name, counted(value.writable(), std::make_shared<array>(value)));
  } else {
    write(name, value);
  }
}

array workspace::share(const std::string& name) {
  const auto known = variables_.find(name);
  if (device_.type != "CPU" || known == variables_.end()) {
    return read(name);
  }
  variable& source = known->second;
  std::shared_ptr<const void> owner = source.readers ? source.readers->lock() : nullptr;
  if (!owner) {
    owner = std::make_shared<block>(source.memory);
    source.readers = owner;
  }
  return array::adopt(source.view.as_read_only(), std::move(owner));
}

void workspace::release(const std::string& name) {
  at(name);
  before_dropping_memory();
  variables_.erase(name);
  asked_.clear();
  next_asked_ = 0;
}

void workspace::add_binding(const std::string& name, binding bound) {
  const auto [entry, is_new] = bindings_.try_emplace(name);
  if (!is_new) {
    refuse("variable '{}' is bound twice", name);
  }
  entry->second = std::move(bound);
}

void workspace::bind(const std::string& name, const array& memory) {
  array_view view = array_sharing::is_writable(memory) ? memory.writable() : array_view{memory};
  if (view.on_gpu()) {
    if (gpu_ == nullptr) {
      refuse("'{}' is bound to a GPU's memory", name);
    }
    gpu_->accept(view);
  } else if (!device_.backend->uses_host_memory()) {
    add_binding(name, {.host = memory});
    return;
  }
  add_binding(name, {.value = {std::move(view), nullptr}});
}

void workspace::bind_part(const std::string& name, const std::string& whole, std::int64_t first,
                          std::int64_t count) {
  if (const auto known = variables_.find(whole); known != variables_.end()) {
    unshare(known->second);
  }
  const variable& source = at(whole);
  add_binding(name,
              {.value = {array::adopt(source.view, nullptr).part(first, count).writable(), source.memory}});
}

void workspace::unbind() {
  next_asked_ = 0;
  const auto ended = std::exchange(bindings_, {});
  bindings_.reserve(ended.size());  // The next run is likely to have as many.
  before_dropping_memory();
  for (const auto& [name, bound] : ended) {
    if (bound.written && bound.host) {
      download(bound.value, *bound.host);
    }
  }
}

const array_spec& workspace::spec_of(const std::string& name) {
  const auto bound = bindings_.find(name);
  return bound != bindings_.end() && bound->second.host ? bound->second.host->spec() : at(name).view.spec();
}

const workspace::variable& workspace::at(const std::string& name) {
  if (const auto found = bindings_.find(name); found != bindings_.end()) {
    binding& bound = found->second;
    if (bound.host && !bound.value.memory) {
      bound.value = make_variable(bound.host->spec(), &*bound.host);
    }
    return bound.value;
  }
  const auto found = variables_.find(name);
  if (found == variables_.end()) {
    std::vector<std::string> known;
    const auto key = [](const auto& entry) { return entry.first; };
    std::ranges::transform(variables_, std::back_inserter(known), key);
    std::ranges::transform(bindings_, std::back_inserter(known), key);
    std::ranges::sort(known);
    fail(errc::not_found, "unknown variable '{}'{}", name, suggest(name, known));
  }
  return found->second;
}

array_view workspace::output_for(const std::string& name, array_spec spec, bool in_place) {
  if (const auto found = bindings_.find(name); found != bindings_.end()) {
    binding& bound = found->second;
    if (spec_of(name) != spec) {
      refuse("output '{}' is {}, but is bound to {}", name, to_string(spec), to_string(spec_of(name)));
    }
    if (bound.host ? !array_sharing::is_writable(*bound.host) : bound.value.view.read_only()) {
      refuse("output '{}' is bound to a read-only view", name);
    }
    if (bound.host && !bound.value.memory) {
      bound.value = make_variable(std::move(spec), in_place ? &*bound.host : nullptr);
    }
    return bound.value.view;
  }
  if (const auto known = variables_.find(name);
      known != variables_.end() && known->second.view.spec() == spec) {
    unshare(known->second);
    return known->second.view;
  }
  return variables_.insert_or_assign(name, make_variable(std::move(spec))).first->second.view;
}

void workspace::run(operator_descriptor descriptor) {
  std::vector<bool> scratch;  // Outputs that nobody can name later.
  for (const std::string& name : descriptor.outputs()) {
    scratch.push_back(name == detail::temporary_name || name == unused_name);
  }
  const operation op = device_.operators.instantiate(std::move(descriptor));
  explain_failure([&] { return "operator " + op.type(); }, [&] { execute(op, scratch); });
}

void workspace::run(series& uses, std::span<const std::string_view> names) {
  if (uses.kernel_ && find_alike(uses, names)) {
    explain_failure([&] { return "operator " + uses.descriptor_.type(); },
                    [&] { uses.kernel_(uses.found_, *device_.backend); });
    return;
  }
  auto name = names.begin();
  for (auto* side : {uses.descriptor_.mutable_inputs(), uses.descriptor_.mutable_outputs()}) {
    std::ranges::for_each(*side, [&](std::string& own) { own = *name++; });
  }
  run(uses.descriptor_);
  if (!uses.op_) {
    prepare(uses);
  }
}

// The descriptor has just run, so its attributes are valid for the type of its variables.
void workspace::prepare(series& uses) {
  const operation& op = uses.op_.emplace(device_.operators.instantiate(uses.descriptor_));
  const auto& kernels = op.definition().series_kernels;
  const auto& inputs = op.descriptor().inputs();
  if (const auto found = kernels.find(device_.type); found != kernels.end() && !inputs.empty()) {
    uses.type_ = spec_of(inputs[0]).type;
    uses.inputs_ = inputs.size();
    uses.found_.resize(uses.variables());
    uses.kernel_ = found->second(op, uses.type_);
  }
}

// Null unless the variable is there, in the device's memory.
const array_view* workspace::find_ready(std::string_view name) {
  const absl::string_view key{name.data(), name.size()};
  if (const auto bound = bindings_.empty() ? bindings_.end() : bindings_.find(key);
      bound != bindings_.end()) {
    return bound->second.host ? nullptr : &bound->second.value.view;
  }
  if (next_asked_ == asked_.size() || asked_[next_asked_]->first != name) {
    const auto known = variables_.find(key);
    if (known == variables_.end()) {
      return nullptr;
    }
    asked_.resize(next_asked_);
    asked_.push_back(&*known);
  }
  variable& found = asked_[next_asked_++]->second;
  unshare(found);
  return &found.view;
}

// Anything out of the ordinary is left to `execute`, which handles it or says what is wrong.
bool workspace::find_alike(series& uses, std::span<const std::string_view> names) {
  std::vector<const array_view*>& found = uses.found_;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const array_view* view = found[i] = find_ready(names[i]);
    if (view == nullptr || view->type() != uses.type_ ||
        !std::ranges::equal(view->shape(), found.front()->shape(), std::equal_to{})) {
      return false;
    }
    if (i >= uses.inputs_ && (view->read_only() || std::find(found.data(), &found[i], view) != &found[i])) {
      return false;
    }
  }
  return true;
}

void workspace::execute(const operation& op, const std::vector<bool>& scratch) {
  const auto kernel = op.definition().kernels.find(device_.type);
  if (kernel == op.definition().kernels.end()) {
    fail(errc::not_found, "it has no kernel for {} devices", device_.type);
  }
  std::vector<array_spec> specs =
      op.infer([&](const std::string& name) -> const array_spec& { return spec_of(name); });

  const auto& outputs = op.descriptor().outputs();
  operands<array_view> views{op, {}, {}};
  std::vector<variable> short_lived;
  for (const std::string& name : op.descriptor().inputs()) {
    if (std::ranges::find(outputs, name) == outputs.end()) {
      views.all_inputs.push_back(at(name).view.as_read_only());
    } else {  // The kernel reads a copy, so that none has to allow for an output that is also an input.
      views.all_inputs.push_back(short_lived.emplace_back(duplicate(at(name))).view.as_read_only());
    }
  }
  for (int position = 0; position < outputs.size(); ++position) {
    if (!scratch[position]) {
      views.all_outputs.push_back(
          output_for(outputs[position], std::move(specs[position]), op.slot_of_output(position).in_place()));
    } else if (op.slot_of_output(position).optional()) {
      views.all_outputs.emplace_back();
    } else {
      views.all_outputs.push_back(short_lived.emplace_back(make_variable(std::move(specs[position]))).view);
    }
  }
  kernel->second(views, *device_.backend);
  for (const std::string& name : outputs) {
    if (const auto bound = bindings_.find(name); bound != bindings_.end()) {
      bound->second.written = true;
    }
  }
  if (!short_lived.empty()) {
    before_dropping_memory();
  }
}

}  // namespace troupe
