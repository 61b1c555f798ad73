# Tests, the demo and benchmarks. What they build goes under out/.
CUDA_INCLUDE := .deps/cuda/targets/x86_64-linux/include
HIP_INCLUDE := .deps/hip/usr/include
FABRIC_LIB := .deps/fabric/usr/lib/x86_64-linux-gnu
UCX_LIB := .deps/ucx-1.13/usr/lib/x86_64-linux-gnu
ZE_INCLUDE := .deps/ze-old/usr/include

SIM_GPU := $(patsubst %,tests/sim/%.c,machine memory handles streams graphs caches kernel)
SIM_ZE := tests/sim/ze.c tests/sim/ze_lists.c
SIM_INPUTS := $(SIM_GPU) tests/sim/gpu.h tests/sim/streams.h $(wildcard $(KERNELS_FROM)/*.cu $(KERNELS_FROM)/*.h)
SIM_CC = @mkdir -p $(@D) && $(CC) $(WARNINGS) $(CFLAGS) -ffp-contract=off -fno-strict-aliasing -shared -fPIC -pthread -o $@
RIG := out/rank out/nethost out/sim/cuda/libcuda.so.1 out/sim/libnccl.so.2 out/sim/librccl.so.1 \
	out/sim/nvml/libnvidia-ml.so.1 out/sim/xpu/libze_loader.so.1 $(if $(wildcard $(ZE_INCLUDE)),out/sim/libze_sim.so) out/example \
	$(if $(wildcard .deps/fabric/.pin),out/fabric) $(if $(wildcard .deps/mpi/.pin),out/mpi out/on-gpus-mpi) $(if $(wildcard .deps/mpich/.pin),out/on-gpus-mpich) $(if $(wildcard .deps/sycl/.pin),out/sycl) \
	$(if $(wildcard .deps/ucx-1.13/.pin),out/ucx) $(if $(and $(wildcard .deps/sycl/.pin),$(wildcard .deps/torch/.pin)),out/libtorch_device.so) \
	out/libreport.so $(if $(wildcard .deps/verbs/.pin),out/sim/verbs/libibverbs.so.1) \
	out/sim/sycl8/libsycl.so.8 out/sim/sycl9/libsycl.so.9 out/sim/ccl2021/libccl.so.2 out/sim/ccl2022/libccl.so.2 out/sim/intel/libccl.so.2 out/sim/libbound.so out/sim/libtorch_xpu.so out/sim/libucp_asserting.so \
	$(foreach rocm,5 6,out/sim/rocm$(rocm)/libamdhip64.so out/sim/rocm$(rocm)/libhiprtc.so)

# The simulated drivers are built against the vendors' headers once those are fetched.
with_headers = $(if $(wildcard $(1)),-DSIM_VENDOR_HEADERS -Wno-enum-conversion -isystem $(1))

out/sim/cuda/libcuda.so.1: tests/sim/cuda.c $(SIM_INPUTS) $(wildcard .deps/cuda/.pin)
	$(SIM_CC) $(call with_headers,$(CUDA_INCLUDE)) -Wl,-soname,$(@F) $< $(SIM_GPU)

out/sim/rocm%/libamdhip64.so: tests/sim/hip.c $(SIM_INPUTS) $(wildcard .deps/hip/.pin)
	$(SIM_CC) $(call with_headers,$(HIP_INCLUDE)) -D__HIP_PLATFORM_AMD__ -DSIM_ROCM=$* -Wl,-soname,$(@F).$* $< $(SIM_GPU)

# Without the real loader, as in the demo, the simulation stands in for it.
out/sim/xpu/libze_loader.so.1: $(SIM_ZE) tests/sim/ze.h $(SIM_INPUTS)
	$(SIM_CC) -Wl,-soname,$(@F) $(SIM_ZE) $(SIM_GPU)

# The loader wants every table that its header has, even an empty one.
ZE_TABLES = $(sort $(shell grep -oh 'ze[st]\?Get[A-Za-z]*ProcAddrTable\b' $(ZE_INCLUDE)/level_zero/*_ddi.h))
out/sim/libze_sim.so: tests/sim/ze_tables.c $(SIM_ZE) tests/sim/ze.h $(SIM_INPUTS)
	@mkdir -p $(@D) && printf '__attribute__((weak)) int %s(void) { return 0; }\n' $(ZE_TABLES) >out/sim/empty_tables.c
	$(SIM_CC) $(call with_headers,$(ZE_INCLUDE)) -Wl,-Bsymbolic $< $(SIM_ZE) $(SIM_GPU) out/sim/empty_tables.c

out/sim/rocm%/libhiprtc.so: tests/sim/hiprtc.c
	$(SIM_CC) $<

out/sim/libnccl.so.2 out/sim/librccl.so.1: $(wildcard tests/sim/nccl*) tests/sim/gpu.h
	$(SIM_CC) -fno-inline -Wl,-soname,$(@F) $(filter %.c,$^) -ldl

out/sim/libbound.so: tests/sim/bound.c out/sim/libnccl.so.2
	$(SIM_CC) $^ -Wl,-z,now,-z,relro,-rpath,'$$ORIGIN'

out/sim/sycl8/libsycl.so.8 out/sim/sycl9/libsycl.so.9: tests/sim/sycl.c $(wildcard tests/rank/device.*)
	$(SIM_CC) -DDEVICE_WORDS=$(if $(filter %.8,$@),2,1) -Wl,-soname,$(@F) $(filter %.c,$^) -ldl

out/sim/ccl%/libccl.so.2: tests/sim/ccl.c
	$(SIM_CC) $(if $(filter 2022,$*),-DWINDOWS) $< -ldl

out/sim/intel/libccl.so.2: tests/sim/ccl_own.c $(wildcard tests/sim/nccl*) tests/sim/gpu.h
	$(SIM_CC) -Wl,-soname,$(@F) $< tests/sim/nccl_work.c -ldl

out/sim/verbs/libibverbs.so.1: $(wildcard tests/sim/verbs/*) tests/sim/machine.c tests/sim/gpu.h
	$(SIM_CC) -Wno-unused-parameter -isystem .deps/verbs/usr/include -Wl,-soname,$(@F) $(filter %.c,$^) -ldl

out/sim/nvml/libnvidia-ml.so.1: tests/sim/nvml.c | dist/libexec/hetlink-nvml
	$(SIM_CC) -Wno-unused-parameter -isystem "$$($(GO) list -m -f '{{.Dir}}' github.com/NVIDIA/go-nvml)/pkg/nvml" $<

# Only its name matters.
out/sim/libtorch_xpu.so:
	$(SIM_CC) -x c /dev/null

out/sim/libucp_asserting.so:
	$(SIM_CC) -x c /dev/null -Wl,-soname,'context->cache_md_map['

out/example: examples/hello.c dist/include/hetlink.h dist/lib/libhetlink.so
	$(CC) $(WARNINGS) -std=c99 -pedantic $(CFLAGS) -Idist/include -o $@ $< -Ldist/lib -lhetlink -Wl,-rpath,'$$ORIGIN/../dist/lib'

out/rank: $(wildcard tests/rank/*) cabi/hetlink.h
out/nethost: $(wildcard tests/nethost/* tests/rank/device.*) nccl-net/shim/abi.h
out/nethost out/fabric out/ucx: tests/rank/freeze.h
out/rank out/nethost:
	$(CC) $(WARNINGS) $(CFLAGS) -o $@ $(filter %.c,$^) -ldl -pthread

out/fabric: $(wildcard tests/fabric/*) tests/rank/device.c
	$(CC) $(WARNINGS) $(CFLAGS) -isystem $(FABRIC_INCLUDE) -o $@ $(filter %.c,$^) -ldl \
		-L$(FABRIC_LIB) -lfabric -Wl,-rpath-link,$(FABRIC_LIB):.deps/fabric/lib/x86_64-linux-gnu

out/mpi: tests/mpi/ordinary.c
	$(CC) $(WARNINGS) $(CFLAGS) -isystem .deps/mpi/include -o $@ $< -ldl -L.deps/mpi/lib -lmpi -Wl,-rpath,$(CURDIR)/.deps/mpi/lib

# One for each ABI.
out/on-gpus-%: $(filter-out %/ordinary.c,$(wildcard tests/mpi/*.[ch])) $(wildcard tests/rank/device.*)
	$(CC) $(WARNINGS) $(CFLAGS) -isystem .deps/$*/include -o $@ $(filter %.c,$^) -ldl -pthread -L.deps/$*/lib -lmpi -Wl,-rpath-link,.deps/$*/lib,-z,lazy

# Against the oldest UCX, so that it runs on all.
out/ucx: tests/ucx/main.c tests/ucx/kv.c tests/ucx/side.c tests/ucx/side.h $(wildcard tests/rank/device.*)
	$(CC) $(WARNINGS) -Wno-unused-parameter $(CFLAGS) -isystem .deps/ucx-1.13/usr/include -o $@ $(filter %.c,$^) -ldl -pthread \
		-L$(UCX_LIB) -lucp -lucs -Wl,-rpath-link,$(UCX_LIB):$(FABRIC_LIB)

out/libreport.so: tests/ucx/report.c
	$(SIM_CC) $< -ldl

out/sycl: tests/sycl/queue.cpp cabi/sycl/values.h dist/lib/libhetlink-ccl.so
	$(CXX) -std=c++17 $(filter -W%,$(WARNINGS)) -DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING -isystem .deps/sycl/include -o $@ $< \
		-Ldist/lib -lhetlink-ccl -L.deps/sycl/lib -lsycl -Wl,-rpath,$(CURDIR)/.deps/sycl/lib:$(CURDIR)/dist/lib

out/libtorch_device.so: tests/sycl/torch_device.cpp
	$(CXX) -std=c++20 $(filter -W%,$(WARNINGS)) -DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING -shared -fPIC -s -o $@ $< \
		$(foreach dep,sycl torch,-isystem .deps/$(dep)/include -L.deps/$(dep)/lib -Wl,-rpath,$(CURDIR)/.deps/$(dep)/lib) -lsycl -ltorch_cpu -lc10

out/demo: $(GO_SOURCES)
	$(NEED_GO)
	@$(GO) build -ldflags='-s -w' -o $@ ./tests/demo

out/e2e.test: PACKAGE := ./tests/e2e
out/gpu.test: PACKAGE := ./core/internal/gpu
out/codec.test: PACKAGE := ./core/internal/codec
out/host.test: PACKAGE := ./core/internal/gpu/host
out/lane.test: PACKAGE := ./core/internal/lane
out/link.test: PACKAGE := ./core/internal/link
out/e2e.test out/gpu.test out/codec.test out/host.test out/lane.test out/link.test: $(GO_SOURCES)
	$(NEED_GO)
	@$(GO) test -c -ldflags='-s -w' -o $@ $(PACKAGE)

# dist/lib under the race detector, which can follow a library's data only at a low address.
out/race/libhetlink.so: $(filter dist/lib/%,$(DIST))
	@rm -rf $(@D) && cp -a dist/lib $(@D) && rm $@
	@$(call build_library,$@,-race,-Xlinker -Ttext-segment=0x8000000)

.PHONY: rig demo test test-quick test-rdma test-long soak test-gpu gpu-kit bench-host bench-ranks bench-simulation bench-cpu bench-rdma bench lint
rig: all $(RIG)
$(RIG): | out
out:
	@mkdir -p $@

GPU_TESTS := ^TestGPU(Islands|UCX|Doctor|Bench|Garbage|Verify)?$$
test test-quick test-long: export ELSEWHERE = $(GPU_TESTS)|^TestSoftRoCE

demo: rig out/demo
	@out/demo

test:
	@build/deps.sh test
	@$(MAKE) --no-print-directory -j2 rig
	@GO=$(GO) STRICT=$(STRICT) build/test.sh

test-quick:
	@build/deps.sh test
	@$(MAKE) --no-print-directory -j2 rig
	@GO=$(GO) build/test.sh quick

.PHONY: guest-parts guest-kit
guest-parts: out/e2e.test out/lane.test out/link.test
	@build/deps.sh guest

guest-kit:
	@build/deps.sh test
	@$(MAKE) --no-print-directory -j2 rig guest-parts

test-rdma: guest-kit
	@tests/rdma/run.sh 'out/lane.test -test.v -test.run /rdma && out/link.test -test.v -test.run ^TestRDMA && \
		out/e2e.test -test.v -test.run "^Test(RDMA|SoftRoCE)"' | tee out/rdma.log
	@tail -n 1 out/rdma.log | grep -qx PASS && ! grep -e '--- SKIP' -e 'no tests to run' out/rdma.log

bench-rdma: guest-kit
	@tests/rdma/run.sh 'out/e2e.test -test.v -test.run - -test.bench SoftRoCE -test.benchtime 1x'

test-long:
	@build/deps.sh test
	@$(MAKE) --no-print-directory -j2 rig
	HETLINK_TEST_LONG=1 $(GO) test -count=1 -timeout 1h -v -skip "$$ELSEWHERE" ./tests/e2e
	HETLINK_TEST_LONG=1 $(GO) test -count=1 -timeout 1h -v ./core/internal/gpu/kernel

FAULTS ?= 10000
SEED ?= 1
soak: rig
	HETLINK_TEST_FAULTS=$(FAULTS) HETLINK_TEST_SEED=$(SEED) $(GO) test -count=1 -timeout 0 -v -run '^TestSoak' ./tests/e2e

# All that the GPU targets need from Go, for a GPU machine that has none.
gpu-kit: rig out/e2e.test out/gpu.test out/codec.test out/host.test out/demo

ON_GPU = HETLINK_TEST_GPU=1 \
	HETLINK_TEST_UCX=$$($(PYTHON) -c 'from ctypes import *; print(CFUNCTYPE(c_char_p)(("ucp_get_version_string", CDLL("libucp.so.0")))().decode()[:4])') \
	HETLINK_TEST_NCCL=$$($(PYTHON) -c 'import nvidia.nccl as n; print(n.__path__[0])')/lib/libnccl.so.2

test-gpu: gpu-kit
	HETLINK_TEST_BACKEND=cuda out/gpu.test -test.v -test.run '^TestConformance'
	$(ON_GPU) out/e2e.test -test.v -test.run '$(GPU_TESTS)'
	$(PYTHON) -m unittest discover --verbose --start-directory tests/gpu

bench-host: out/host.test out/codec.test
	out/codec.test -test.run - -test.bench Codec
	out/host.test -test.run - -test.bench Sum

bench-ranks:
	$(GO) test ./core/internal/comm -run - -bench ManyRanks -benchtime 1x

.PHONY: bench-proxy
bench-proxy: rig
	$(GO) test -c -o out/connector.test ./core/internal/connector
	taskset -c 0 out/connector.test -test.run - -test.bench Proxy -test.count 5
bench-simulation:
	$(GO) test ./core/internal/sched -run - -bench SimulatedClusters -benchtime 1x

bench-cpu:
	@build/deps.sh test
	@$(MAKE) --no-print-directory -j2 rig
	$(GO) test ./tests/e2e -v -timeout 1h -run - -bench 'Provider|TorchBackend|UCX|KV|MPI|Encryption|Growth|Idle|Join' -benchtime 1x

# One at a time, even under -j, or they would measure each other.
BENCHMARKS := bench-packing bench-grid bench-decoding bench-all-reduce bench-tail bench-collectives bench-training bench-backend bench-mpi bench-experts bench-uneven bench-transports bench-growth
.PHONY: $(BENCHMARKS)
bench:
	@$(MAKE) --no-print-directory -j1 bench-host $(BENCHMARKS)

bench-all-reduce: gpu-kit
	$(PYTHON) tests/gpu/bench.py

bench-packing bench-grid bench-decoding bench-tail bench-collectives bench-training bench-backend bench-mpi bench-experts bench-uneven: bench-%: gpu-kit
	$(PYTHON) tests/gpu/bench_$*.py

.PHONY: bench-against
bench-against: gpu-kit
	$(PYTHON) tests/gpu/bench_against.py $(or $(OTHER),$(error OTHER is the dist/lib of the other build)) $(CASES)

bench-growth: gpu-kit
	$(ON_GPU) out/e2e.test -test.run '^TestGPUGarbage$$' -test.v -test.bench 'Growth|Idle$$' -test.benchtime 1x

bench-transports: gpu-kit
	$(ON_GPU) out/e2e.test -test.run - -test.v -test.bench 'Send|Forwarding|UCX|KV|Provider|Encryption' -test.benchtime 1x
	@dir=$$(mktemp -d /tmp/hetlink-bench.XXXXXX) && for role in send receive; do \
		HETLINK_LANES=tcp HETLINK_IFNAME==lo out/nethost $(CURDIR)/dist/lib/libnccl-net-hetlink.so 12 test_cost $$role $$dir & \
	done | sed -n 's/^test takes/plugin tcp: test on an unfinished request takes/p'; rm -r $$dir

lint: export PATH := $(CURDIR)/.deps/lint/bin:$(PATH)
# Under -trimpath Go's cache may give cgo output that names the files of another checkout, and
# vet opens those. This flag does nothing but keep each checkout's own packages apart there.
lint: export GOFLAGS := $(GOFLAGS) -gcflags=github.com/hetlink/hetlink/...=-D=$(firstword $(shell pwd -P | cksum))
lint: export GOGC := 400
lint: export CGO_CFLAGS := $(CGO_STRICT)
lint:
	@build/deps.sh lint
	test -z "$$(gofmt -l $$(git ls-files '*.go') | tee /dev/stderr)"
	$(GO) build ./... && $(GO) vet ./...
	golangci-lint run
	ruff check . && ruff format --check .
	mypy
