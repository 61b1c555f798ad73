// Package config owns the settings: each is declared here once, with its
// default and its help. It calls only fault.
package config

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
)

// Config holds the value of every setting.
type Config struct {
	Lanes      []string
	Interfaces string
	RDMA       RDMA
	FirstPort  uint16
	LastPort   uint16
	Advertise  netip.AddrPort // with port 0 if ports are mapped to themselves
	KeyFile    string
	Encrypt    bool
	Island     string
	Host       string
	Dir        string
	PrivateDir bool // Dir is the default, which nobody else may own or enter
	Timeout    time.Duration
	Log        slog.Level
}

// RDMA holds NCCL's settings for the fabric, which a site has made for all that uses it.
type RDMA struct {
	Off                        bool
	Filter                     string
	GIDIndex                   int // -1 to choose
	Traffic, Level, AckTimeout uint8
}

// IPC reports whether the ipc lane is allowed.
func (c Config) IPC() bool { return slices.Contains(c.Lanes, "ipc") }

type setting struct {
	name     string
	fallback string // the default
	accepts  string
	parse    func(c *Config, value string) error
}

var settings = []setting{
	{"HETLINK_LANES", "ipc,shm,rdma,tcp", "a list from ipc, shm, rdma and tcp that includes shm if it has ipc", parseLanes},
	{"HETLINK_IFNAME", "", "interface names, as for NCCL_SOCKET_IFNAME", parseInterfaces},
	{"NCCL_IB_DISABLE", "0", "0 or 1", number(0, 1, func(c *Config, n int) { c.RDMA.Off = n == 1 })},
	{"NCCL_IB_HCA", "", "names of RDMA devices", func(c *Config, v string) error { c.RDMA.Filter = v; return nil }},
	{"NCCL_IB_GID_INDEX", "-1", "an index from 0 to 255, or -1", number(-1, 255, func(c *Config, n int) { c.RDMA.GIDIndex = n })},
	{"NCCL_IB_TC", "-1", "a class from 0 to 255, or -1", number(-1, 255, func(c *Config, n int) { c.RDMA.Traffic = uint8(max(n, 0)) })},
	{"NCCL_IB_SL", "-1", "a level from 0 to 15, or -1", number(-1, 15, func(c *Config, n int) { c.RDMA.Level = uint8(max(n, 0)) })},
	// Seven tries 134 ms apart show a dead path within about a second. The field has five bits.
	{"NCCL_IB_TIMEOUT", "15", "a number from 0 to 255", number(0, 255, func(c *Config, n int) { c.RDMA.AckTimeout = uint8(min(n, 31)) })},
	{"HETLINK_PORTS", "0", "a port or a range such as 40000-40100", parsePorts},
	{"HETLINK_ADVERTISE", "", "an IP address, or with HETLINK_PORTS one with the port that leads to the first of those, such as 203.0.113.5:50000", parseAdvertise},
	{"HETLINK_KEY_FILE", "", "a file", func(c *Config, v string) error { c.KeyFile = v; return nil }},
	{"HETLINK_ENCRYPT", "off", "on or off", parseEncrypt},
	{"HETLINK_ISLAND", "", "a name of at most 255 bytes", func(c *Config, v string) error { return parseName(&c.Island, v) }},
	{"NCCL_HOSTID", "", "a name of at most 255 bytes", func(c *Config, v string) error { return parseName(&c.Host, v) }},
	{"HETLINK_DIR", "", "a folder", parseDir},
	{"HETLINK_TIMEOUT", "30s", "a time from 100ms to 24h, such as 30s", parseTimeout},
	{"HETLINK_LOG", "warn", "error, warn, info or debug", parseLog},
}

var errValue = errors.New("bad value")

// Load reads the settings from the process's environment as it is now.
func Load() (Config, error) {
	var c Config
	for _, s := range settings {
		value := lookup(s.name)
		if value == "" {
			value = s.fallback
		}
		if s.parse(&c, value) != nil {
			return Config{}, fault.Argument.Errorf("%s=%q is not valid: it takes %s", s.name, value, s.accepts)
		}
	}
	return c, nil
}

