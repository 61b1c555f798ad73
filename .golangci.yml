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
      rules:
        core-knows-no-face:
          files: ["**/core/**"]
          deny:
            - pkg: github.com/hetlink/hetlink/cabi
            - pkg: github.com/hetlink/hetlink/preload
            - pkg: github.com/hetlink/hetlink/nccl-net
            - pkg: github.com/hetlink/hetlink/ccl-provider
            - pkg: github.com/hetlink/hetlink/ucx-tl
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
