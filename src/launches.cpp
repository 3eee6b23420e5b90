// Instantiates `launch` for every job but the sparse head's, so that the code which queues them
// needs no Kokkos.
#include "backend/launch.hpp"
#include "chosen/among.hpp"
#include "chosen/chosen_terms.hpp"
#include "chosen/gather_scatter.hpp"
#include "chosen/listed.hpp"
#include "chosen/sort_ids.hpp"
#include "chosen/top_k.hpp"
#include "linear/deferred_weight.hpp"
#include "linear/producer/portable_kernels.hpp"
#include "linear/skipping/idle_row_jobs.hpp"
#include "linear/stored/divergence_job.hpp"
#include "linear/stored/exponential_jobs.hpp"
#include "linear/stored/gradient_scale.hpp"
#include "rows/copy.hpp"
#include "rows/finish.hpp"
#include "rows/merge.hpp"
#include "rows/peers.hpp"
#include "rows/prepare.hpp"
#include "rows/row_function.hpp"
#include "sweep/host/rows.hpp"

namespace kloss::detail {

static_assert(top_scratch_bytes(most_ids) <= SoloMember::most_scratch_bytes);

template void launch(const Backend&, const PrepareJob&);
template void launch(const Backend&, const PeersJob&);
template void launch(const Backend&, const MergeJob&);
template void launch(const Backend&, const FoldJob&);
template void launch(const Backend&, const CollectJob&);
template void launch(const Backend&, const RowLossesJob&);
template void launch(const Backend&, const MixedRowsJob&);
template void launch(const Backend&, const FinishJob&);
template void launch(const Backend&, const CopyJob&);

template void launch(const Backend&, const SortIdsJob&);
template void launch(const Backend&, const GatherJob&);
template void launch(const Backend&, const ListedJob&);
template void launch(const Backend&, const ChosenTermsJob&);
template void launch(const Backend&, const ScatterJob&);
template void launch(const Backend&, const SelectTopJob&);
template void launch(const Backend&, const WriteTopJob&);
template void launch(const Backend&, const ListAmongJob&);
template void launch(const Backend&, const RestrictedRoundJob&);
template void launch(const Backend&, const AmongGradientJob&);

template void launch(const Backend&, const HostRowsJob&);

template void launch(const Backend&, const GradientScaleJob&);
template void launch(const Backend&, const ReferenceJob&);
template void launch(const Backend&, const RebaseJob&);
template void launch(const Backend&, const RewriteJob<false>&);
template void launch(const Backend&, const RewriteJob<true>&);
template void launch(const Backend&, const ClearJob&);
template void launch(const Backend&, const FactorJob&);
template void launch(const Backend&, const DistanceJob&);
template void launch(const Backend&, const DivergenceJob&);
template void launch(const Backend&, const CountLiveJob<IsNotIgnored>&);
template void launch(const Backend&, const OrderRowsJob<IsNotIgnored>&);
template void launch(const Backend&, const CountLiveJob<IsNotIdle>&);
template void launch(const Backend&, const OrderRowsJob<IsNotIdle>&);
template void launch(const Backend&, const FillHolesJob&);
template void launch(const Backend&, const SplitFactorJob&);

}  // namespace kloss::detail
