name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  metal:
    # A hosted runner's virtual GPU lacks SIMD-group matrices, so there the kernels are only compiled. The repository
    # variable MACOS_RUNNER can name a real Mac, which gets no pull requests.
    runs-on: ${{ github.event_name != 'pull_request' && vars.MACOS_RUNNER || 'macos-15' }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: make metal-check
        env:
          ALLOW_NO_GPU: ${{ runner.environment == 'github-hosted' && '1' || '' }}
