#include "support/machine.hpp"

#include <gtest/gtest.h>

#include <Kokkos_Core.hpp>

#include "support/inside.hpp"
#include "support/tool_events.hpp"

namespace kloss::test {
namespace {

using Host = Kokkos::DefaultHostExecutionSpace;
using Device = Kokkos::DefaultExecutionSpace;

template <class T, class Space>
using Bytes = Kokkos::View<T*, typename Space::memory_space>;

template <class Space>
std::shared_ptr<char> allocate_in(std::size_t bytes) {
  const auto owner = std::make_shared<Bytes<char, Space>>(
      Kokkos::view_alloc(Kokkos::WithoutInitializing, "test::array"), bytes);
  return {owner, owner->data()};
}

template <class To, class From>
void copy(char* target, const char* source, std::size_t bytes) {
  Kokkos::deep_copy(Bytes<char, To>(target, bytes), Bytes<const char, From>(source, bytes));
}

ToolEvents events;
std::int64_t live_bytes = 0;
bool next_is_chained = false;

}  // namespace

const std::vector<Place>& places() {
  static const std::vector<Place> all = [] {
    std::vector<Place> list{{"host", Memory::host, Schedule::automatic},
                            {"host, portable", Memory::host, Schedule::portable}};
    if (!std::is_same_v<Host, Device>) {
      list.push_back({"device", Memory::device, Schedule::automatic});
      list.push_back({"device, portable", Memory::device, Schedule::portable});
    }
    return list;
  }();
  return all;
}

const std::vector<Place>& producer_places() {
  static const std::vector<Place> all = [] {
    std::vector<Place> list;
    for (Place place : places()) {
      place.forces_fast_paths = true;
      place.has_fused_producer = has_fused_producer(make_context(place));
      if (place.has_fused_producer || place.schedule == Schedule::portable) list.push_back(place);
    }
    return list;
  }();
  return all;
}

// NOLINTBEGIN(bugprone-branch-clone,misc-redundant-expression): the device may be the host
Context make_context(const Place& place, ContextOptions options) {
  options.schedule = place.schedule;
  Context context =
      place.memory == Memory::host ? Context(Host(), options) : Context(Device(), options);
  fit_out(context, place);
  return context;
}

int host_threads() { return Host().concurrency(); }

std::shared_ptr<char> allocate(Memory memory, std::size_t bytes) {
  return memory == Memory::host ? allocate_in<Host>(bytes) : allocate_in<Device>(bytes);
}

void upload(Memory memory, char* target, const char* source, std::size_t bytes) {
  (memory == Memory::host ? copy<Host, Host> : copy<Device, Host>)(target, source, bytes);
}

void download(Memory memory, char* target, const char* source, std::size_t bytes) {
  (memory == Memory::host ? copy<Host, Host> : copy<Host, Device>)(target, source, bytes);
}
// NOLINTEND(bugprone-branch-clone,misc-redundant-expression)

ToolEvents record_events(const std::function<void()>& action) {
  namespace tools = Kokkos::Tools::Experimental;
  events = {};
  live_bytes = 0;
  tools::set_profile_event_callback([](const char* name) {
    next_is_chained = std::string_view(name) == "kloss::chained_launch";
  });
  tools::set_begin_parallel_for_callback([](const char* label, std::uint32_t, std::uint64_t*) {
    events.kernels.emplace_back(label);
    if (std::exchange(next_is_chained, false)) events.chained.emplace_back(label);
  });
  tools::set_begin_fence_callback([](const char* label, std::uint32_t, std::uint64_t*) {
    // Kokkos itself fences around each kernel while a tool listens.
    const std::string_view name = label;
    if (!name.starts_with("Kokkos::Tools")) events.fences.emplace_back(name);
  });
  tools::set_allocate_data_callback(
      [](Kokkos_Profiling_SpaceHandle, const char*, const void*, std::uint64_t bytes) {
        live_bytes += static_cast<std::int64_t>(bytes);
        events.peak_bytes = std::max(static_cast<std::int64_t>(events.peak_bytes), live_bytes);
      });
  tools::set_deallocate_data_callback(
      [](Kokkos_Profiling_SpaceHandle, const char*, const void*, std::uint64_t bytes) {
        live_bytes -= static_cast<std::int64_t>(bytes);
      });
  tools::set_push_region_callback([](const char* name) { events.regions.emplace_back(name); });
  tools::set_pop_region_callback([] { events.regions.emplace_back(); });
  action();
  tools::set_callbacks({});
  return events;
}

int run_tests(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // Listing the tests must work where there is no GPU.
  if (GTEST_FLAG_GET(list_tests)) return RUN_ALL_TESTS();
  setenv("OMP_PROC_BIND", "false", 0);  // or Kokkos advises pinning, in every test
  const Kokkos::ScopeGuard kokkos(argc, argv);
  return RUN_ALL_TESTS();
}

}  // namespace kloss::test
