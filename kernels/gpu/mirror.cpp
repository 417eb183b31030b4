#include <troupe/kernels/gpu/mirror.hpp>

#include <algorithm>

namespace troupe::gpu {

mirror::mirror(backend& device, array_view original, std::int64_t first, std::int64_t end)
    : card_{device.card()},
      original_{std::move(original)},
      memory_{device.pinned()->take(original_.size_bytes())},
      host_{memory_.get(), original_.spec()},
      ready_{original_.stream() ? card_->record(stream_id{*original_.stream()}) : nullptr},
      down_{device.download_stream()},
      up_{device.upload_stream()},
      first_{first},
      end_{end},
      piece_size_{card_->chunk_bytes() / size_of(original_.type())},
      arrivals_((end - first + piece_size_ - 1) / piece_size_) {}

mirror::~mirror() {
  for (const way& along : {down_, up_}) {
    if (along.used) {
      card_->settle(along.stream);
    }
  }
}

std::function<void()> mirror::wait_for_stream() const {
  if (!ready_ || card_->is_done(ready_)) {
    return nullptr;
  }
  return [card = card_, point = ready_] { card->await(point); };
}

void mirror::copy(way& along, const array_view& target, const array_view& source, std::int64_t first,
                  std::int64_t count) {
  along.used = true;
  const std::int64_t width = size_of(source.type());
  card_->copy(target.writable_data() + (first * width), source.data() + (first * width), count * width,
              along.stream);
}

void mirror::need(std::int64_t first, std::int64_t count) {
  const std::int64_t earliest = (first - first_) / piece_size_;
  const std::int64_t latest = (first + count - 1 - first_) / piece_size_;
  for (std::int64_t piece = earliest; piece < std::min(latest + 1 + pieces_ahead, std::ssize(arrivals_));
       ++piece) {
    if (!arrivals_[piece]) {
      const std::int64_t start = first_ + (piece * piece_size_);
      copy(down_, host_, original_, start, std::min(piece_size_, end_ - start));
      arrivals_[piece] = card_->record(down_.stream);
    }
  }
  for (std::int64_t piece = earliest; piece <= latest; ++piece) {
    card_->finish(arrivals_[piece]);
  }
}

void mirror::send(std::int64_t first, std::int64_t count) {
  copy(up_, original_, host_, first, count);
  skip(first, count);
}

void mirror::send_rest() {
  skip(original_.size(), 0);
  std::ranges::sort(settled_);
  std::int64_t next = 0;
  for (const auto& [first, end] : settled_) {
    if (next < first) {
      copy(up_, original_, host_, next, first - next);
    }
    next = std::max(next, end);
  }
  card_->drain(up_.stream);
}

}  // namespace troupe::gpu
