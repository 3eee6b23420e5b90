// From Python's description of one call to a request.
#pragma once

#include <nanobind/nanobind.h>

#include "api/request.hpp"

namespace kloss::python {

/// The address, the type's number, the rank, both extents and both strides.
Output array_of(nanobind::handle description, Memory memory);

/// Both dictionaries go by the keys of the table of fields. What they lack keeps its default.
detail::Request request_of(detail::Verb verb, Memory memory, const nanobind::dict& arrays,
                           const nanobind::dict& options);

/// Adds what Python needs to know of the table: the names of its enumerators, terms and options.
void export_names(nanobind::module_& module);

}  // namespace kloss::python
