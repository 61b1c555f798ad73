package doctor

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/inspect"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/topology"
)

var (
	lowMemlock = advice{"memlock", Warning, "RDMA locks its buffers. Past the limit they are copied, or the link stays on TCP.",
		"Run `ulimit -l unlimited`, after allowing it in /etc/security/limits.conf. In Docker, pass --ulimit memlock=-1."}
	smallBuffers = advice{"sockets", Warning, "A TCP connection can have only that much in flight, which caps its rate on a fast or long path.",
		`As root: sysctl -w net.ipv4.tcp_rmem="4096 131072 16777216" net.ipv4.tcp_wmem="4096 16384 16777216"`}
	badSetting      = advice{"settings", Error, "Every rank would fail at its first use of hetlink.", "Correct the variable or unset it. docs/settings.md lists what each takes."}
	unusableFolder  = advice{"settings", Warning, "Ranks on this host would use TCP in place of shared memory, and `hetlink status` would not see them.", "Set HETLINK_DIR to a short path that is yours."}
	misspeltSetting = advice{topic: "settings", level: Warning, meaning: "It has no effect."}
)

func memlock() uint64 {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // never fails
	return limit.Cur
}

func (r *Report) checkMemlock(limit uint64) {
	switch {
	case limit == unix.RLIM_INFINITY:
		r.ok(lowMemlock.topic, "locked memory is unlimited")
	case limit >= 16<<30:
		r.ok(lowMemlock.topic, "locked memory is limited to %s", humanize.IBytes(limit))
	case slices.ContainsFunc(r.NICs, func(n NIC) bool { return n.RDMA }):
		r.add(lowMemlock, "locked memory is limited to %s", humanize.IBytes(limit))
	default:
		r.ok(lowMemlock.topic, "locked memory is limited to %s, which matters only for RDMA", humanize.IBytes(limit))
	}
}

// checkSocketBuffers reads how far the kernel lets them grow, since hetlink sets no size of its own.
func (r *Report) checkSocketBuffers(proc string) {
	const enough = 4 << 20 // Linux's default
	for _, name := range []string{"tcp_rmem", "tcp_wmem"} {
		var least, usual, most uint64
		switch _, err := fmt.Sscan(topology.Read(filepath.Join(proc, "sys/net/ipv4", name)), &least, &usual, &most); {
		case err != nil:
			r.add(advice{smallBuffers.topic, Note, "If it is small, TCP is slow.", "Read it on the host, outside this sandbox."}, "net.ipv4.%s cannot be read", name)
		case most < enough:
			r.add(smallBuffers, "net.ipv4.%s allows only %s", name, humanize.IBytes(most))
		default:
			r.ok(smallBuffers.topic, "net.ipv4.%s allows %s", name, humanize.IBytes(most))
		}
	}
}

func allows(cfg config.Config, lane string) bool {
	return slices.Contains(cfg.Lanes, lane) && (lane != "rdma" || (!cfg.RDMA.Off && !cfg.Encrypt))
}

// checkSettings reports whether a rank could start with them.
func (r *Report) checkSettings(cfg config.Config, err error) (usable bool) {
	unknown := config.Unknown()
	for _, name := range slices.Sorted(maps.Keys(unknown)) {
		a := misspeltSetting
		a.fix = "Rename it, perhaps to " + unknown[name] + ", or unset it."
		r.add(a, "%s is not a setting", name)
	}
	if err == nil {
		_, err = cfg.Key()
	}
	if err == nil && allows(cfg, "tcp") {
		_, err = inspect.Interfaces(cfg)
	}
	if err == nil && !allows(cfg, "tcp") && !allows(cfg, "rdma") {
		err = inspect.CheckDir(cfg)
	}
	if err != nil {
		r.add(badSetting, "%v", err)
		return false
	}
	if err := inspect.CheckDir(cfg); err != nil {
		r.add(unusableFolder, "%v", err)
	} else {
		r.ok(badSetting.topic, "all are valid")
	}
	return true
}
