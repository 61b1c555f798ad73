GO ?= go
PYTHON ?= python3
PREFIX ?= /usr/local
CFLAGS ?= -O2
WARNINGS := -std=gnu11 -Wall -Wextra -Werror
VERSION := $(shell sed -n 's/^const Version = "\(.*\)"/\1/p' internal/release/release.go)

# One set of flags, so that the library, the programs, the tests and the linters share their compiled packages.
export GOFLAGS := $(sort $(GOFLAGS) -trimpath -buildmode=pie)
CGO_LENIENT := -O2 -Wno-deprecated-declarations
CGO_STRICT := $(CGO_LENIENT) -Wall -Wextra -Werror -Wno-unused-parameter
export CGO_CFLAGS := $(if $(STRICT),$(CGO_STRICT),$(CGO_LENIENT))

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:

include build/dist.mk build/kernels.mk build/package.mk build/test.mk

.PHONY: clean
clean:
	rm -rf dist out
