# Packages, under out/packages/, and the build for arm64.
PACKAGES ?= out/packages
ARM64_CC ?= aarch64-linux-gnu-gcc

.PHONY: package arm64
package: all
	@rm -rf "$(PACKAGES)"/hetlink[-_]* "$(PACKAGES)/stage"
	@$(MAKE) --no-print-directory -o all install DESTDIR="$(PACKAGES)/stage" PREFIX=/opt/hetlink
	@PYTHON="$(PYTHON)" build/package.sh $(VERSION) "$(PACKAGES)"

# It only shows that the Go code builds, so nothing is optimised.
arm64:
	GOARCH=arm64 CGO_ENABLED=1 CC=$(ARM64_CC) $(GO) build -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' -o out/arm64/ ./cmd/... ./cabi/start
