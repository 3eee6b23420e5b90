// The back ends of this build, without Kokkos in the header: a test that includes only this is
// compiled by the host compiler, and runs on all of them.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "kloss/kloss.hpp"

namespace kloss::test {

struct Place {
  std::string name;
  Memory memory;
  Schedule schedule;
  int host_team_size = 1;
  bool plain_epilogue = false;
};

/// Each schedule of the host and, if there is one, of the device.
const std::vector<Place>& places();

/// Those with an epilogue GEMM: the host with one in plain loops, and the device if it has one.
const std::vector<Place>& epilogue_places();

Context make_context(const Place& place, ContextOptions options = {});

int host_threads();

std::shared_ptr<char> allocate(Memory memory, std::size_t bytes);

/// Both wait for all queued work.
void upload(Memory memory, char* target, const char* source, std::size_t bytes);
void download(Memory memory, char* target, const char* source, std::size_t bytes);

/// Starts Kokkos, runs the tests, and stops it.
int run_tests(int argc, char** argv);

}  // namespace kloss::test
