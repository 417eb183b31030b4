#include <troupe/actors/training/director/run_parts.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/membership/head_calls.hpp>

namespace troupe {
namespace {

constexpr const char* parts_key = "troupe/runs";

}  // namespace

proto::RunParts& own_run_parts(node& home) {
  static const node_local<proto::RunParts> parts;
  proto::RunParts& own = parts.on(home);
  tell_new_heads(home, parts_key, [&own] { return own.SerializeAsString(); });
  return own;
}

run_history run_history::of(node& head, int run) {
  run_history found;
  for (const auto& [node, note] : recollections(head, parts_key)) {
    proto::RunParts parts;
    parts.ParseFromString(note);
    if (parts.keepers().contains(run)) {
      *found.keepers.add_keepers() = parts.keepers().at(run);
    }
    if (!parts.by_run().contains(run)) {
      continue;
    }
    const proto::RunParts::Part& part = parts.by_run().at(run);
    (part.has_end() ? found.dismissed : found.enrolled).insert(node);
    if (part.has_end() && (!found.end || part.end().code() == 0)) {
      found.end = part.end().code() == 0 ? result<void>{} : from_proto(part.end());
    }
  }
  return found;
}

}  // namespace troupe
