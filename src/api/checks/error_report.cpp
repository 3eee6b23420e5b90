#include "api/checks/error_report.hpp"

#include "comm/disagreement.hpp"
#include "terms/transform.hpp"

namespace kloss::detail {

std::optional<DataError> ErrorReport::take() const {
  if (!has_error()) return std::nullopt;
  const DataError error = *error_;
  std::atomic_ref(error_->found).store(false, std::memory_order_release);
  return error;
}

std::string describe(const DataError& error) {
  const std::string in_row = joined(
      " in row ", error.row, error.rank < 0 ? "" : joined(" of the mesh's rank ", error.rank));
  const auto temperature = [&](const char* transform) {
    return joined("`objective.", transform, ".row_temperatures` holds ", error.value, in_row,
                  "; it must lie in [", least_scale, ", ", most_scale, "]");
  };
  const auto outside = [&](const char* ids) {
    return joined("`targets.", ids, "` holds ", error.index, in_row, "; an id must lie in [0, ",
                  error.vocab_size, ") or be -1, which is padding");
  };
  const auto difference = [&](const char* what) {
    return disagreement(joined("ranks 0 and ", error.rank), what);
  };
  switch (error.cause) {
    case DataError::of_label:
      return joined("`targets.labels` holds ", error.index, in_row, "; a label must lie in [0, ",
                    error.vocab_size, ") or equal `targets.ignore_index`");
    case DataError::of_student_temperature: return temperature("transform");
    case DataError::of_teacher_temperature: return temperature("teacher_transform");
    case DataError::of_mask:
      return joined("`targets.mask` holds ", error.value, in_row,
                    "; a mask holds 0 to drop a row, and a positive whole number to keep it. Give "
                    "labels as `targets.labels`, and fractions as `targets.row_weights`");
    case DataError::of_class_weights:
      return joined("the largest of `targets.class_weights` that the loss uses is ", error.value,
                    "; it must lie in [2^-48, 2^48]. Multiply them all by one constant, which "
                    "leaves a mean unchanged");
    case DataError::of_id: return outside("ids");
    case DataError::of_among: return outside("among");
    case DataError::of_repeated_id:
      return joined("`targets.ids` holds ", error.index, " more than once", in_row,
                    "; a teacher's ids must differ, so pad with -1");
    case DataError::of_teacher_mass:
      return joined("`targets.teacher_log_probs` holds probabilities that sum to ", error.value,
                    in_row,
                    "; they must be log-probabilities over the whole vocabulary. For raw logits, "
                    "set `objective.tail` to zero or renormalize");
    case DataError::of_mixed_rows:
      return "the function of token_loss gives a row another loss or gradient in a block than "
             "among all rows, so it mixes rows or is random. Take such means or random numbers "
             "beforehand, or use token_terms";
    case DataError::of_other_options: return difference(options_and_shapes);
    case DataError::of_other_labels: return difference("labels or masks");
    case DataError::of_other_ids: return difference("ids, or values at them");
    case DataError::of_other_factors:
      return difference("weights, temperatures, divisors or upstream gradients");
  }
  unreachable();
}

std::string describe_earlier(const DataError& error) {
  return "in an earlier call on the device, " + describe(error);
}

}  // namespace kloss::detail
