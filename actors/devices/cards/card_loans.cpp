#include <troupe/actors/devices/cards/card_loans.hpp>
#include <troupe/messages/arrays/array_header.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>

namespace troupe {

std::optional<proto::CardLoan> lend_cards(card_links& links, node& home, std::uint64_t receiver,
                                          std::vector<array>& arrays, target_positions targets) {
  const array_copier copier{home};
  std::optional<proto::CardLoan> loan;
  std::vector<array> lent;
  for (std::size_t position = 0; position < arrays.size(); ++position) {
    array& memory = arrays[position];
    if (!array_view{memory}.on_gpu()) {
      continue;
    }
    const array_copier::place card = copier.place_of(memory);
    const std::optional mesh = loan ? loan->mesh() : links.mesh_to(receiver, card);
    if (!mesh || !links.carries(*mesh, card)) {
      memory = copier.copy_of(memory);
      continue;
    }
    (loan ? *loan : loan.emplace()).set_mesh(*mesh);
    proto::CardLoan::Entry& entry = *loan->add_arrays();
    entry.set_position(static_cast<int>(position));
    write_spec(memory.spec(), *entry.mutable_spec());
    entry.set_is_target(targets.first <= position && position < targets.second);
    copier.wait_for(memory);
    lent.push_back(std::exchange(memory, {}));
  }
  if (loan) {
    loan->set_node(home.id());
    loan->set_ticket(home.random_number());
    links.lend(loan->ticket(), std::move(lent));
  }
  return loan;
}

borrowed_cards::borrowed_cards(node& home, proto::CardLoan loan, std::vector<array>& arrays,
                               array_copier::place where)
    : links_{card_links::of(home)}, loan_{std::move(loan)} {
  for (const bool of_targets : {false, true}) {  // Apart, since a replica keeps its sums.
    std::vector<int> numbers;
    std::vector<array_spec> specs;
    for (int number = 0; number < loan_.arrays_size(); ++number) {
      if (loan_.arrays(number).is_target() == of_targets) {
        numbers.push_back(number);
        specs.push_back(read_spec(loan_.arrays(number).spec()));
      }
    }
    const std::vector<array> rooms =
        carve(specs, [&](array_spec all) { return links_->take_room(where, std::move(all)); });
    for (std::size_t i = 0; i < rooms.size(); ++i) {
      arrays.at(loan_.arrays(numbers[i]).position()) = of_targets ? array_sharing::lend(rooms[i]) : rooms[i];
      (of_targets ? targets_ : sources_).push_back({numbers[i], 0, rooms[i]});
    }
  }
}

future<void> borrowed_cards::move(std::vector<card_links::part> parts, bool writes) const {
  return links_->move(loan_.mesh(), loan_.node(), loan_.ticket(), std::move(parts), writes);
}

}  // namespace troupe
