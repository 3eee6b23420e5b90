#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kloss/communicator.hpp"

namespace kloss::perf {

/// The ranks of a run. MPI starts only under a launcher, or if a flag names a transport.
class World {
 public:
  World(int& argc, char**& argv);
  World(const World&) = delete;
  ~World();

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Null for "none".
  Communicator* communicator(const std::string& transport);

  // Element by element, over the ranks.
  std::vector<double> sum(std::vector<double> values) const {
    return reduce(std::move(values), false);
  }
  std::vector<double> largest(std::vector<double> values) const {
    return reduce(std::move(values), true);
  }

  /// After a failure on one rank, the others would wait for it for ever.
  void abort_if_shared() const;

 private:
  std::vector<double> reduce(std::vector<double> values, bool largest) const;

  bool started_ = false;
  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<void> nccl_;
  std::map<std::string, std::unique_ptr<Communicator>> communicators_;
};

}  // namespace kloss::perf