// lookup drops the spaces and quotes that environment files leave on a value.
func lookup(name string) string { return strings.Trim(getenv(name), " \t\r\n\"'") }

func parseLanes(c *Config, value string) error {
	c.Lanes = strings.FieldsFunc(strings.ToLower(value), func(r rune) bool { return r == ',' || r == ' ' })
	for _, name := range c.Lanes {
		if !slices.Contains([]string{"ipc", "shm", "rdma", "tcp"}, name) {
			return errValue
		}
	}
	// The ipc lane finds its peer, and keeps its flags, through the shm lane.
	if len(c.Lanes) == 0 || (c.IPC() && !slices.Contains(c.Lanes, "shm")) {
		return errValue
	}
	return nil
}

func parseInterfaces(c *Config, value string) error {
	if c.Interfaces = value; value == "" {
		c.Interfaces = lookup("NCCL_SOCKET_IFNAME")
	}
	return nil
}

// number takes what NCCL does, which is hexadecimal too.
func number(lowest, highest int64, set func(*Config, int)) func(*Config, string) error {
	return func(c *Config, value string) error {
		n, err := strconv.ParseInt(value, 0, 64)
		if set(c, int(n)); n < lowest || n > highest {
			return errValue
		}
		return err
	}
}

func parsePorts(c *Config, value string) error {
	from, to, isRange := strings.Cut(value, "-")
	if !isRange {
		to = from
	}
	first, err1 := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, err2 := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	if err1 != nil || err2 != nil || first > last || (first == 0 && last != 0) {
		return errValue
	}
	c.FirstPort, c.LastPort = uint16(first), uint16(last)
	return nil
}

// parseAdvertise follows parsePorts.
func parseAdvertise(c *Config, value string) (err error) {
	if value == "" {
		return nil
	}
	if ip, bare := netip.ParseAddr(strings.Trim(value, "[]")); bare == nil {
		c.Advertise = netip.AddrPortFrom(ip, 0)
	} else if c.Advertise, err = netip.ParseAddrPort(value); c.FirstPort == 0 || c.Advertise.Port() == 0 {
		return errValue
	}
	ip := c.Advertise.Addr().Unmap()
	if ip.IsUnspecified() || ip.IsMulticast() || ip.Zone() != "" || c.LastPort-c.FirstPort > math.MaxUint16-c.Advertise.Port() {
		return errValue
	}
	c.Advertise = netip.AddrPortFrom(ip, c.Advertise.Port())
	return err
}

func parseEncrypt(c *Config, value string) error {
	value = strings.ToLower(value)
	c.Encrypt = slices.Contains([]string{"on", "1", "true", "yes", "y", "tls"}, value)
	if !c.Encrypt && !slices.Contains([]string{"off", "0", "false", "no", "n"}, value) {
		return errValue
	}
	return nil
}

func parseName(field *string, value string) error {
	if *field = value; len(value) > 255 {
		return errValue
	}
	return nil
}

func parseDir(c *Config, value string) error {
	if c.Dir, c.PrivateDir = value, value == ""; c.PrivateDir {
		// Not TMPDIR: launchers give each task its own, and ranks must meet here.
		c.Dir = fmt.Sprintf("/tmp/hetlink-%d", os.Geteuid())
	}
	return nil
}

func parseTimeout(c *Config, value string) (err error) {
	value = strings.ToLower(strings.ReplaceAll(value, " ", ""))
	if _, err := strconv.ParseFloat(value, 64); err == nil {
		value += "s"
	}
	if c.Timeout, err = time.ParseDuration(value); c.Timeout < 100*time.Millisecond || c.Timeout > 24*time.Hour {
		return errValue
	}
	return err
}

func parseLog(c *Config, value string) error {
	return c.Log.UnmarshalText([]byte(strings.Replace(strings.ToLower(value), "warning", "warn", 1)))
}
