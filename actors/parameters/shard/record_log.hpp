#pragma once

#include <troupe/messages/schemas/parameters.pb.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>

namespace troupe {

/// The records of a shard's last updates, with which it answers pushes that come again.
class record_log {
public:
  /// A plain client may repeat a push until it has made this many more.
  static constexpr std::int64_t remembered_pushes = 64;

  /// The number of a push, and its id.
  using push_name = std::pair<std::int64_t, std::int64_t>;

  /// It keeps the last `depth` numbers of each stream.
  explicit record_log(std::int64_t depth) : depth_{depth} {}

  void add(const proto::Record& record) {
    for (const auto& [trainer, id] : record.ids()) {
      note_push(trainer, {record.number(), id});
    }
    const int stream = record.streams(0);
    records_.try_emplace({stream, record.number()}, record);
    const auto end = records_.upper_bound({stream, std::numeric_limits<std::int64_t>::max()});
    records_.erase(records_.lower_bound({stream, 0}),
                   records_.upper_bound({stream, std::prev(end)->second.number() - depth_}));
  }

  void add(const google::protobuf::RepeatedPtrField<proto::Record>& records) {
    for (const proto::Record& record : records) {
      add(record);
    }
  }

  /// The trainer's newest push that some shard is known to have applied, or zeros.
  [[nodiscard]] push_name last_push(int trainer) const {
    const auto found = last_pushes_.find(trainer);
    return found != last_pushes_.end() ? found->second : push_name{};
  }
  void note_push(int trainer, const push_name& push) {
    last_pushes_[trainer] = std::max(last_push(trainer), push);
  }

  /// By the push's first stream. Null if there is none.
  [[nodiscard]] const proto::Record* find(int stream, std::int64_t number) const {
    const auto found = records_.find({stream, number});
    return found != records_.end() ? &found->second : nullptr;
  }

  void write_to(google::protobuf::RepeatedPtrField<proto::Record>& list) const {
    for (const auto& [key, record] : records_) {
      *list.Add() = record;
    }
  }

private:
  std::int64_t depth_;
  std::map<std::pair<int, std::int64_t>, proto::Record> records_;
  std::map<int, push_name> last_pushes_;
};

}  // namespace troupe
