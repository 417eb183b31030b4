#include <troupe/runtime/lanes/striped_stream.hpp>

#include <algorithm>

namespace troupe {

striped_stream::striped_stream(std::vector<std::unique_ptr<stream>> connections, thread_pool& threads)
    : threads_{threads} {
  for (std::unique_ptr<stream>& connection : connections) {
    reading_.cursors.push_back({.next = stripes_.size() * block_size});
    stripes_.push_back({std::move(connection), true});
  }
  writing_ = reading_;
}

result<std::size_t> striped_stream::read(std::span<std::byte> target) {
  result<std::size_t> count =
      transfer(reading_, target.size(), [target](stream& from, std::size_t offset, std::size_t size) {
        return from.read(target.subspan(offset, size));
      });
  if (!count || count.value() > 0) {
    return count;
  }
  // Nobody reads the other stripes just now. If one has lost bytes of ours, the peer waits for them for ever.
  stripes_[stripe_at(reading_.done)].has_news = false;
  for (stripe& other : stripes_) {
    other.has_news = other.has_news && other.connection->is_broken();
    if (other.has_news) {
      return error{errc::lost_peer, "one of its connections has broken"};
    }
  }
  return count;
}

result<std::size_t> striped_stream::write_both(std::span<const std::byte> first,
                                               std::span<const std::byte> second) {
  return transfer(writing_, first.size() + second.size(),
                  [first, second](stream& to, std::size_t offset, std::size_t size) {
                    if (offset >= first.size()) {
                      return to.write(second.subspan(offset - first.size(), size));
                    }
                    const std::size_t early = std::min(size, first.size() - offset);
                    return to.write_both(first.subspan(offset, early), second.first(size - early));
                  });
}

result<std::size_t> striped_stream::transfer(direction& way, std::size_t size, const mover& move) {
  const std::size_t current = stripe_at(way.done);
  std::uint64_t end = way.done + size;
  if (size <= block_size || way.has_stalled) {  // Other threads would find too little to do.
    end = std::min(end, way.done + block_size - (way.done % block_size));
    advance(way, current, end, move);
  } else {
    const std::uint64_t blocks = ((end - 1) / block_size) - (way.done / block_size) + 1;
    threads_.run(static_cast<std::int64_t>(std::min<std::uint64_t>(blocks, stripes_.size())),
                 [&](std::int64_t turn) { advance(way, (current + turn) % stripes_.size(), end, move); });
  }
  const std::uint64_t gap = std::ranges::min_element(way.cursors, {}, &direction::cursor::next)->next;
  const std::size_t count = std::min(gap, end) - way.done;
  way.done += count;
  way.has_stalled = gap < end;
  if (const std::optional<error>& failure = way.cursors[current].failure; failure && count == 0) {
    return *failure;
  }
  return count;
}

void striped_stream::advance(direction& way, std::size_t index, std::uint64_t end, const mover& move) {
  auto& [next, failure] = way.cursors[index];
  while (next < end && !failure) {
    const std::size_t rest_of_block = block_size - (next % block_size);
    const result<std::size_t> count =
        move(*stripes_[index].connection, next - way.done, std::min<std::size_t>(rest_of_block, end - next));
    if (!count) {
      failure = count.failure();
    } else if (count.value() == 0) {
      return;
    } else {
      next += count.value() + (count.value() == rest_of_block ? (stripes_.size() - 1) * block_size : 0);
    }
  }
}

void striped_stream::on_ready(std::function<void()> callback) {
  for (stripe& each : stripes_) {
    each.connection->on_ready([&each, callback] {
      each.has_news = true;
      callback();
    });
  }
}

void striped_stream::retry_every(duration longest) {
  for (const stripe& each : stripes_) {
    each.connection->retry_every(longest);
  }
}

}  // namespace troupe
