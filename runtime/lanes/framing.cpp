#include <troupe/messages/arrays/array_header.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>
#include <troupe/runtime/lanes/framing.hpp>
#include <troupe/runtime/os/gifts.hpp>

#include <algorithm>

namespace troupe {

namespace {

/// In the first of a frame's two sizes, this bit says that the rest is the box of a parcel.
constexpr std::uint32_t parcel_mark = std::uint32_t{1} << 31U;

/// From this size on, a parcel's box is asked where it should land.
constexpr std::size_t large_parcel = std::size_t{32} << 10;

/// If the peer can use the array in place, says where in the frame's last array header.
void pass_in_place(segment_exchange& peer, const segment_table& segments, const array& memory,
                   proto::Frame& header, std::vector<segment_loan>& loans) {
  const auto owner = memory.size() > 0 ? segments.find(memory.bytes()) : nullptr;
  std::vector<std::uint64_t> freed;
  if (owner && (array_sharing::is_lent(memory) || owner->is_gift()) && peer.share(owner, freed)) {
    proto::ArrayHeader& place = *header.mutable_arrays()->rbegin();
    place.set_segment(owner->id());
    place.set_offset(memory.bytes().data() - owner->bytes().data());
    place.set_writable(array_sharing::is_writable(memory));
    place.set_is_gift(owner->is_gift());
    owner->is_gift() ? mark_given(*owner) : static_cast<void>(loans.emplace_back(owner, memory.bytes()));
  }
  header.mutable_freed_segments()->Add(freed.begin(), freed.end());
}

array take_in_place(lane& pipe, const proto::ArrayHeader& place, array_spec spec) {
  const auto mapped = pipe.segments() != nullptr ? pipe.segments()->peer_segment(place.segment()) : nullptr;
  if (place.is_gift()) {
    return accept_gift(mapped, std::move(spec));
  }
  const std::span bytes = mapped ? mapped->bytes() : std::span<std::byte>{};
  if (place.offset() > bytes.size() || std::cmp_greater(spec.size_bytes(), bytes.size() - place.offset())) {
    refuse("a lent {} lies outside the shared memory", to_string(spec));
  }
  return array_sharing::lend(array::adopt(
      {bytes.data() + place.offset(), std::move(spec), {.read_only = !place.writable()}}, mapped));
}

}  // namespace

void check_message_size(std::size_t size) {
  if (size > max_frame_head) {
    refuse(
        "the message takes {} bytes apart from its arrays' elements, and the limit is {}; put bulk data in a "
        "few large arrays",
        size, max_frame_head);
  }
}

std::size_t frame_writer::add(lane& pipe, const segment_table& segments, proto::Frame header,
                              std::string_view body, std::span<const array> arrays,
                              std::vector<segment_loan>& loans) {
  for (const array& memory : arrays) {
    write_spec(memory.spec(), *header.add_arrays());
    const bool may_be_gift = std::ssize(memory.bytes()) >= least_gift_bytes;
    if ((array_sharing::is_lent(memory) || may_be_gift) && pipe.segments() != nullptr) {
      pass_in_place(*pipe.segments(), segments, memory, header, loans);
    }
  }
  const std::string head = header.SerializeAsString();
  check_message_size(head.size() + body.size());

  const std::array sizes{static_cast<std::uint32_t>(head.size()), static_cast<std::uint32_t>(body.size())};
  write_or_copy(pipe, {std::as_bytes(std::span{sizes}), std::as_bytes(std::span{head}),
                       std::as_bytes(std::span{body})});
  std::size_t total = sizeof sizes + head.size() + body.size();
  for (int i = 0; i < header.arrays_size(); ++i) {
    if (header.arrays(i).segment() == 0 && arrays[i].size() > 0) {
      queue_.push_back({.memory = arrays[i]});
      total += arrays[i].bytes().size();
    }
  }
  return total;
}

std::size_t frame_writer::write_parcel(lane& pipe, parcel_router::box_id box, std::span<const std::byte> head,
                                       std::span<const std::byte> payload) {
  if (head.size() + payload.size() > max_frame_head) {
    refuse("a parcel takes {} bytes, and the limit is {}", head.size() + payload.size(), max_frame_head);
  }
  const std::array sizes{parcel_mark | box, static_cast<std::uint32_t>(head.size() + payload.size())};
  write_or_copy(pipe, {std::as_bytes(std::span{sizes}), head, payload});
  pipe.flush();
  return sizeof sizes + sizes[1];
}

void frame_writer::write_or_copy(lane& pipe, std::initializer_list<std::span<const std::byte>> parts) {
  for (std::span<const std::byte> bytes : parts) {
    bytes = bytes.subspan(queue_.empty() && !bytes.empty() ? pipe.write(bytes) : 0);
    if (!bytes.empty()) {
      queue_.push_back({.head = {reinterpret_cast<const char*>(bytes.data()), bytes.size()}});
    }
  }
}

void frame_writer::copy_lent() {
  for (piece& waiting : queue_) {
    if (array_sharing::is_lent(waiting.memory)) {
      waiting.memory = array::copy_of(waiting.memory);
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
}

void frame_reader::feed(lane& pipe, std::span<const std::byte> bytes, parcel_router& parcels,
                        const std::function<void(frame&)>& deliver) {
  while (true) {
    const std::size_t count = std::min(bytes.size(), landing(parcels).size());
    if (bytes.data() != missing_.data()) {
      copy_bytes(missing_.data(), bytes.data(), count);
    }
    bytes = bytes.subspan(count);
    missing_ = missing_.subspan(count);
    if (!missing_.empty()) {
      return;
    }

    if (stage_ == stage::sizes) {
      read_sizes(parcels);
    } else if (stage_ == stage::parcel_head) {
      read_parcel_head(parcels);
    } else if (stage_ == stage::parcel || stage_ == stage::parcel_in_place) {
      expect_sizes();
      parcels.deliver(box(), std::move(parcel_));
    } else if (stage_ == stage::head) {
      read_head(pipe);
      stage_ = stage::arrays;
    } else if (next_array_ < frame_.arrays.size()) {
      const array& memory = frame_.arrays[next_array_];
      if (frame_.header.arrays(static_cast<int>(next_array_++)).segment() == 0) {
        missing_ = {memory.writable().writable_data(), memory.bytes().size()};
      }
      array_sharing::freeze(memory);
    } else {
      expect_sizes();
      deliver(frame_);
      frame_.arrays.clear();
    }
  }
}

void frame_reader::expect_sizes() {
  stage_ = stage::sizes;
  missing_ = std::as_writable_bytes(std::span{sizes_});
}

void frame_reader::read_sizes(parcel_router& parcels) {
  stage_ = (sizes_[0] & parcel_mark) != 0 ? stage::parcel : stage::head;
  const std::size_t size = std::size_t{sizes_[1]} + (stage_ == stage::head ? sizes_[0] : 0);
  if (size > max_frame_head) {
    refuse("a frame claims {} bytes", size);
  }
  if (stage_ == stage::parcel) {
    stage_ = size >= large_parcel ? stage::parcel_head : stage::parcel;
    parcel_ = parcels.make_parcel(size >= large_parcel ? parcel::head_size : size);
    missing_ = parcel_.writable();
  } else {
    if (head_.bytes().size() < size) {
      head_ = array::allocate({element_type::uint8, {static_cast<std::int64_t>(size)}});
    }
    missing_ = {head_.writable().writable_data(), size};
  }
}

parcel_router::box_id frame_reader::box() const {
  return sizes_[0] & ~parcel_mark;
}

void frame_reader::read_parcel_head(parcel_router& parcels) {
  const std::size_t rest = sizes_[1] - parcel::head_size;
  parcel_box* receiver = parcels.find(box());
  if (std::byte* place = receiver != nullptr ? receiver->landing_for(parcel_, rest) : nullptr) {
    stage_ = stage::parcel_in_place;
    missing_ = {place, rest};
    return;
  }
  const parcel head = std::exchange(parcel_, parcels.make_parcel(sizes_[1]));
  std::ranges::copy(head.bytes(), parcel_.writable().begin());
  stage_ = stage::parcel;
  missing_ = parcel_.writable().last(rest);
}

std::span<std::byte> frame_reader::landing(const parcel_router& parcels) {
  if (stage_ == stage::parcel_in_place && parcels.find(box()) == nullptr) {  // The rest goes nowhere.
    stage_ = stage::parcel;
    parcel_ = parcels.make_parcel(missing_.size());
    missing_ = parcel_.writable();
  }
  return missing_;
}

void frame_reader::read_head(lane& pipe) {
  const auto* const head = reinterpret_cast<const char*>(head_.bytes().data());
  if (!frame_.header.ParseFromArray(head, static_cast<int>(sizes_[0]))) {
    refuse("a frame has a malformed header");
  }
  frame_.body = {head + sizes_[0], sizes_[1]};
  next_array_ = 0;
  for (const std::uint64_t segment : frame_.header.freed_segments()) {
    if (pipe.segments() != nullptr) {
      pipe.segments()->forget(segment);
    }
  }
  for (const proto::ArrayHeader& entry : frame_.header.arrays()) {
    array_spec spec = read_spec(entry);
    frame_.arrays.push_back(entry.segment() != 0 ? take_in_place(pipe, entry, std::move(spec))
                                                 : buffers_.take(std::move(spec)));
  }
}

}  // namespace troupe
