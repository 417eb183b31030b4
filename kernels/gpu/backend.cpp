#include <troupe/kernels/gpu/backend.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>

namespace troupe::gpu {

backend::resources::resources(const std::shared_ptr<driver>& card)
    : memory{std::make_shared<device_pool>(card)},
      pinned{std::make_shared<pinned_pool>(card)},
      uploads{card, pinned},
      downloads{std::make_shared<pinned_copy_ring>(card, pinned)} {}

backend::~backend() {
  if (resources_) {
    resources_->downloads->abandon();
    settle();
  }
}

backend& backend::of(device_backend& device) {
  if (typeid(device) != typeid(backend)) {  // Faster than a dynamic_cast, and the class is final.
    refuse("its GPU kernel needs Troupe's own backend; give yours another type than GPU");
  }
  return static_cast<backend&>(device);
}

backend::resources& backend::own() {
  return resources_ ? *resources_ : resources_.emplace(card_);
}

void backend::settle() noexcept {
  if (resources_) {
    card_->settle(resources_->uploads.stream());
    card_->settle(resources_->memory->stream());
    uploading_ = false;
  }
}

void backend::join_uploads() {
  if (uploading_) {
    card_->wait(own().memory->stream(), card_->record(upload_stream()));
    uploading_ = false;
  }
}

stream_id backend::flush() {
  const stream_id kernels = own().memory->stream();
  if (!held_.empty()) {
    try {
      uploading_ = true;
      const auto table = own().memory->allocate(std::ssize(held_.table()), upload_stream());
      own().uploads.upload(held_.table(), static_cast<std::byte*>(table.get()));
      join_uploads();
      card_->run(held_.launch_with(table.get()), kernels);
      held_.clear();
    } catch (const std::exception&) {
      held_.clear();
      dropped_ = std::current_exception();
      throw;
    }
  }
  join_uploads();
  collect();
  return kernels;
}

void backend::collect() noexcept {
  if (resources_ && !uploading_) {
    resources_->memory->collect();
  }
}

std::optional<std::uint64_t> backend::stream() {
  return static_cast<std::uint64_t>(flush());
}

std::shared_ptr<void> backend::allocate_on(stream_id stream, std::int64_t bytes) {
  try {
    return own().memory->allocate(bytes, stream);
  } catch (const error& failure) {
    if (failure.code() != errc::out_of_memory) {
      throw;
    }
  }
  sync();  // Queued work may be holding what has been dropped.
  return own().memory->allocate(bytes, stream);
}

std::shared_ptr<void> backend::allocate(std::int64_t bytes) {
  return allocate_on(own().memory->stream(), bytes);
}

std::shared_ptr<void> backend::allocate_copy(byte_range source) {
  std::shared_ptr<void> memory = allocate_on(upload_stream(), std::ssize(source));
  uploading_ = true;
  own().uploads.upload(source, static_cast<std::byte*>(memory.get()));
  return memory;
}

void backend::copy_to_device(byte_range source, std::byte* target) {
  card_->wait(upload_stream(), card_->record(flush()));
  uploading_ = true;
  own().uploads.upload(source, target);
}

void backend::copy_within(const std::byte* source, std::byte* target, std::int64_t bytes) {
  if (bytes > 0) {
    card_->copy(target, source, bytes, flush());
  }
}

void backend::sync() {
  try {
    card_->drain(flush());
  } catch (const std::exception&) {
    settle();
    throw;
  }
}

void backend::copy_to_host(const std::byte* source, std::span<std::byte> target) {
  fetch(std::array{download{source, target}});
}

void backend::fetch(std::span<const download> downloads) {
  sync();
  own().downloads->fetch(downloads);
}

void backend::accept(const array_view& memory) {
  if (memory.stream() && std::ranges::count(awaited_, *memory.stream()) == 0) {
    card_->wait(own().memory->stream(), card_->record(stream_id{*memory.stream()}));
    awaited_.push_back(*memory.stream());
  }
}

std::int64_t* backend::watch(std::function<void(std::int64_t)> complain) {
  const std::shared_ptr<std::byte> memory = pinned()->take(sizeof(std::int64_t));
  auto* cell = new (memory.get()) std::int64_t{-1};
  checks_.emplace_back([memory, cell, complain = std::move(complain)] {
    if (*cell >= 0) {
      complain(*cell);
    }
  });
  return cell;
}

std::function<void()> backend::finish(std::vector<download> downloads) {
  awaited_.clear();
  event done;
  try {
    done = card_->record(flush());
    if (dropped_) {
      std::rethrow_exception(dropped_);
    }
  } catch (const std::exception&) {
    settle();
    checks_.clear();
    dropped_ = nullptr;
    return [failure = error::from()] { throw error{failure}; };
  }
  return [card = card_, done, checks = std::exchange(checks_, {}), carrier = own().downloads,
          downloads = std::move(downloads)] {
    card->await(done);
    std::ranges::for_each(checks, [](const auto& check) { check(); });
    carrier->fetch(downloads);
  };
}

}  // namespace troupe::gpu
