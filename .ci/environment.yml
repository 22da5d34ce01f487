# The linters, pinned because their verdicts change between releases.
name: lockstep-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-format 19.*
  - clang-tools 19.*
  - clang 19.*
  - ruff 0.14.*
  - mypy 1.*
