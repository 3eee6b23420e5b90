# Builds this checkout: spack -e . install
# For an H100, first: spack -e . change kloss+cuda+nccl cuda_arch=90
spack:
  repos:
    kloss: $env/cmake/spack_repo/kloss
  specs:
    - kloss@develop
  develop:
    kloss:
      spec: kloss@=develop
      path: .
  concretizer:
    unify: true
  view: true
