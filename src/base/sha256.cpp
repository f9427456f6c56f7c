#include "base/sha256.h"

// OpenSSL's newer interface would link most of the library in.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

namespace tokenmill {

Sha256 sha256(std::initializer_list<std::span<const std::byte>> parts) {
  SHA256_CTX context;
  SHA256_Init(&context);
  for (const std::span<const std::byte> part : parts) {
    SHA256_Update(&context, part.data(), part.size());
  }
  Sha256 digest;
  SHA256_Final(digest.data(), &context);
  return digest;
}

}  // namespace tokenmill
