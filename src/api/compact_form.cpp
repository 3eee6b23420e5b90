#include "api/compact_form.hpp"

namespace kloss::detail {
namespace {

/// With more rows than this, the distances' rounding averages out of a reduced loss.
constexpr std::int64_t most_exact_rows = 1024;
/// With a lower gain, a column that matters might lie beyond float16's range. A higher one would
/// magnify the rounding.
constexpr double least_gain = 0x1p-6;
constexpr double most_gain = 2;

bool suits_distances(const LinearSource& source, const LogitMap& map, float softening) {
  // A bias may mask columns by a number that float16 would take for -inf. Under a cap, columns
  // far below the maximum still matter.
  return producer_serves(source.weight.type, source.features) && source.is_aligned() &&
         source.logit_type == Type::float32 && source.bias.data == nullptr &&
         map.curve == Curve::linear && map.gain * softening >= least_gain &&
         map.gain * std::max(softening, 1.0F) <= most_gain;
}

/// The caller must not see a single row's divergence, which would show the distances' rounding.
bool suits_distances(const Request& request, const Call& call, const Resources& resources) {
  const LossSpec& spec = call.block.spec;
  const std::optional<LinearSource>& teacher = call.linear.teacher;
  return request.verb == Verb::forward_backward && resources.communicator == nullptr &&
         (call.block.rows > most_exact_rows || resources.forces_fast_paths) &&
         request.objective.reduction != Reduction::none && !request.outputs.rows.divergence &&
         spec.weights.divergence != 0 && tolerates_rounding(spec.divergence) &&
         !spec.row_temperatures && call.block.columns > 0 &&
         suits_distances(*call.linear.student, spec.student, spec.softening) &&
         (!teacher || suits_distances(*teacher, spec.teacher, spec.softening));
}

}  // namespace

bool producer_serves(Type type, std::int64_t features) {
  return type == Type::bfloat16 && features % 8 == 0;
}

std::optional<Form> compact_form(const Request& request, const Checker& checker, const Call& call,
                                 const Resources& resources) {
  const Producer* const producer = resources.producer;
  const LinearSource& source = *call.linear.student;
  const LossSpec& spec = call.block.spec;
  const bool has_one_softmax = producer != nullptr && !spec.has_teacher() && !spec.softened &&
                               producer_serves(source.weight.type, source.features);
  if (source.kept) {
    if (call.block.width > 0 && !source.kept->is_aligned())
      checker.refuse("`logits.kept` must have rows that start on 16-byte boundaries");
    if (source.kept->type != Type::bfloat16) return std::nullopt;
    if (has_one_softmax && source.is_aligned()) return Form::exponentials;
    checker.refuse(
        "`logits.kept` is bfloat16, which needs a GPU, no `targets.teacher`, no temperature for "
        "the divergence alone, and a bfloat16 layer with rows on 16-byte boundaries; make it "
        "float32");
  }
  if (producer != nullptr && spec.has_teacher() && suits_distances(request, call, resources))
    return Form::distances;
  if (!has_one_softmax) return std::nullopt;
  const bool stores = call.work.both() && call.linear.can_store_exponentials(spec);
  // Unless it stores exponentials, the portable producer would only do what a sweep of logits does.
  const bool suits = producer->is_fused() ? stores || !call.work.both()
                                          : stores && source.logit_type == Type::float32;
  return suits ? std::optional(Form::exponentials) : std::nullopt;
}

}  // namespace kloss::detail
