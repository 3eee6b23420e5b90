// Compiled once for each KLOSS_STUDENT type, so that the types build side by side.
#include "sweep/team_kernels.hpp"

namespace kloss::detail {

template void run_team_pass<HostSpace, KLOSS_STUDENT>(const HostSpace&, const Block&, const Pass&);
#ifdef KLOSS_HAS_DEVICE
template void run_team_pass<DefaultSpace, KLOSS_STUDENT>(const DefaultSpace&, const Block&,
                                                         const Pass&);
#endif

}  // namespace kloss::detail
