#pragma once

#include <troupe/runtime/links/tls.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/settings/job_settings.hpp>

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace troupe {

/// What all of a node's connections are secured with.
class link_security {
public:
  /// `job` must outlive it. Its secret is first needed by a connection. Throws if its certificates are bad.
  explicit link_security(const job_settings& job)
      : job_{job}, certificates_{job.tls.empty() ? std::nullopt : std::optional<tls_context>{job.tls}} {}

  [[nodiscard]] const std::string& secret() const noexcept { return job_.secret; }
  [[nodiscard]] bool allows_plain_text() const noexcept { return job_.plain_text; }

  /// Null unless the job has some.
  [[nodiscard]] const tls_context* certificates() const { return certificates_ ? &*certificates_ : nullptr; }

  /// Those, or else the key from the secret.
  [[nodiscard]] const tls_context& tls();

private:
  const job_settings& job_;
  std::optional<tls_context> certificates_;
  std::optional<tls_context> keyed_;
};

/// Both ends of a new connection prove that they know the job's secret, without sending it:
///
///     acceptor:  "TROUPE", version, terms, nonce, 0
///     dialler:   "TROUPE", version, terms, nonce, ticket
///     both:      the TLS handshake, if the terms call for it. The rest is inside it
///     dialler:   HMAC-SHA256(secret, "dialler", both greetings, and the TLS session's mark)
///     acceptor:  HMAC-SHA256(secret, "acceptor", and the same)
///
/// There is TLS with certificates, and else if either end sees that the connection leaves its host, unless
/// both allow plain text. An end's own terms suffice for that, so a forged greeting cannot turn TLS off.
///
/// Every part of ours has a fixed size, so a stranger's bytes reach no parser of ours. The dialler proves
/// first, so a stranger who connects gets nothing to guess the secret from. The mark keeps someone who has
/// only a certificate from passing the proofs on between two sessions.
class handshake {
public:
  static constexpr std::uint16_t protocol_version = 3;

  /// A dialler's `ticket` is 0, unless the connection is a further one of a link.
  handshake(environment& home, link_role role, link_security& security, std::uint64_t ticket = 0);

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

  /// The bits of a greeting's terms.
  static constexpr unsigned has_certificates = 1;
  static constexpr unsigned leaves_host = 2;
  static constexpr unsigned allows_plain_text = 4;

  /// Every version must keep its size and its first two fields, to be told that it differs.
  struct greeting {
    std::array<char, 6> magic{'T', 'R', 'O', 'U', 'P', 'E'};
    std::uint16_t version = protocol_version;
    std::uint8_t terms = 0;
    std::array<std::byte, 31> nonce{};
    std::uint64_t ticket = 0;
  };
  using proof = std::array<std::byte, 32>;

  [[nodiscard]] proof proof_of(link_role prover) const;
  void queue(std::span<const std::byte> bytes) { output_.insert(output_.end(), bytes.begin(), bytes.end()); }
  void greet(const stream& connection);
  void check_greeting(const stream& connection);
  bool secure(std::unique_ptr<stream>& connection);
  void check_proof();
  bool exchange(std::unique_ptr<stream>& connection);

  link_role role_;
  link_security& security_;
  bool has_greeted_ = false;
  bool encrypts_ = false;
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
