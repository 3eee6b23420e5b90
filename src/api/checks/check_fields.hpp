#pragma once

#include "api/checks/checker.hpp"
#include "rows/block.hpp"
#include "rows/ranks.hpp"

namespace kloss::detail {

/// Checks each field of the table, and the sizes that the fields share. Sets the block's extents,
/// and returns the vocabulary's size.
std::int64_t check_fields(const Request& request, Checker& checker, const Ranks* ranks,
                          Block& block);

/// Checks what the function of token_loss has returned for a block of `rows` rows.
void check_token_losses(const Request& request, const TokenLosses& results, std::int64_t rows,
                        Checker& checker);

}  // namespace kloss::detail
