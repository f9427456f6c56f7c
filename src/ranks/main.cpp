// tokenmill-rank: the program that the engine starts for each rank. It takes no arguments.

#include <cstdio>
#include <exception>

#include "tokenmill/parallel.h"

int main() {
  try {
    tokenmill::serve_launched_rank();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tokenmill-rank: %s\n", error.what());
    return 1;
  }
}
