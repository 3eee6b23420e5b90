#include "linear/producer/portable_kernels.hpp"

#include "backend/launch.hpp"
#include "sweep/portable/kernels.hpp"
#include "sweep/variant.hpp"
#include "terms/exponentials.hpp"

namespace kloss::detail {
namespace {

template <class Space, class Variant>
struct StoringKernel : StatisticsKernel<Space, Variant> {
  using Base = StatisticsKernel<Space, Variant>;
  using Columns = typename Base::Columns;
  using Lanes = typename Columns::Lanes;
  static constexpr const char* label = "kloss::exponentials";

  const float* references;

  KLOSS_INLINE void operator()(const typename Base::Team& team) const {
    const int row = team.league_rank() / this->slicing.slices;
    const int index = team.league_rank() % this->slicing.slices;
    Block block = Variant::narrow(this->general).for_row(row);
    block.gradient.type = Type::bfloat16;
    const LossSpec& spec = block.spec;
    const Columns slice(block, this->slicing, row, index);
    const float reference = references[row];

    // Nearly every row is in range, so store while reducing, as if this one were.
    const Statistics<float> result = this->reduce_and_post(
        team, block, slice, row, index, [&](float maximum) KLOSS_LAMBDA_INLINE {
          const ExponentialStore store(spec, stored_bits(spec.student, maximum, reference));
          return [&, store](int offset, const Shifted<Lanes>& shifted) KLOSS_LAMBDA_INLINE {
            if (!spec.sums_tail && offset < slice.length()) slice.store(offset, store.of(shifted));
          };
        });
    if (block.tasks[row].skipped()) return slice.fill_with_zeros(team);
    const float bits = stored_bits(spec.student, result.student_max, reference);
    if (is_stored_as_it_is(spec, bits)) return;

    const Shifter shifter(spec, result);
    const ExponentialStore store(spec, ranged_bits(spec, bits));
    slice.template transform<Base::batch>(team, [&](Chunk<Lanes> chunk) KLOSS_LAMBDA_INLINE {
      // The set-aside columns may lie above the maximum. Their gradient is written later.
      chunk.student = at_most(chunk.student, result.student_max);
      return store.of(shifter.shift(chunk));
    });
  }
};

constexpr unsigned any_objective = feature::any_labels & ~feature::softening;
using StoringVariants =
    Variants<feature::linear | feature::no_teacher,
             feature::linear | feature::no_teacher | feature::entropy | feature::argmax,
             feature::common_chosen, any_objective>;

}  // namespace

void store_exponentials(const Backend& backend, const Block& tiles, int tile_columns,
                        const Pass& pass, const float* references, int host_team_size) {
  Slicing slicing(tiles);
  slicing.columns = tile_columns;
  slicing.slices = divide_up(tiles.columns, tile_columns);
  with_space(backend, [&]<class Space>(const Space& space) {
    const auto run = [&]<class Variant>(Variant) {
      using Kernel = StoringKernel<Space, Variant>;
      const int team_size = is_host<Space> ? host_team_size : Kernel::team_size(slicing);
      launch_teams<Kernel::teams_per_multiprocessor>(Kernel::label, space,
                                                     {tiles.rows * slicing.slices, team_size},
                                                     Kernel{{tiles, slicing, pass}, references});
    };
    // Rounded logits come here only to be kept.
    if (tiles.student.type == Type::bfloat16) return run(Variant<bfloat16, any_objective>{});
    using Choices = std::conditional_t<is_host<Space>, Variants<any_objective>, StoringVariants>;
    Choices::template choose<float>(tiles, run);
  });
}

}  // namespace kloss::detail
