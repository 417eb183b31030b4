#pragma once

#include <troupe/runtime/environment.hpp>
#include <troupe/runtime/links/tls.hpp>

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace troupe {

/// Both ends of a new connection prove that they know the job's secret, without sending it:
///
///     acceptor:  "TROUPE", version, whether TLS follows, nonce, 0
///     dialler:   "TROUPE", version, whether TLS follows, nonce, ticket
///     both:      the TLS handshake, if the job has certificates. The rest is inside it
///     dialler:   HMAC-SHA256(secret, "dialler", both greetings, and the TLS session's mark)
///     acceptor:  HMAC-SHA256(secret, "acceptor", and the same)
///
/// Every part of ours has a fixed size, so a stranger's bytes reach no parser of ours. The dialler proves
/// first, so a stranger who connects gets nothing to guess the secret from. The mark keeps someone who has
/// only a certificate from passing the proofs on between two sessions.
class handshake {
public:
  static constexpr std::uint16_t protocol_version = 1;

  /// A dialler's `ticket` is 0, unless the connection is to be the tcp lane or the pulse of a link. `tls` may
  /// be null.
  handshake(environment& home, link_role role, std::string secret, const tls_context* tls,
            std::uint64_t ticket = 0);

  /// Reads and writes what it can, and returns whether both sides have proved the secret. It may wrap the
  /// stream in TLS.
  result<bool> advance(std::unique_ptr<stream>& connection);

  /// Whether the other end has sent as much as a greeting.
  [[nodiscard]] bool greeted() const noexcept { return stage_ != stage::greeting; }
  [[nodiscard]] bool succeeded() const noexcept { return stage_ == stage::done; }

  [[nodiscard]] std::uint64_t ticket() const noexcept {
    return role_ == link_role::dialler ? mine_.ticket : theirs_.ticket;
  }

private:
  enum class stage : std::uint8_t { greeting, securing, proof, done };

  /// Every version must keep its size and its first two fields, to be told that it differs.
  struct greeting {
    std::array<char, 6> magic{'T', 'R', 'O', 'U', 'P', 'E'};
    std::uint16_t version = protocol_version;
    std::uint8_t encrypts = 0;
    std::array<std::byte, 31> nonce{};
    std::uint64_t ticket = 0;
  };
  using proof = std::array<std::byte, 32>;

  [[nodiscard]] proof proof_of(link_role prover) const;
  void queue(std::span<const std::byte> bytes) { output_.insert(output_.end(), bytes.begin(), bytes.end()); }
  void check_greeting();
  bool secure(std::unique_ptr<stream>& connection);
  void check_proof();
  bool exchange(std::unique_ptr<stream>& connection);

  link_role role_;
  std::string secret_;
  const tls_context* tls_;
  tls_stream* session_ = nullptr;
  tls_stream::session_mark mark_{};
  stage stage_ = stage::greeting;
  greeting mine_;
  greeting theirs_;
  proof their_proof_{};
  std::size_t received_ = 0;  // Of the current stage's part.
  std::vector<std::byte> output_;
};

}  // namespace troupe
