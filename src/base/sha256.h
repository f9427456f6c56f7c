#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <span>

namespace tokenmill {

using Sha256 = std::array<unsigned char, 32>;

// Of the parts, one after another.
Sha256 sha256(std::initializer_list<std::span<const std::byte>> parts);

}  // namespace tokenmill
