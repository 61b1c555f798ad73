// Package config owns the settings: each is declared once, in settings.go, with its
// default and its help. It calls only fault and logging.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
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
	CommID     string
	Dir        string
	PrivateDir bool // Dir is the default, which nobody else may own or enter
	Timeout    time.Duration
	Metrics    Endpoint
	Log        slog.Level
}

// Endpoint is where metrics are served: on the first free port, or with a First of 0 nowhere.
type Endpoint struct {
	IP          netip.Addr
	First, Last uint16
}

// RDMA holds NCCL's settings for the fabric, which a site has made for all that uses it.
type RDMA struct {
	Off                        bool
	Filter                     string
	GIDIndex                   int // -1 to choose
	Traffic, Level, AckTimeout uint8
}

var errValue = errors.New("bad value")

var noes = []string{"off", "0", "false", "no", "n"}

// Load reads the settings from the process's environment, and NCCL's also from its files, as they are now.
func Load() (Config, error) {
	var c Config
	inFiles := readFiles()
	for _, s := range settings {
		a := inFiles[s.name]
		if value, set := lookupEnv(s.name); set {
			a = assignment{value: trim(value)}
		}
		if s.parse == nil || s.parse(&c, cmp.Or(a.value, s.fallback)) == nil {
			continue
		}
		if a.file != "" {
			a.file = " in " + a.file
		}
		err := fault.Argument.Errorf("%s=%q%s is not valid: it takes %s", s.name, a.value, a.file, s.accepts)
		if !s.tolerant {
			return Config{}, err
		}
		warnOnce(err.Error(), err.Error()+"; going on without it")
		_ = s.parse(&c, s.fallback) // which is valid
	}
	return c, nil
}

var warned sync.Map

// warnOnce keeps what each call of Load meets from filling the log.
func warnOnce(about, message string, args ...any) {
	if _, before := warned.LoadOrStore(about, nil); !before {
		logging.Log.Warn(message, args...)
	}
}

// trim drops the spaces and quotes that environment files leave on a value.
func trim(value string) string { return strings.Trim(value, " \t\r\n\"'") }

// MeetingPlace returns the address in NCCL_COMM_ID.
func (c Config) MeetingPlace() (netip.AddrPort, error) {
	at, err := net.ResolveTCPAddr("tcp", c.CommID)
	if err == nil && (at.Port == 0 || at.IP == nil || at.IP.IsUnspecified()) {
		err = errors.New("it lacks a host or a port")
	}
	if err != nil {
		return netip.AddrPort{}, fault.Argument.Errorf("NCCL_COMM_ID=%q is not valid: it takes a host of rank 0's and a port, such as 192.0.2.1:29400: %s", c.CommID, err.Error())
	}
	return netip.AddrPortFrom(at.AddrPort().Addr().Unmap().WithZone(""), uint16(at.Port)), nil
}

func parseLanes(c *Config, value string) error {
	c.Lanes = strings.FieldsFunc(strings.ToLower(value), func(r rune) bool { return r == ',' || r == ' ' })
	for _, name := range c.Lanes {
		if !slices.Contains([]string{"ipc", "shm", "rdma", "tcp"}, name) {
			return errValue
		}
	}
	// The ipc lane finds its peer, and keeps its flags, through the shm lane.
	if len(c.Lanes) == 0 || (slices.Contains(c.Lanes, "ipc") && !slices.Contains(c.Lanes, "shm")) {
		return errValue
	}
	return nil
}

func parseInterfaces(c *Config, value string) error {
	c.Interfaces = cmp.Or(c.Interfaces, value)
	return nil
}

var leadingNumber = regexp.MustCompile(`^[-+]?(0[xX][0-9a-fA-F]+|0[0-7]*|[1-9][0-9]*)`)

// number takes what NCCL does, which is hexadecimal too, and ignores what follows it.
func number(lowest, highest int64, set func(*Config, int)) func(*Config, string) error {
	return func(c *Config, value string) error {
		n, err := strconv.ParseInt(leadingNumber.FindString(value), 0, 64)
		if set(c, int(n)); n < lowest || n > highest {
			return errValue
		}
		return err
	}
}

func parsePorts(c *Config, value string) (err error) {
	c.FirstPort, c.LastPort, err = portRange(value)
	return err
}

func portRange(value string) (uint16, uint16, error) {
	from, to, isRange := strings.Cut(value, "-")
	if !isRange {
		to = from
	}
	first, err1 := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, err2 := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	if err1 != nil || err2 != nil || first > last || (first == 0 && last != 0) {
		return 0, 0, errValue
	}
	return uint16(first), uint16(last), nil
}

// ranksPerHost is how many ports a single one stands for.
const ranksPerHost = 64

func parseMetrics(c *Config, value string) (err error) {
	if value = strings.ToLower(value); slices.Contains(noes, value) {
		return nil
	}
	m, ports := &c.Metrics, value
	m.IP = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	if strings.Contains(value, ":") {
		var host string
		if host, ports, err = net.SplitHostPort(value); err == nil && host != "" && host != "localhost" {
			m.IP, err = netip.ParseAddr(host)
		}
	}
	if err != nil || m.IP.Zone() != "" {
		return errValue
	}
	if m.First, m.Last, err = portRange(ports); m.First < 1024 { // "1" is no wish for that port
		return errValue
	}
	if m.IP = m.IP.Unmap(); !strings.Contains(ports, "-") {
		m.Last = uint16(min(int(m.First)+ranksPerHost-1, math.MaxUint16))
	}
	return err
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
	if !c.Encrypt && !slices.Contains(noes, value) {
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
