// Instantiates `launch` for the sparse head's jobs, apart from the others so that both files
// compile at once.
#include "backend/launch.hpp"
#include "linear/sparse/dots.hpp"
#include "linear/sparse/long_row_jobs.hpp"
#include "linear/sparse/weighted_sums.hpp"

namespace kloss::detail {

template void launch(const Backend&, const DotsJob&);
template void launch(const Backend&, const SeedRunsJob&);
template void launch(const Backend&, const MergeRunsJob&);
template void launch(const Backend&, const IndexColumnsJob&);
template void launch(const Backend&, const RowSumsJob&);
template void launch(const Backend&, const StretchSumsJob&);
template void launch(const Backend&, const ColumnSumsJob&);
template void launch(const Backend&, const CountLiveJob<IsLongRow>&);
template void launch(const Backend&, const OrderRowsJob<IsLongRow>&);
template void launch(const Backend&, const PickJob&);
template void launch(const Backend&, const SpreadJob&);

}  // namespace kloss::detail
