# A compiler cache, and the linters, which are pinned because their verdicts change between releases.
name: lockstep-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - ccache>=4.8,<5
  - clang-format 19.*
  - clang-tools 19.*
  - clang 19.*
  - ruff 0.14.*
  - mypy 1.*
