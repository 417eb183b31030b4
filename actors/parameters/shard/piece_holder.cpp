#include <troupe/actors/checkpoints/format/shard_file.hpp>
#include <troupe/actors/parameters/shard/piece_holder.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/links/data_plane.hpp>

namespace troupe {

piece_holder::piece_holder(actor_context& self, setup given, std::function<void()> on_idle)
    : self_{self},
      devices_{std::move(given.devices)},
      device_{std::move(given.opened)},
      card_{array_copier{self}.place_of(device_.info().name)},
      layout_{std::move(given.layout)},
      store_{layout_, std::move(given.tables)},
      records_{given.remembered},
      on_idle_{std::move(on_idle)} {
  for (int parameter = 0; parameter < layout_->contents().parameters(); ++parameter) {
    widest_ = std::max<std::int64_t>(widest_, size_of(layout_->contents().spec(parameter).type));
  }
}

void piece_holder::own(std::vector<int> pieces, bool lends_sums) {
  // It frees the room of pieces that have gone, and memory that a lost replica has been left with. Sums that
  // are kept go on in the old.
  std::vector<int> held;
  std::ranges::for_each(store_.pieces(), [&](const auto& entry) { held.push_back(entry.first); });
  if (!std::ranges::includes(held, std::exchange(held_, held)) || lends_sums != lends_sums_ ||
      data_plane::of(self_).segments().is_retired(sums_.bytes())) {
    sums_ = {};
  }
  owned_ = std::move(pieces);
  lends_sums_ = lends_sums;
  store_.own(owned_);
}

void piece_holder::submit(shard_work work, std::function<void()> done) {
  submit_for_arrays(std::move(work), [done = std::move(done)](std::span<const array>) { done(); });
}

void piece_holder::submit_for_arrays(shard_work work, std::function<void(std::span<const array>)> done) {
  if (work.empty()) {
    done({});
    return;
  }
  is_busy_ = true;
  device_session::of(device_)
      .submit(std::move(work).finish(), no_time_limit)
      .then(self_, [this, done = std::move(done)](const message<proto::DeviceDone>& answer) {
        is_busy_ = false;
        done(answer.arrays);
        on_idle_();
      });
}

void piece_holder::open_mesh(std::vector<std::uint64_t> nodes) {
  if (card_ && nodes.size() > 1) {
    links_ = card_links::of(self_);
    mesh_ = links_->open(std::move(nodes), *card_);
  }
}

array piece_holder::spare_room(array_spec spec) {
  return is_meshed() ? links_->take_room(card_, std::move(spec)) : spare_rooms_.take(std::move(spec));
}

array piece_holder::copy_of_sum(const range& elements, const array& sum) {
  array own = room_for_sum(elements, sum.type());
  if (own.writable().on_gpu()) {
    array_copier{self_}.copy(sum, own.writable());
  } else {
    copy_bytes(own.writable().writable_data(), sum.bytes().data(), own.bytes().size());
  }
  return own;
}

array piece_holder::room_for_sum(const range& elements, element_type type) {
  if (is_meshed()) {
    return spare_room({type, {elements.size()}});
  }
  if (sums_.size() == 0) {
    array_spec spec{element_type::uint8, {layout_->contents().all_elements().size() * widest_}};
    if (lends_sums_) {
      const auto shared = data_plane::of(self_).segments().add(spec.size_bytes(), segment::on_fork::ignore);
      sums_ = array::adopt({shared->bytes().data(), std::move(spec)}, shared);
    } else {
      sums_ = array::allocate(std::move(spec));
    }
  }
  return array::adopt(
      {sums_.writable().writable_data() + (elements.first * widest_), {type, {elements.size()}}},
      std::make_shared<array>(sums_));
}

void piece_holder::sum(stretch& part, shard_work& work) {
  if (part.elements.size() > 0) {
    const element_type type = part.gradients.front().type();
    const array total =
        room_for_sum(part.elements, layout_->contents().rounds_sums() ? type : master_type(type));
    work.sum(part, total);
    part.gradients = {total};
    part.positions = {0};
  }
}

void piece_holder::vote(std::span<const piece_update> updates, int voter,
                        std::function<void(proto::Vote)> done) {
  shard_work work = start_work();
  std::function<proto::Vote()> count = store_.vote(updates, voter, work);
  submit(std::move(work), [count = std::move(count), done = std::move(done)] { done(count()); });
}

result<message<proto::Exchanged>> piece_holder::answer(const exchange& request) const {
  const proto::Push& push = request.body.push();
  const proto::Record* record =
      push.streams().empty() ? nullptr : records_.find(push.streams(0), push.number());
  if (record != nullptr && record->has_failure()) {
    return from_proto(record->failure());
  }
  message<proto::Exchanged> made = store_.answer(request);
  if (record != nullptr) {
    tell_record(*record, request.body, made.body);
  }
  return made;
}

void piece_holder::serve(const proto::Record& record, std::span<const piece_update> updates,
                         std::vector<held_request> requests, std::function<void(answers)> done) {
  std::vector<exchange*> readers;
  for (const held_request& request : requests) {
    if (request.content->body.has_pull()) {
      readers.push_back(request.content.get());
    }
  }
  shard_work work = start_work();
  std::function<void()> finish = store_.apply(record, updates, readers, work);
  std::vector<piece_values> saved;
  if (std::ranges::any_of(requests, [](const held_request& one) { return one.content->body.has_save(); })) {
    for (const int piece : owned_) {
      saved.push_back({piece, store_.pieces().at(piece)});
      work.share_slots(piece);
    }
  }
  submit_for_arrays(std::move(work), [this, finish = std::move(finish), requests = std::move(requests),
                                      saved = std::move(saved),
                                      done = std::move(done)](std::span<const array> slots) mutable {
    finish();
    std::vector<std::pair<held_request, result<message<proto::Exchanged>>>> ready;
    for (held_request& request : requests) {
      if (request.content->body.has_save()) {
        write(request, saved, slots);
      } else {
        result<message<proto::Exchanged>> made = answer(*request.content);
        ready.emplace_back(std::move(request), std::move(made));
      }
    }
    done([ready = std::move(ready)]() mutable {
      std::ranges::for_each(ready, [](auto& one) { one.first.reply(std::move(one.second)); });
    });
  });
}

void piece_holder::write(const held_request& request, std::vector<piece_values> pieces,
                         std::span<const array> slots) const {
  for (piece_values& values : pieces) {
    for (const shard_layout::segment& home : layout_->segments_of(values.piece)) {
      const std::span own = slots.first(home.slots.size());
      values.segments.emplace_back(own.begin(), own.end());
      slots = slots.subspan(own.size());
    }
  }
  self_.node()
      .offload(
          [&files = self_.node().disk(), order = request.content->body.save(), layout = layout_,
           values = shard_snapshot{std::move(pieces), store_.share_rows()}]() mutable {
            message<proto::Exchanged> made;
            *made.body.mutable_saved() = write_shard(files, order, *layout, std::move(values));
            return made;
          },
          offload_start::at_once)
      .then_result(self_, request.reply);
}

}  // namespace troupe
