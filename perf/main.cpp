// Times kloss against a floor that is measured in the same run.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>

#include "build_facts.hpp"
#include "table_reporter.hpp"
#include "workload.hpp"

namespace kloss::perf {
namespace {

struct Flags {
  bool host = false;
  int samples = 21;
  std::vector<std::pair<std::string, std::string>> settings;
};

void print_help() {
  std::cout << "usage: kloss_perf [--host] [--samples=N] [case flags] [--benchmark_... flags]\n"
               "With no case flag it times the standard cases. Each flag takes a list, such as\n"
               "--vocab=32000,128256, and every combination is timed. Under mpiexec or srun\n"
               "the vocabulary is split over the ranks, and each time is the slowest rank's.\n"
            << Case::help
            << "  --host        use the host's execution space, even if Kokkos has a device\n"
               "  --samples=    timings for each case; their median is reported (21)\n"
               "  --benchmark_out=FILE  also writes Google Benchmark's JSON\n";
}

Flags read_flags(int argc, char** argv) {
  Flags flags;
  for (const std::string word : std::vector(argv + 1, argv + argc)) {
    const std::size_t equals = word.find('=');
    if (word == "--host") {
      flags.host = true;
    } else if (!word.starts_with("--") || equals == std::string::npos) {
      throw std::invalid_argument("'" + word + "' is not of the form --flag=value");
    } else if (word.starts_with("--samples=")) {
      flags.samples = static_cast<int>(count("samples", word.substr(equals + 1)));
    } else {
      flags.settings.emplace_back(word.substr(2, equals - 2), word.substr(equals + 1));
    }
  }
  return flags;
}

std::vector<Case> chosen_cases(const Flags& flags, Memory memory, int ranks) {
  if (flags.settings.empty()) return standard_cases(memory, ranks);
  std::vector<Case> cases{default_case(memory, ranks)};
  for (const auto& [key, list] : flags.settings) {
    std::vector<Case> product;
    for (const Case& each : cases) {
      std::istringstream values(list + ",");
      for (std::string value; std::getline(values, value, ',');) {
        product.emplace_back(each).set(key, value);
      }
    }
    cases = product;
  }
  return cases;
}

double median_ms(std::vector<Sample> samples, double Sample::*part) {
  const auto middle = samples.begin() + static_cast<std::ptrdiff_t>(samples.size() / 2);
  std::nth_element(samples.begin(), middle, samples.end(),
                   [&](const Sample& a, const Sample& b) { return a.*part < b.*part; });
  return 1e3 * ((*middle).*part);
}

void measure(benchmark::State& state, const Machine& machine, World& world, const Case& shape) {
  const std::unique_ptr<Workload> workload =
      (shape.hidden > 0 ? linear_workload : stored_workload)(machine, world, shape);
  workload->verify();
  workload->sample();
  std::vector<Sample> samples;
  for ([[maybe_unused]] auto iteration : state) {
    state.SetIterationTime(samples.emplace_back(workload->sample()).call);
  }
  auto& counters = state.counters;
  counters["time_ms"] = median_ms(samples, &Sample::call);
  counters["floor_ms"] = median_ms(samples, &Sample::floor);
  counters["ratio"] = counters["time_ms"] / counters["floor_ms"];
  counters["extra_MiB"] = static_cast<double>(workload->extra_bytes()) / (1 << 20);
  counters["compute_ms"] = median_ms(samples, &Sample::compute);
  counters["collective_ms"] = median_ms(samples, &Sample::collective);
  counters["target"] = shape.target;
}

std::string processor_name() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    if (line.starts_with("model name"))
      return line.substr(std::min(line.size(), line.find(':') + 2));
  }
  return "unknown";
}

void record_facts(const Machine& machine, const World& world) {
  const std::pair<std::string, std::string> facts[] = {
      {"commit", commit},
      {"backend", machine.context({}).description()},
      {"processor", processor_name()},
      {"kokkos", kokkos_configuration},
      {"compiler", compiler},
      {"ranks", std::to_string(world.size())}};
  for (const auto& [name, value] : facts) {
    benchmark::AddCustomContext(name, value);
    if (world.rank() == 0) std::cout << name << ": " << value << '\n';
  }
}

// Otherwise each task would time the whole vocabulary, and write the same file.
void require_one_job(const World& world) {
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  if (world.size() > 1 || tasks == nullptr || std::string_view(tasks) == "1") return;
  throw std::runtime_error("srun's " + std::string(tasks) +
                           " tasks are not one MPI job. Build with MPI, and set SLURM_MPI_TYPE to "
                           "what it speaks, such as pmix or pmi2");
}

int run(const Machine& machine, World& world, const Flags& flags) {
  int failures = 0;
  for (const Case& shape : chosen_cases(flags, machine.memory(), world.size())) {
    const auto guarded = [&, shape](benchmark::State& state) {
      try {
        measure(state, machine, world, shape);
      } catch (const std::exception& error) {
        std::cerr << shape.name() << ": " << error.what() << '\n';
        world.abort_if_shared();
        state.SkipWithError(error.what());
        ++failures;
      }
    };
    benchmark::RegisterBenchmark(shape.name().c_str(), guarded)
        ->UseManualTime()
        ->Iterations(flags.samples)
        ->Unit(benchmark::kMillisecond);
  }
  record_facts(machine, world);
  TableReporter table(world.size() > 1);
  std::ostringstream unseen;
  if (world.rank() > 0) table.SetOutputStream(&unseen);
  benchmark::RunSpecifiedBenchmarks(&table);
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace kloss::perf

int main(int argc, char** argv) {
  using namespace kloss::perf;
  try {
    World world(argc, argv);
    require_one_job(world);
    // Only one rank writes the file.
    const auto is_file = [](std::string_view word) { return word.starts_with("--benchmark_out="); };
    if (world.rank() > 0)
      argc = static_cast<int>(std::remove_if(argv, argv + argc, is_file) - argv);
    benchmark::Initialize(&argc, argv, print_help);
    const Flags flags = read_flags(argc, argv);
    return with_machine(flags.host,
                        [&](const Machine& machine) { return run(machine, world, flags); });
  } catch (const std::exception& error) {
    std::cerr << "kloss_perf: " << error.what() << ". See --help.\n";
    return 2;
  }
}
