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
  bool forces_fast_paths = false;  ///< even where float32 logits would be faster
  bool has_fused_producer = false;
};

/// Each schedule of the host and, if there is one, of the device.
const std::vector<Place>& places();

/// One for each producer: the portable one on the host and on the device, and any fused one.
const std::vector<Place>& producer_places();

Context make_context(const Place& place, ContextOptions options = {});

int host_threads();

std::shared_ptr<char> allocate(Memory memory, std::size_t bytes);

/// Both wait for all queued work.
void upload(Memory memory, char* target, const char* source, std::size_t bytes);
void download(Memory memory, char* target, const char* source, std::size_t bytes);

/// Starts Kokkos, runs the tests, and stops it.
int run_tests(int argc, char** argv);

}  // namespace kloss::test
