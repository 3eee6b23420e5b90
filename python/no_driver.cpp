// Takes the place of the GPU's driver where there is none, so that the module can be imported.
// These are the functions that Kokkos links. kloss refuses to start Kokkos there, so none is
// called.
#include <cuda.h>

CUresult cuCtxGetDevice(CUdevice* /*device*/) { return CUDA_ERROR_NO_DEVICE; }
CUresult cuCtxPushCurrent(CUcontext /*context*/) { return CUDA_ERROR_NO_DEVICE; }
CUresult cuStreamGetCtx(CUstream /*stream*/, CUcontext* /*context*/) {
  return CUDA_ERROR_NO_DEVICE;
}
