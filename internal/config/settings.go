package config

import (
	"math"
	"strings"
)

type setting struct {
	name     string
	fallback string // the default
	parse    func(c *Config, value string) (valid bool)
	tolerant bool // as in NCCL, a bad value counts as none
	accepts  string
	help     string // in Markdown
	unset    string // the default in words, if it needs them
}

var settings = []setting{{
	name: "HETLINK_LANES", fallback: "ipc,shm,rdma,tcp", parse: parseLanes,
	accepts: "a list from ipc, shm, rdma and tcp that includes shm if it has ipc",
	help:    "Lanes allowed; the best that works is used. Where `rdma` works, it brings TCP along for set-up and failover",
}, {
	name: "HETLINK_IFNAME", parse: parseInterfaces, unset: "`NCCL_SOCKET_IFNAME`, else all that are up",
	accepts: "interface names, as for NCCL_SOCKET_IFNAME",
	help:    "Interfaces to listen on: prefixes, after `^` to exclude them or `=` to match whole names",
}, {
	name: "HETLINK_PORTS", fallback: "0", parse: parsePorts, unset: "Any",
	accepts: "a port or a range such as 40000-40100",
	help:    "TCP ports to listen on. Each process takes one",
}, {
	name: "HETLINK_ADVERTISE", parse: parseAdvertise,
	accepts: "an IP address, or with HETLINK_PORTS one with the port that leads to the first of those, such as 203.0.113.5:50000",
	help:    "Where others reach this process through a port mapping",
}, {
	name: "HETLINK_KEY_FILE", parse: func(c *Config, v string) bool { c.KeyFile = v; return true },
	accepts: "a file",
	help:    "A [key](security.md) that every rank must have",
}, {
	name: "HETLINK_ENCRYPT", fallback: "off", parse: parseEncrypt,
	accepts: "on or off",
	help:    "[Encrypts](security.md) TCP, and turns RDMA off. Every rank must agree",
}, {
	name: "HETLINK_KERNEL", fallback: "auto", parse: func(c *Config, v string) bool { return c.Kernel.parse(v) },
	accepts: "auto, on or off",
	help:    "With `off`, a GPU's collectives [do without hetlink's kernel](reliability.md#without-the-kernel). With `on`, they use it even under a watchdog",
}, {
	name: "HETLINK_PACK", fallback: "auto", parse: func(c *Config, v string) bool { return c.Pack.parse(v) },
	accepts: "auto, on or off",
	help:    "Whether this process [packs](packing.md) what it sends. With `on` it does so even where that is slower. `HETLINK_ENCRYPT` turns it off",
}, {
	name: "HETLINK_ALGORITHM", fallback: "auto", parse: parseAlgorithm,
	accepts: "auto, butterfly, library or ring",
	help:    "For comparisons: the [algorithm](algorithms.md) for every collective that it can take. The first rank that names one decides",
}, {
	name: "HETLINK_ISLAND", parse: func(c *Config, v string) bool { c.Island = v; return len(v) <= 255 },
	accepts: "a name of at most 255 bytes",
	help:    "Ranks with different values never share a vendor's communicator",
}, {
	name: "HETLINK_DIR", parse: parseDir, unset: "`/tmp/hetlink-<uid>`",
	accepts: "a folder",
	help:    "Where Unix sockets live, at most 85 bytes long. Processes that share it use shared memory, and `hetlink status` looks there",
}, {
	name: "HETLINK_TIMEOUT", fallback: "30s", parse: parseTimeout,
	accepts: "a time from 100ms to 24h, such as 30s",
	help:    "Silence after which a peer counts as lost",
}, {
	name: "HETLINK_METRICS", fallback: "off", parse: parseMetrics,
	accepts: "a port from 1024 or a range, perhaps after an IP address, such as 9450 or 0.0.0.0:9450-9457",
	help:    "Serves [metrics](metrics.md) there, on loopback unless an address is given",
}, {
	name: "HETLINK_LOG", fallback: "warn", parse: parseLog,
	accepts: "error, warn, info or debug",
	help:    "What goes to standard error. Falling back from `shm` to `tcp` is logged at `info`",
}, {
	name: "HETLINK_ANNOUNCE", fallback: "off", parse: parseAnnounce, unset: "`on` under `hetlink run`, else `off`",
	accepts: "on or off",
	help:    "Has rank 0 say in one line, at the start, what the job is made of and what it uses across islands",
}, {
	name:    "HETLINK_TORCH_REPLACES", // the Python package reads it
	accepts: "a list such as nccl,xccl,ccl",
	help:    "Backends for which PyTorch gets [hetlink's](pytorch-backend.md). Read when PyTorch is imported",
}, {
	name: "NCCL_SOCKET_IFNAME", parse: parseInterfaces,
	accepts: "interface names",
	help:    "Stands in for `HETLINK_IFNAME`",
}, {
	name: "NCCL_COMM_ID", parse: func(c *Config, v string) bool { c.CommID = v; return true },
	accepts: "a host and a port",
	help:    "Where ranks [meet without sharing an id](preload.md#meeting-at-an-address), under the preload",
}, {
	name: "NCCL_HOSTID", parse: func(c *Config, v string) bool { c.Host = v; return len(v) <= 255 },
	accepts: "a name of at most 255 bytes",
	help:    "Stands in for the host when [islands](preload.md#islands) are formed",
}, {
	name: "NCCL_NET", parse: func(c *Config, v string) bool { c.Sockets = strings.EqualFold(v, "socket"); return true },
	accepts: "the name of one of NCCL's networks",
	help:    "With `Socket`, the [cost model](algorithms.md#the-cost-model) knows that the islands' libraries are slow between hosts",
}, {
	name: "NCCL_IB_DISABLE", fallback: "0", tolerant: true, parse: number(math.MinInt, math.MaxInt, func(c *Config, n int) { c.RDMA.Off = n != 0 }),
	accepts: "0 or 1",
	help:    "Turns [RDMA](rdma.md) off",
}, {
	name: "NCCL_IB_HCA", parse: func(c *Config, v string) bool { c.RDMA.Filter = v; return true }, unset: "All",
	accepts: "names of RDMA devices",
	help:    "Chooses [RDMA ports](rdma.md#ports-and-addresses)",
}, {
	name: "NCCL_IB_GID_INDEX", fallback: "-1", tolerant: true, parse: number(-1, 255, func(c *Config, n int) { c.RDMA.GIDIndex = n }), unset: "The best",
	accepts: "an index from 0 to 255, or -1",
	help:    "The only address of a port that may be used",
}, {
	name: "NCCL_IB_TC", fallback: "-1", tolerant: true, parse: number(-1, 255, func(c *Config, n int) { c.RDMA.Traffic = uint8(max(n, 0)) }), unset: "0",
	accepts: "a class from 0 to 255, or -1",
	help:    "RDMA's traffic class",
}, {
	name: "NCCL_IB_SL", fallback: "-1", tolerant: true, parse: number(-1, 15, func(c *Config, n int) { c.RDMA.Level = uint8(max(n, 0)) }), unset: "0",
	accepts: "a level from 0 to 15, or -1",
	help:    "RDMA's service level",
}, {
	// Tries 4.3 s apart outlast congestion. The field has five bits.
	name: "NCCL_IB_TIMEOUT", fallback: "20", tolerant: true, parse: number(0, 255, func(c *Config, n int) { c.RDMA.AckTimeout = uint8(min(n, 31)) }),
	accepts: "a number from 0 to 255",
	help:    "The NIC tries again after 4.096 µs times two to this power, of at most 31",
}, {
	name: "NCCL_IB_RETRY_CNT", fallback: "7", tolerant: true, parse: number(0, 7, func(c *Config, n int) { c.RDMA.Retries = uint8(n) }),
	accepts: "a number from 0 to 7",
	help:    "How often the NIC tries again",
}, {
	name: "NCCL_IB_PKEY", fallback: "0", tolerant: true, parse: number(0, math.MaxUint16, func(c *Config, n int) { c.RDMA.PKey = uint16(n) }),
	accepts: "an index from 0 to 65535",
	help:    "The partition key's place in a port's table",
}, {
	name: "NCCL_IB_QPS_PER_CONNECTION", fallback: "0", tolerant: true, parse: number(0, 128, func(c *Config, n int) { c.RDMA.Pairs = min(n, 12) }), unset: "1 to 8, by the cores",
	accepts: "a number from 1 to 128",
	help:    "Queue pairs for large messages between two ports, of at most 12",
}, {
	name: "NCCL_IB_ECE_ENABLE", fallback: "1", tolerant: true, parse: number(math.MinInt, math.MaxInt, func(c *Config, n int) { c.RDMA.ECE = n != 0 }),
	accepts: "0 or 1",
	help:    "Lets two NICs agree on their vendor's options, such as congestion control",
}, {
	name: "NCCL_IB_PCI_RELAXED_ORDERING", fallback: "2", tolerant: true, parse: number(0, 2, func(c *Config, n int) { c.RDMA.Relaxed = n != 0 }),
	accepts: "0, 1 or 2",
	help:    "With 0, a NIC writes payloads to memory in strict order",
}, {
	name: "NCCL_NET_GDR_LEVEL", tolerant: true, parse: parseDirectLevel, unset: "`PXB` for collectives, `SYS` for messages",
	accepts: "LOC, PIX, PXB, PHB or SYS, or a number from 0 to 4",
	help:    "How far from a GPU its NICs may be for [GPUDirect](rdma.md#gpudirect)",
}}
