#include <troupe/messages/array_header.hpp>
#include <troupe/messages/array_sharing.hpp>
#include <troupe/runtime/lanes/framing.hpp>

#include <algorithm>
#include <cstring>

namespace troupe {

void frame_writer::add(lane& pipe, proto::Frame header, const google::protobuf::MessageLite* body,
                       std::span<const array> arrays) {
  for (const array& memory : arrays) {
    write_spec(memory.spec(), *header.add_arrays());
    if (array_sharing::is_lent(memory)) {
      pipe.lend(memory, header);
    }
  }
  const std::size_t header_size = header.ByteSizeLong();
  const std::size_t body_size = body != nullptr ? body->ByteSizeLong() : 0;
  if (header_size + body_size > max_frame_head) {
    refuse(
        "the message takes {} bytes apart from its arrays' elements, and the limit is {}; put bulk data in a "
        "few "
        "large arrays",
        header_size + body_size, max_frame_head);
  }

  const std::array sizes{static_cast<std::uint32_t>(header_size), static_cast<std::uint32_t>(body_size)};
  std::string head(sizeof sizes + header_size + body_size, '\0');
  std::memcpy(head.data(), sizes.data(), sizeof sizes);
  std::uint8_t* rest =
      header.SerializeWithCachedSizesToArray(reinterpret_cast<std::uint8_t*>(&head[sizeof sizes]));
  if (body != nullptr) {
    body->SerializeWithCachedSizesToArray(rest);
  }
  queue_.push_back({.head = std::move(head)});
  for (int i = 0; i < header.arrays_size(); ++i) {
    if (header.arrays(i).segment() == 0 && arrays[i].size() > 0) {
      queue_.push_back({.memory = arrays[i]});
    }
  }
}

void frame_writer::pump(lane& pipe) {
  for (; !queue_.empty(); queue_.pop_front(), written_ = 0) {
    const piece& next = queue_.front();
    const auto bytes = next.head.empty() ? next.memory.bytes() : std::as_bytes(std::span{next.head});
    written_ += pipe.write(bytes.subspan(written_));
    if (written_ < bytes.size()) {
      break;
    }
  }
  pipe.flush();
}

void frame_reader::feed(lane& pipe, std::span<const std::byte> bytes,
                        const std::function<void(frame&)>& deliver) {
  while (true) {
    const std::size_t count = std::min(bytes.size(), missing_.size());
    std::copy_n(bytes.begin(), count, missing_.begin());
    bytes = bytes.subspan(count);
    missing_ = missing_.subspan(count);
    if (!missing_.empty()) {
      return;
    }

    if (stage_ == stage::sizes) {
      const std::size_t size = std::size_t{sizes_[0]} + sizes_[1];
      if (size > max_frame_head) {
        refuse("a frame claims {} bytes", size);
      }
      head_.resize(size);
      missing_ = std::as_writable_bytes(std::span{head_});
      stage_ = stage::head;
    } else if (stage_ == stage::head) {
      read_head(pipe);
      stage_ = stage::arrays;
    } else if (next_array_ < frame_.arrays.size()) {
      if (const array& memory = frame_.arrays[next_array_++]; !array_sharing::is_lent(memory)) {
        missing_ = {memory.writable().writable_data(), memory.bytes().size()};
        array_sharing::freeze(memory);
      }
    } else {
      stage_ = stage::sizes;
      missing_ = std::as_writable_bytes(std::span{sizes_});
      deliver(frame_);
      frame_.arrays.clear();
    }
  }
}

void frame_reader::read_head(lane& pipe) {
  if (!frame_.header.ParseFromArray(head_.data(), static_cast<int>(sizes_[0]))) {
    refuse("a frame has a malformed header");
  }
  frame_.body = std::string_view{head_}.substr(sizes_[0]);
  next_array_ = 0;
  for (const std::uint64_t segment : frame_.header.freed_segments()) {
    pipe.forget(segment);
  }
  for (const proto::ArrayHeader& entry : frame_.header.arrays()) {
    array_spec spec = read_spec(entry);
    frame_.arrays.push_back(entry.segment() != 0 ? array_sharing::lend(pipe.borrow(entry, std::move(spec)))
                                                 : array::allocate(std::move(spec)));
  }
}

}  // namespace troupe
