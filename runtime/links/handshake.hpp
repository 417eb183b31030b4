#pragma once

#include <troupe/runtime/environment.hpp>

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace troupe {

enum class link_role : std::uint8_t { dialler, acceptor };

/// Both ends of a new connection prove that they know the job's secret, without sending it:
///
///     acceptor:  "TROUPE", version, nonce, 0
///     dialler:   "TROUPE", version, nonce, ticket, HMAC-SHA256(secret, "dialler" and both greetings)
///     acceptor:  HMAC-SHA256(secret, "acceptor" and both greetings)
///
/// Every part has a fixed size, so a stranger's bytes reach no parser. The dialler proves first, so a
/// stranger who connects gets nothing to guess the secret from.
class handshake {
public:
  static constexpr std::uint16_t protocol_version = 1;

  /// A dialler's `ticket` is 0, unless the connection is to be the tcp lane or the pulse of a link.
  handshake(environment& home, link_role role, std::string secret, std::uint64_t ticket = 0);

  /// Reads and writes what it can, and returns whether both sides have proved the secret.
  result<bool> advance(stream& connection);

  /// Whether the other end has greeted, and so is a Troupe node.
  [[nodiscard]] bool greeted() const noexcept { return stage_ != stage::greeting; }

  [[nodiscard]] std::uint64_t ticket() const noexcept {
    return role_ == link_role::dialler ? mine_.ticket : theirs_.ticket;
  }

private:
  enum class stage : std::uint8_t { greeting, proof, done };

  struct greeting {
    std::array<char, 6> magic{'T', 'R', 'O', 'U', 'P', 'E'};
    std::uint16_t version = protocol_version;
    std::array<std::byte, 32> nonce{};
    std::uint64_t ticket = 0;
  };
  using proof = std::array<std::byte, 32>;

  [[nodiscard]] proof proof_of(link_role prover) const;
  void queue(std::span<const std::byte> bytes) { output_.insert(output_.end(), bytes.begin(), bytes.end()); }
  void finish_stage();
  bool exchange(stream& connection);

  link_role role_;
  std::string secret_;
  stage stage_ = stage::greeting;
  greeting mine_;
  greeting theirs_;
  proof their_proof_{};
  std::size_t received_ = 0;  // Of the current stage's part.
  std::vector<std::byte> output_;
};

}  // namespace troupe
