#include "api/checks/check_fields.hpp"

namespace kloss::detail {
namespace {

bool same_array(const Input& a, const Input& b) {
  return a && a.data == b.data && a.type == b.type && a.rank == b.rank && a.extent == b.extent &&
         (a.stride[0] == b.stride[0] || a.extent[0] < 2) &&
         (a.stride[1] == b.stride[1] || a.extent[1] < 2);
}

/// Sets the block's extents, and returns the vocabulary's size.
std::int64_t set_shape(const Request& request, const Checker& checker, const Ranks* ranks,
                       Block& block) {
  const std::int64_t rows = request.logits.with_rows().extent[0];
  const std::int64_t width = request.logits.width();
  if (rows > most_rows) checker.refuse("`logits` has ", rows, " rows; the most is ", most_rows);
  if (width > most_columns)
    checker.refuse("`logits` has ", width, " columns; the most is ", most_columns);
  const RankShare own = ranks != nullptr ? ranks->own() : RankShare{0, width};
  const std::int64_t total = ranks != nullptr ? ranks->total_width : width;
  if (width != own.width) {
    checker.refuse("`logits` has ", width, " columns; it must have ", own.width,
                   ", which is `shard.width`");
  }
  if (total == 0) checker.refuse("`logits` has no columns; a vocabulary needs at least one");
  const std::int64_t vocab_size = request.objective.vocab_size.value_or(total);
  if (vocab_size < 1 || vocab_size > total) {
    checker.refuse("`objective.vocab_size` is ", vocab_size, "; it must lie in [1, ", total,
                   "], the width of the logits", ranks != nullptr ? " over all ranks" : "");
  }
  block.rows = rows;
  block.width = static_cast<int>(width);
  block.first_column = static_cast<int>(own.start);
  block.columns = own.columns(vocab_size);
  return vocab_size;
}

/// 0 for an array that is not a matrix, which the table refuses.
std::int64_t id_count(const Checker& checker, const char* name, const Input& ids,
                      int most = most_ids) {
  if (ids.rank != 2) return 0;
  if (ids.extent[1] < 1 || ids.extent[1] > most)
    checker.refuse(name, " has ", ids.extent[1], " columns; it must have from 1 to ", most);
  return ids.extent[1];
}

}  // namespace

std::int64_t check_fields(const Request& request, Checker& checker, const Ranks* ranks,
                          Block& block) {
  const bool in_place = same_array(request.gradient.array, request.logits.values);
  auto visit = Overloaded{
      [&](const OptionField& field, const auto& value, const auto&) {
        checker.check(field, value);
      },
      [&](const ArrayField& field, const Input& array, const auto&) {
        checker.check(field, array, in_place && &array == &request.logits.values);
      },
      [&](const ArrayField& field, const Output& array, const auto&) {
        if (in_place && &array == &request.gradient.array) return;
        checker.check(field, array, &array != &request.saved || request.verb != Verb::backward);
      }};
  const std::int64_t rows = request.logits.with_rows().extent[0];
  checker.sizes = {
      .rows = rows,
      .width = request.logits.width(),
      .features = request.logits.layer.hidden.extent[1],
      .teacher_rows = rows,
      .teacher_width = request.teacher.width(),
      .teacher_features = request.teacher.layer.hidden.extent[1],
      .ids = id_count(checker, "`targets.ids`", request.targets.ids),
      .top = id_count(checker, "`outputs.top_ids`", request.outputs.top_ids),
      .among = id_count(checker, "`targets.among`", request.targets.among, most_among),
      .kept_rows = std::min(std::max<std::int64_t>(request.logits.layer.kept.extent[0], 1), rows)};
  FieldTable(request, visit).student();
  checker.sizes.classes = set_shape(request, checker, ranks, block);
  FieldTable(request, visit).rest();

  if (request.verb == Verb::token_loss && !request.function) checker.refuse("function is empty");
  if (in_place && request.gradient.accumulate) {
    checker.refuse("gradient is added to the logits themselves; give it a buffer of its own");
  }
  if (request.teacher.with_rows() && request.teacher.width() < block.columns) {
    checker.refuse("`targets.teacher` has ", request.teacher.width(),
                   " columns; it must have at least the vocabulary's ", block.columns,
                   ". If the logits are padded, set `objective.vocab_size`");
  }
  if (request.teacher.with_rows() && request.teacher.width() > block.width &&
      !request.objective.vocab_size) {
    checker.refuse("`targets.teacher` has ", request.teacher.width(), " columns, and the student ",
                   block.width, ". If the teacher's last columns are padding, set ",
                   "`objective.vocab_size`, or slice them off");
  }
  return checker.sizes.classes;
}

void check_token_losses(const Request& request, const TokenLosses& results, std::int64_t rows,
                        Checker& checker) {
  checker.sizes.rows = rows;
  const auto check = [&](const Name& name, const Input& array, const char* lacks) {
    const Shape shape{1, {{&Sizes::rows, "one for each row that the function was given"}}};
    checker.check({name, float_type, shape, {}, lacks}, array, false);
  };
  check({{}, "the function's loss"}, results.loss, nullptr);
  for_each_term(
      [&](const char* term, const Input& gradient, const Output& values) {
        check({{"the function's gradient."}, term}, gradient,
              values ? nullptr : "that term in `outputs.rows`");
      },
      term_names, results.gradient, request.outputs.rows);
}

}  // namespace kloss::detail
