// From Python's description of one call to a request.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "api/request.hpp"

namespace kloss::python {

/// Python's arguments of one call. The dictionaries go by the keys of the table of fields, and what
/// they lack keeps its default.
struct Arguments {
  nanobind::dict tensors;
  nanobind::dict results;  ///< made for the call, so they need no checks
  nanobind::dict options;
  /// None if Python has made sure that `array_of` can take each tensor, and the library read it.
  nanobind::handle device;
};

/// Nothing if there is a `device`, and a tensor is not a usual one on it.
std::optional<detail::Request> request_of(detail::Verb verb, Memory memory,
                                          const Arguments& arguments);

/// Adds what Python needs to know of the table: the names of its enumerators, terms and options.
void export_names(nanobind::module_& module);

}  // namespace kloss::python
