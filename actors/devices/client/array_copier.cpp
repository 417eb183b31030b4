#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/gpu/arithmetic.hpp>
#include <troupe/kernels/gpu/known_answers.hpp>
#include <troupe/kernels/gpu/mirror.hpp>
#include <troupe/messages/arrays/writable_bytes.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <map>

namespace troupe {

std::unique_lock<std::mutex> array_copier::card::take() {
  std::unique_lock lock{mutex_};
  if (!verdict_) {  // An exception, such as a lack of memory, leaves it open.
    verdict_ = gpu::check_card(queue.card());
  }
  verdict_->value();
  return lock;
}

array_copier::array_copier(node& home) : home_{home.share()} {}

node& array_copier::home() const {
  return *home_;
}

array_copier::cards array_copier::all_cards() const {
  return cards_of(device_manager{*home_});
}

template <class Work>
void array_copier::on_card(int number, const Work& work) const {
  const std::shared_ptr<card> own = all_cards().at(number);
  explain_failure([number] { return fmt::format("GPU {}", number); },
                  [&] {
                    const auto lock = own->take();
                    const result<void> queued = detail::attempt([&] { work(own->queue); });
                    const result<void> finished = detail::attempt([&] { own->queue.sync(); });
                    (queued ? finished : queued).value();
                  });
}

array_copier::place array_copier::place_of(const array_view& view) const {
  if (!view.on_gpu() || view.size() == 0) {
    return std::nullopt;
  }
  if (!view.contiguous()) {
    refuse("{} is in GPU memory and strided; make it contiguous", to_string(view.spec()));
  }
  const cards all = all_cards();
  const auto owner =
      std::ranges::find_if(all, [&](const auto& one) { return one->queue.card()->owns(view.data()); });
  if (owner == all.end()) {
    refuse("{} is in GPU memory, but not on any of this node's {} GPUs", to_string(view.spec()), all.size());
  }
  return static_cast<int>(owner - all.begin());
}

array_copier::place array_copier::place_of_device(std::string_view name,
                                                  const std::vector<std::string>& operator_types) const {
  return place_of(device_manager{*home_}.choose(name, operator_types).name);
}

array_copier::place array_copier::place_of(const device_name& device) const {
  return device.type == "GPU" && std::cmp_less(device.id.value(), all_cards().size()) ? device.id
                                                                                      : std::nullopt;
}

array_copier::place array_copier::place_named(std::string_view name) const {
  return name.empty()
             ? std::nullopt
             : explain_failure([] { return "'arrays_on'"; }, [&] { return place_of_device(name, {}); });
}

array array_copier::allocate(place where, array_spec spec) const {
  if (!where || spec.size() == 0) {
    return array::allocate(std::move(spec));
  }
  std::shared_ptr<void> memory;
  on_card(*where, [&](gpu::backend& queue) { memory = queue.allocate_apart(spec.size_bytes()); });
  return array::adopt({memory.get(), std::move(spec), {.on_gpu = true}}, memory);
}

array array_copier::copy_of(const array_view& source, place where) const {
  array made = allocate(where, source.spec());
  copy(source, made.writable());
  return made;
}

void array_copier::copy(std::span<const copy_request> requests) const {
  std::map<int, std::vector<copy_request>> by_card;
  for (const auto& [source, target] : requests) {
    if (!source.on_gpu() && !target.on_gpu()) {
      source.copy_to(target);
      continue;
    }
    if (source.type() != target.type() || source.size() != target.size()) {
      refuse("cannot copy {} to {}", to_string(source.spec()), to_string(target.spec()));
    }
    const place from = place_of(source);
    const place to = place_of(target);
    if (!source.contiguous() || !target.contiguous() || (from && to && from != to)) {
      copy(copy_of(source), target);
    } else if (from || to) {
      wait_for(source);
      wait_for(target);
      by_card[from ? *from : *to].push_back({source, target});
    }
  }
  for (const auto& [number, own] : by_card) {
    copy_through(number, own);
  }
}

void array_copier::copy_through(int number, std::span<const copy_request> requests) const {
  on_card(number, [&](gpu::backend& queue) {
    std::vector<gpu::download> downloads;
    for (const auto& [source, target] : requests) {
      if (!target.on_gpu()) {
        downloads.push_back({source.data(), writable_bytes(target)});
      } else if (source.on_gpu()) {
        queue.copy_within(source.data(), target.writable_data(), source.size_bytes());
      } else {
        queue.copy_to_device({source.data(), static_cast<std::size_t>(source.size_bytes())},
                             target.writable_data());
      }
    }
    queue.fetch(downloads);
  });
}

void array_copier::wait_for(const array_view& view) const {
  if (const place where = view.stream() ? place_of(view) : std::nullopt) {
    driver_of(*where)->drain(gpu::stream_id{*view.stream()});
  }
}

void array_copier::zero(const array_view& target) const {
  if (const place where = place_of(target)) {
    wait_for(target);
    on_card(*where, [&](gpu::backend& queue) { gpu::fill(queue, target, 0); });
  } else {
    std::ranges::fill(writable_bytes(target), std::byte{});
  }
}

std::optional<std::pair<std::int64_t, double>> array_copier::find_non_finite(const array_view& values) const {
  std::int64_t first = 0;
  if (const place where = place_of(values)) {
    wait_for(values);
    on_card(*where, [&](gpu::backend& queue) {
      const std::shared_ptr<void> memory = queue.allocate(sizeof first);
      const array_view found{memory.get(), {element_type::int64, {1}}, {.on_gpu = true}};
      gpu::find_non_finite(queue, values, found);
      queue.copy_to_host(found.data(), std::as_writable_bytes(std::span{&first, 1}));
    });
  } else {
    first = cpu::find_non_finite(values.type(), values.data(), values.size());
  }
  if (first == values.size()) {
    return std::nullopt;
  }
  const array culprit = copy_of(array::adopt(values, nullptr).part(first, 1));
  double value = 0;
  cpu::cast(culprit.type(), culprit.bytes().data(), element_type::float64,
            reinterpret_cast<std::byte*>(&value), 1);
  return std::pair{first, value};
}

std::unique_ptr<gpu::mirror> array_copier::mirror(const array_view& original, std::int64_t first,
                                                  std::int64_t end) const {
  const std::shared_ptr<card> own = all_cards().at(place_of(original).value());
  const auto lock = own->take();
  return std::make_unique<gpu::mirror>(own->queue, original, first, end);
}

device array_copier::open(int number) const {
  const std::shared_ptr<card> own = all_cards().at(number);
  std::ignore = own->take();
  return own->open(home());
}

std::shared_ptr<gpu::driver> array_copier::driver_of(int number) const {
  return all_cards().at(number)->queue.card();
}

std::shared_ptr<const void> array_copier::outlasting_kernels(int number,
                                                             std::shared_ptr<const void> owner) const {
  const void* const address = owner.get();
  return {address, [driver = driver_of(number), owner = std::move(owner)](const void*) mutable {
            driver->settle();
            owner.reset();
          }};
}

}  // namespace troupe
