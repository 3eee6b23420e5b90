// From Python's description of one call to the C++ API's arguments.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "kloss/kloss.hpp"

namespace kloss::python {

/// The address, the type's number, the rank, both extents and both strides.
Output array_of(nanobind::handle description, Memory memory);

class Call {
 public:
  /// `arrays` describes tensors by name, and `settings` is a kloss._settings.Settings.
  Call(std::string verb, bool on_device, const nanobind::dict& arrays, nanobind::handle settings);

  void run(Context& context) const;

 private:
  std::string verb_;
  Logits logits_;
  Targets targets_;
  Objective objective_;
  Outputs outputs_;
  Output saved_;
  Upstream upstream_;
  Gradient gradient_;
};

}  // namespace kloss::python
