#pragma once

// Messages whose arrays stay on the sender's GPU, until the receiver fetches them from card to card. Their
// bodies have a proto::CardLoan named `cards`. These functions need the loop lock.

#include <troupe/actors/devices/cards/card_links.hpp>

namespace troupe {

/// The positions `[first, end)` of the arrays that the receiver writes.
using target_positions = std::pair<std::size_t, std::size_t>;

/// Lends those of the arrays that are on a GPU, or else replaces them with copies on the host. Targets must
/// be where a mesh carries them.
[[nodiscard]] std::optional<proto::CardLoan> lend_cards(card_links& links, node& home, std::uint64_t receiver,
                                                        std::vector<array>& arrays, target_positions targets);

/// `call_async` with no time limit. Its future is ready only when NCCL has let go of the arrays.
template <class Interface, class Request>
[[nodiscard]] future<reply_of<Interface, Request>> call_lending_cards(node& home, const Interface& receiver,
                                                                      std::uint64_t its_node,
                                                                      message<Request> request,
                                                                      target_positions targets = {}) {
  const std::shared_ptr<card_links> links = its_node != home.id() ? card_links::if_started(home) : nullptr;
  const std::optional<proto::CardLoan> loan =
      links ? lend_cards(*links, home, its_node, request.arrays, targets) : std::nullopt;
  if (!loan) {
    return call_async(home, receiver, std::move(request), no_time_limit);
  }
  *request.body.mutable_cards() = *loan;
  return call_async(home, receiver, std::move(request), no_time_limit)
      .then_result([links, ticket = loan->ticket()](result<reply_of<Interface, Request>> answer) {
        return links->end_loan(ticket).then(
            [answer = std::move(answer)]() mutable { return std::move(answer).value(); });
      });
}

/// The receiver's side.
class borrowed_cards {
public:
  /// Gives `arrays` memory at `where` in place of those that were lent. That of targets counts as lent.
  borrowed_cards(node& home, proto::CardLoan loan, std::vector<array>& arrays, array_copier::place where);

  /// Fills all but the targets.
  [[nodiscard]] future<void> fetch() { return move(std::exchange(sources_, {}), false); }
  [[nodiscard]] future<void> write_targets() { return move(std::exchange(targets_, {}), true); }

private:
  [[nodiscard]] future<void> move(std::vector<card_links::part> parts, bool writes) const;

  std::shared_ptr<card_links> links_;
  proto::CardLoan loan_;
  std::vector<card_links::part> sources_;
  std::vector<card_links::part> targets_;
};

}  // namespace troupe
