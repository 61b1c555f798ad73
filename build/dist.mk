# The product, under dist/. Its libraries find each other wherever it is moved.
DIST := dist/lib/libhetlink.so dist/lib/libhetlink-preload.so dist/include/hetlink.h
SHIM := $(wildcard preload/shim/*.c) cabi/loader/loader.c

.PHONY: all install FORCE
all: $(DIST)

# Go knows best what is stale. A machine without Go uses what was built elsewhere.
HAVE_GO := $(shell command -v $(GO))
GO_SOURCES := $(if $(HAVE_GO),FORCE)
NEED_GO = @test -n "$(HAVE_GO)" || { echo "Building $@ needs Go 1.25 or later." >&2; exit 1; }

dist/lib/libhetlink.so: $(GO_SOURCES)
	$(NEED_GO)
	@mkdir -p dist/lib out
	CGO_ENABLED=1 $(GO) build -trimpath -buildmode=c-shared -o out/libhetlink.so \
		-ldflags='-s -w -extldflags "-Wl,-soname,libhetlink.so -Wl,--version-script=$(CURDIR)/cmd/libhetlink/exports.map"' \
		./cmd/libhetlink
	@cmp -s out/libhetlink.so $@ || install out/libhetlink.so $@

# -Bsymbolic: the shim's calls to its own exports must not reach a vendor's.
# nodelete: an exit handler and Go's threads outlive any dlclose.
dist/lib/libhetlink-preload.so: $(SHIM) $(wildcard preload/*.h preload/shim/*.h cabi/loader/*.h)
	@mkdir -p $(@D)
	$(CC) $(WARNINGS) $(CFLAGS) -shared -fPIC -fvisibility=hidden -o $@ $(SHIM) \
		-Wl,-Bsymbolic,-z,nodelete,-z,defs -ldl -pthread

dist/include/hetlink.h: cabi/hetlink.h
	install -D -m 644 $< $@

install: all
	for file in $(DIST:dist/%=%); do install -D -m 644 dist/$$file "$(DESTDIR)$(PREFIX)/$$file" || exit; done
