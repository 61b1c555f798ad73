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
      # Imports point down the list in docs/architecture.md.
      rules:
        only-the-library-knows-faces:
          files: ["!**/cmd/libhetlink/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/preload
            - pkg: github.com/hetlink/hetlink/nccl-net
            - pkg: github.com/hetlink/hetlink/ccl-provider
            - pkg: github.com/hetlink/hetlink/ucx-tl
        core-knows-no-boundary:
          files: ["**/core/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/cabi
        internals-know-no-front-door:
          files: ["**/core/internal/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/core$
            - pkg: github.com/hetlink/hetlink/core/face
        coll-is-below-the-front:
          files: ["!$test", "!**/core/*.go", "!**/core/face/*.go", "!**/core/inspect/*.go", "!**/core/internal/process/*.go"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/coll
            - pkg: github.com/hetlink/hetlink/core/internal/monitor
            - pkg: github.com/hetlink/hetlink/core/internal/process
            - pkg: github.com/hetlink/hetlink/core/internal/transfer
        only-the-front-knows-vendors:
          files: ["!$test", "!**/core/*.go", "!**/core/face/*.go", "!**/core/inspect/*.go", "!**/core/internal/process/*.go"]
          deny:
            - pkg: github.com/hetlink/hetlink/core/internal/gpu/cuda
            - pkg: github.com/hetlink/hetlink/core/internal/gpu/hip
            - pkg: github.com/hetlink/hetlink/core/internal/gpu/ze
        lanes-know-no-link:
          files: ["**/core/internal/{lane,verbs}/**"]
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
          files: ["**/core/internal/{config,fault,logging,mem,metrics,spin,sys,wire}/**"]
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
          files: ["!$test", "!**/tests/**", "!**/drivertest/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/tests
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
