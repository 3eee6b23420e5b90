// Runs problems through the library and compares every element with the reference.
#pragma once

#include <gtest/gtest.h>

#include <string_view>

#include "support/machine.hpp"
#include "support/stored_problem.hpp"

namespace kloss::test {

/// The problem as the layout's types can hold it.
Problem rounded(Problem problem, const Layout& layout);

/// Prints the first few elements that miss their tolerance.
void expect_close(std::string_view what, const std::vector<reference::Value>& expected,
                  const std::vector<double>& actual, Type type = Type::float32);

/// Compares everything that the layout asks for.
void expect_results(const Problem& problem, const reference::Result& expected,
                    const Observed& observed, const Layout& layout);

Observed run(const Place& place, const Problem& problem, const Layout& layout = {},
             ContextOptions options = {});

/// Checks the problem in each place and each layout. All layouts have the same types.
void expect_matches_reference(const Problem& problem, const std::vector<Layout>& layouts,
                              const std::vector<Place>& where = places());

/// Both ways to a gradient; with and without the outputs that select the general kernels; aligned
/// and not.
std::vector<Layout> main_layouts(Type type = Type::float32);

}  // namespace kloss::test
