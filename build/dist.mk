# The product, under dist/. Its libraries find each other wherever it is moved.
PROGRAMS := dist/bin/hetlink dist/libexec/hetlink-nvml
DIST_INFO := dist/lib/python/hetlink-$(VERSION).dist-info
DIST := $(PROGRAMS) dist/share/hetlink/alerts.yml dist/share/hetlink/NOTICES dist/lib/libhetlink.so dist/lib/libhetlink-preload.so dist/lib/libhetlink-ccl.so dist/lib/libhetlink-mpi.so dist/lib/libhetlink-python.so dist/include/hetlink.h dist/include/hetlink_experts.h \
	$(foreach host,nccl rccl,dist/lib/lib$(host)-net-hetlink.so dist/lib/hetlink/lib$(host)-net.so) \
	$(addprefix dist/lib/,$(wildcard python/hetlink/*.py python/hetlink/stand_ins/*.py python/hetlink/py.typed)) \
	$(addprefix $(DIST_INFO)/,METADATA entry_points.txt)

# The provider is built against libfabric's headers: those that the tests fetch, or else the system's.
FABRIC_INCLUDE := $(patsubst %/rdma/providers/fi_prov.h,%,$(firstword $(wildcard \
	$(addsuffix /rdma/providers/fi_prov.h,$(FABRIC_PREFIX)/include .deps/fabric/usr/include /usr/include /usr/local/include))))
DIST += $(if $(FABRIC_INCLUDE),dist/lib/libfabric/libhetlink-fi.so)

UCX_FETCHED := $(wildcard .deps/ucx-*/usr .deps/ucx-*[0-9] .deps/mpi)
# The transport is built against each UCX that is found, once for each minor version.
UCX_FOUND := $(foreach header,$(wildcard $(addsuffix /include/uct/api/version.h,$(UCX_PREFIX) $(UCX_FETCHED) $(CONDA_PREFIX) /usr/local /usr)),\
	$(shell awk '$$2 == "UCT_VERNO_MINOR" { print "1." $$3 }' $(header))=$(header:/uct/api/version.h=))
UCX_VERSIONS := $(filter $(addprefix 1.,13 14 15 16 17 18 19 20 21 22),$(sort $(foreach found,$(UCX_FOUND),$(firstword $(subst =, ,$(found))))))
DIST += $(UCX_VERSIONS:%=dist/lib/ucx/%/libuct_hetlink.so.0)

.PHONY: all install FORCE
all: $(DIST)
	$(if $(FABRIC_INCLUDE),,@echo "The libfabric provider was left out. For it, install libfabric-dev or set FABRIC_PREFIX.")
	$(if $(UCX_VERSIONS),,@echo "The UCX transport was left out. For it, install libucx-dev (1.13 to 1.22) or set UCX_PREFIX.")

# Go knows best what is stale. A machine without Go uses what was built elsewhere.
HAVE_GO := $(shell command -v $(GO))
GO_SOURCES := $(if $(HAVE_GO),FORCE)
NEED_GO = @test -n "$(HAVE_GO)" || { echo "Building $@ needs Go 1.25 or later." >&2; exit 1; }

# What the shims and the library say to each other may change with each release, so they look for this first.
RELEASE_SYMBOL := hetlink_private_release_$(subst .,_,$(VERSION))

# Go must send no signal to the host's threads, and must leave them the stacks that cabi/guard.c grows.
GO_SETTINGS := asyncpreemptoff=1,gcshrinkstackoff=1

# Takes the file, and further flags for Go and for the linker.
build_library = CGO_ENABLED=1 $(GO) build $(2) -tags library -buildmode=c-shared -o $(1) \
	-ldflags='-s -w -E hetlink_start -checklinkname=0 -X runtime.godebugDefault=$(GO_SETTINGS) \
	-extldflags "$(3) -Wl,-soname,libhetlink.so,--defsym=$(RELEASE_SYMBOL)=hetlink_metrics -Wl,--version-script=$(CURDIR)/cmd/libhetlink/exports.map"' ./cmd/libhetlink

dist/lib/libhetlink.so: $(GO_SOURCES)
	$(NEED_GO)
	@mkdir -p dist/lib out
	$(call build_library,out/libhetlink.so)
	@cmp -s out/libhetlink.so $@ || install out/libhetlink.so $@

$(PROGRAMS): $(GO_SOURCES)
	$(NEED_GO)
	CGO_ENABLED=1 $(GO) build -ldflags='-s -w' -o $@ ./cmd/$(@F)

dist/share/hetlink/NOTICES: build/notices.sh go.mod
	$(NEED_GO)
	@mkdir -p $(@D) && GO=$(GO) $< >$@

dist/share/hetlink/%: build/%
	install -D -m 644 $< $@

# -Bsymbolic: a shim's calls to its own exports must not reach a vendor's.
# nodelete: what it has loaded, Go included, outlives any dlclose.
shim = $(wildcard $(1)/shim/* $(1)/*.h cabi/loader/* cabi/*.h cabi/calls/*.h cabi/nccl/*.h) internal/release/release.go
SHIM_CC = $(CC) $(WARNINGS) $(CFLAGS) -shared -fPIC -fvisibility=hidden -DRELEASE_SYMBOL='"$(RELEASE_SYMBOL)"' -o $@ $(filter %.c,$^) \
	-Wl,-soname,$(@F),-Bsymbolic,-z,nodelete,-z,defs -ldl -pthread

dist/lib/libhetlink-preload.so: $(call shim,preload)
	@mkdir -p $(@D)
	$(SHIM_CC)

# An error handler's exception passes through it.
dist/lib/libhetlink-mpi.so: $(call shim,mpi)
	@mkdir -p $(@D)
	$(SHIM_CC) -fexceptions -ftls-model=initial-exec

# The adapters' signatures are NCCL's, whether they need each argument or not.
# RCCL takes one tuner, and has its own.
dist/lib/libnccl-net-hetlink.so: TUNES := 1
dist/lib/librccl-net-hetlink.so: TUNES := 0
dist/lib/lib%-net-hetlink.so: $(call shim,nccl-net)
	@mkdir -p $(@D)
	$(SHIM_CC) -Wno-unused-parameter -DTUNES=$(TUNES) -DDEFAULT_PLUGIN='"lib$*-net.so"'

# SYCL's exceptions pass through these.
dist/lib/libhetlink-python.so: $(call shim,python)
dist/lib/libhetlink-ccl.so: $(call shim,ccl-provider/oneccl)
dist/lib/libhetlink-python.so dist/lib/libhetlink-ccl.so: $(wildcard cabi/sycl/*.[ch])
	@mkdir -p $(@D)
	$(SHIM_CC) -Wno-unused-parameter -fexceptions

dist/lib/libfabric/libhetlink-fi.so: $(call shim,ccl-provider/fabric)
	@mkdir -p $(@D)
	$(SHIM_CC) -Wno-unused-parameter -isystem $(FABRIC_INCLUDE) -DLIBRARY='"../libhetlink.so"'

dist/lib/ucx/%/libuct_hetlink.so.0: $(call shim,ucx-tl)
	@mkdir -p $(@D)
	$(SHIM_CC) -Wno-unused-parameter -isystem $(firstword $(patsubst $*=%,%,$(filter $*=%,$(UCX_FOUND)))) -DLIBRARY='"../../libhetlink.so"'

# See hl_net_init. It is off the search path, so that it is nobody's default by accident.
dist/lib/hetlink/lib%-net.so: dist/lib/lib%-net-hetlink.so
	@mkdir -p $(@D)
	$(CC) -shared -nostdlib -o $@ -Wl,-soname,$(@F),--no-as-needed $<

dist/include/%: cabi/%
	install -D -m 644 $< $@

dist/lib/python/%: python/%
	@install -D -m 644 $< $@

$(DIST_INFO)/%: python/metadata/%
	@mkdir -p $(@D) && sed 's/@VERSION@/$(VERSION)/' $< >$@

install: all
	@for file in $(DIST:dist/%=%); do \
		install -D -m $$(case $$file in bin/* | libexec/*) echo 755 ;; *) echo 644 ;; esac) dist/$$file "$(DESTDIR)$(PREFIX)/$$file" || exit; \
	done
