#pragma once

#include <troupe/runtime/links/stream.hpp>

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

struct ssl_ctx_st;

namespace troupe {

enum class link_role : std::uint8_t { dialler, acceptor };

/// TLS 1.3 over another stream. After a write that returned 0, the next must start with the same bytes.
class tls_stream : public stream {
public:
  using session_mark = std::array<std::byte, 32>;

  /// Goes on with the TLS handshake, and returns whether it is over. Reading does so too.
  virtual result<bool> establish() = 0;

  /// The same at both ends of this session, and for no other.
  [[nodiscard]] virtual session_mark mark() const = 0;
};

/// What a node shows in a TLS handshake and demands of its peers: certificates, or a key that both know.
class tls_context {
public:
  using shared_key = std::array<unsigned char, 32>;

  static constexpr const char* authority_file = "ca.crt";
  static constexpr const char* certificate_file = "tls.crt";
  static constexpr const char* key_file = "tls.key";

  /// One key of AES-GCM is good for 2^24.5 records, which a training run sends in minutes.
  static constexpr std::uint64_t default_records_per_key = std::uint64_t{1} << 22U;

  /// Throws unless a peer with the same authorities would accept what is in the folder.
  explicit tls_context(const std::filesystem::path& folder,
                       std::uint64_t records_per_key = default_records_per_key);

  /// With a pre-shared key that is derived from `secret`. Each session also exchanges keys of its own, so
  /// traffic that was recorded stays closed to someone who learns the secret later.
  [[nodiscard]] static tls_context keyed_by(std::string_view secret);

  [[nodiscard]] std::unique_ptr<tls_stream> wrap(std::unique_ptr<stream> plain, link_role role) const;

private:
  explicit tls_context(std::uint64_t records_per_key);

  std::shared_ptr<ssl_ctx_st> context_;
  std::shared_ptr<const shared_key> key_;  // Null with certificates.
  std::uint64_t records_per_key_;
};

}  // namespace troupe
