version: "2"
linters:
  default: standard
  enable:
    - depguard
    - errorlint
    - gocritic
    - misspell
    - nilerr
    - revive
    - unconvert
  settings:
    depguard:
      # Imports point down the diagram in docs/architecture.md.
      rules:
        only-the-library-knows-front-ends:
          files: ["!**/cmd/libhetlink/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/preload
            - pkg: github.com/hetlink/hetlink/mpi
            - pkg: github.com/hetlink/hetlink/nccl-net
            - pkg: github.com/hetlink/hetlink/ccl-provider
            - pkg: github.com/hetlink/hetlink/ucx-tl
        core-knows-no-boundary:
          files: ["**/core/**", "**/internal/{config,fault,logging,sys}/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/cabi
        internals-know-no-api:
          files: ["**/core/internal/**", "**/core/{endpoint,vendorccl}/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core$
        the-top-is-for-the-api:
          files: ["!$test", "!**/core/*.go", "!**/core/{endpoint,inspect}/*.go", "!**/core/internal/process/*.go"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/comm
            - pkg: github.com/hetlink/hetlink/core/internal/monitor
            - pkg: github.com/hetlink/hetlink/core/internal/process
            - pkg: github.com/hetlink/hetlink/core/internal/gpu/cuda
            - pkg: github.com/hetlink/hetlink/core/internal/gpu/hip
            - pkg: github.com/hetlink/hetlink/core/internal/gpu/ze
        only-comm-executes:
          files: ["!**/core/internal/comm/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/exec
        only-those-connect:
          files: ["!**/core/internal/{comm,exec}/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/connector
        links-know-no-rank:
          files: ["**/core/internal/{link,handshake,lane,verbs,gpu}/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/bootstrap
            - pkg: github.com/hetlink/hetlink/core/internal/sched
            - pkg: github.com/hetlink/hetlink/core/endpoint
            - pkg: github.com/hetlink/hetlink/core/vendorccl
        only-all-names-lanes:
          files: ["!$test", "!**/core/internal/lane/all/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/lane/tcp
            - pkg: github.com/hetlink/hetlink/core/internal/lane/shm
            - pkg: github.com/hetlink/hetlink/core/internal/lane/rdma
            - pkg: github.com/hetlink/hetlink/core/internal/lane/ipc
        lanes-know-no-link:
          files: ["**/core/internal/{handshake,lane,verbs}/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/link
        verbs-know-no-lane:
          files: ["**/core/internal/verbs/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/lane
        the-wire-knows-no-memory:
          files: ["**/core/internal/wire/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/mem
            - pkg: github.com/hetlink/hetlink/internal/sys
        drivers-know-no-lane:
          files: ["**/core/internal/gpu/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/link
            - pkg: github.com/hetlink/hetlink/core/internal/lane
            - pkg: github.com/hetlink/hetlink/core/internal/verbs
        the-bottom-knows-none-of-those:
          files: ["**/core/internal/{mem,metrics,netif,sockdir,spin,wire}/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/link
            - pkg: github.com/hetlink/hetlink/core/internal/lane
            - pkg: github.com/hetlink/hetlink/core/internal/verbs
            - pkg: github.com/hetlink/hetlink/core/internal/gpu
        only-the-command-inspects:
          files: ["!**/cmd/hetlink/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/inspect
        product-knows-no-test:
          files: ["!$test", "!**/tests/**", "!**/drivertest/**", "!**/gpu/conformance/**", "!**/cmd/hetlink/internal/verify/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/tests
        verify-knows-only-the-reference:
          files: ["**/gpu/conformance/**", "**/cmd/hetlink/internal/verify/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/tests/harness
        the-library-has-no-suite:
          files: ["!$test", "!**/core/inspect/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/gpu/conformance
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
