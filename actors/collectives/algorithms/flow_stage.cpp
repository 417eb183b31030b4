#include <troupe/actors/collectives/algorithms/flow_stage.hpp>

namespace troupe {
namespace {

void take_from_branches(flow_stage& made, const flow_routes& routes, int position) {
  std::vector<std::int64_t> leaves;
  routes.for_each_branch(position, [&](int branch, int first, int ranks) {
    made.inlets.push_back({.from = branch, .partial = ranks > 1, .first_rank = first});
    leaves.push_back(first);
  });
  if (leaves.size() > 1 || position == routes.whole.owner) {
    made.tree.emplace(leaves);
    made.partial = position != routes.whole.owner;
  }
}

/// The origin has the data already, and serves its own branches.
void give_to_branches(flow_stage& made, const flow_routes& routes, int position) {
  routes.for_each_branch(position, [&](int branch, int, int) {
    if (branch == position) {
      made.delivers = true;
    } else if (branch != routes.whole.origin) {
      made.outlets.push_back({.to = branch});
    }
  });
}

}  // namespace

void add_stages(const participants& members, int position, std::uint32_t number, const flow& whole,
                std::vector<flow_stage>& stages) {
  const flow_routes routes{members, whole};
  const bool reduces = whole.origin == flow::everyone;
  const bool spreads = whole.receiver == flow::everyone;
  const auto add = [&](std::optional<int> from) -> flow_stage& {
    flow_stage& made = stages.emplace_back(number, whole);
    from ? made.inlets.push_back({.from = *from}) : take_from_branches(made, routes, position);
    return made;
  };

  if (position == whole.owner) {
    flow_stage& made = add(reduces ? std::nullopt : std::optional{whole.origin});
    if (spreads) {
      give_to_branches(made, routes, position);
    } else if (whole.receiver == position) {
      made.delivers = true;
    } else {
      made.outlets.push_back({.to = whole.receiver});
    }
    return;
  }
  if (position == members.hub()) {
    return;
  }
  if (whole.origin == position) {
    flow_stage& made = add(position);
    made.outlets.push_back({.to = whole.owner});
    if (spreads) {
      give_to_branches(made, routes, position);
    }
    return;
  }
  if (reduces) {
    flow_stage& made = add(std::nullopt);
    made.outlets.push_back({.to = routes.parent_of(position)});
    made.round_trip = spreads && !made.tree && made.outlets.front().to == whole.owner;
  }
  if (spreads) {
    give_to_branches(add(routes.parent_of(position)), routes, position);
  } else if (whole.receiver == position) {
    add(whole.owner).delivers = true;
  }
}

}  // namespace troupe
