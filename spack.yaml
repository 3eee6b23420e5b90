# Builds this checkout: spack -e . install
# For A100s and H100s, first: spack -e . change kloss+cuda+nccl cuda_arch=80,90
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
