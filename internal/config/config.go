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
	Kernel     Switch // for hetlink's kernel, if that passes its probe. Auto does without it under a watchdog
	Pack       Switch // Off under Encrypt
	Algorithm  string // empty leaves the choice to the cost model
	Island     string
	Host       string
	CommID     string
	Sockets    bool // NCCL_NET names them
	Dir        string
	PrivateDir bool // Dir is the default, which nobody else may own or enter
	Timeout    time.Duration
	Metrics    Endpoint
	Log        slog.Level
	Announce   bool
}

// Switch leaves a choice to hetlink, or makes it.
type Switch uint8

// Its values.
const (
	Auto Switch = iota
	On
	Off
)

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
	Retries                    uint8
	PKey                       uint16 // its index
	Pairs                      int    // for large chunks, on each rail; 0 to choose
	ECE, Relaxed               bool
	// DirectLevel is how far from a GPU a NIC may be for GPUDirect, in NCCL's words: LOC, PIX, PXB, PHB or SYS. It is empty if unset.
	DirectLevel string
}

var yeses, noes = []string{"on", "1", "true", "yes", "y"}, []string{"off", "0", "false", "no", "n"}

// Load reads the settings from the process's environment, and NCCL's also from its files, as they are now.
func Load() (Config, error) {
	var c Config
	inFiles := readFiles()
	for _, s := range settings {
		a := inFiles[s.name]
		if value, set := lookupEnv(s.name); set {
			a = assignment{value: trim(value)}
		}
		if s.parse == nil || s.parse(&c, cmp.Or(a.value, s.fallback)) {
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
		s.parse(&c, s.fallback) // which is valid
	}
	if c.Encrypt { // packed sizes say something about the data
		c.Pack = Off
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

func parseLanes(c *Config, value string) bool {
	c.Lanes = strings.FieldsFunc(strings.ToLower(value), func(r rune) bool { return r == ',' || r == ' ' })
	for _, name := range c.Lanes {
		if !slices.Contains([]string{"ipc", "shm", "rdma", "tcp"}, name) {
			return false
		}
	}
	// The ipc lane finds its peer, and keeps its flags, through the shm lane.
	return len(c.Lanes) > 0 && (slices.Contains(c.Lanes, "shm") || !slices.Contains(c.Lanes, "ipc"))
}

func parseAlgorithm(c *Config, value string) bool {
	if value = strings.ToLower(value); value != "auto" {
		c.Algorithm = value
	}
	return slices.Contains([]string{"auto", "butterfly", "library", "ring"}, value)
}

func parseInterfaces(c *Config, value string) bool {
	c.Interfaces = cmp.Or(c.Interfaces, value)
	return true
}

var leadingNumber = regexp.MustCompile(`^[-+]?(0[xX][0-9a-fA-F]+|0[0-7]*|[1-9][0-9]*)`)

// number takes what NCCL does, which is hexadecimal too, and ignores what follows it.
func number(lowest, highest int64, set func(*Config, int)) func(*Config, string) bool {
	return func(c *Config, value string) bool {
		n, err := strconv.ParseInt(leadingNumber.FindString(value), 0, 64)
		set(c, int(n))
		return err == nil && lowest <= n && n <= highest
	}
}

// parseDirectLevel takes NCCL's names, of which several mean the same between a GPU and a NIC on PCI, and its older numbers.
func parseDirectLevel(c *Config, value string) bool {
	c.RDMA.DirectLevel = map[string]string{
		"LOC": "LOC", "NVL": "LOC", "NVB": "LOC", "C2C": "LOC", "PIX": "PIX", "PXB": "PXB", "P2C": "PXB", "PXN": "PXB", "PHB": "PHB", "SYS": "SYS",
	}[strings.ToUpper(value)]
	if n, err := strconv.ParseUint(leadingNumber.FindString(value), 0, 64); err == nil {
		c.RDMA.DirectLevel = []string{"LOC", "PIX", "PXB", "PHB", "SYS"}[min(n, 4)]
	}
	return value == "" || c.RDMA.DirectLevel != ""
}

func parsePorts(c *Config, value string) (valid bool) {
	c.FirstPort, c.LastPort, valid = portRange(value)
	return valid
}

func portRange(value string) (uint16, uint16, bool) {
	from, to, isRange := strings.Cut(value, "-")
	if !isRange {
		to = from
	}
	first, err1 := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, err2 := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	return uint16(first), uint16(last), err1 == nil && err2 == nil && first <= last && (first > 0 || last == 0)
}

// ranksPerHost is how many ports a single one stands for.
const ranksPerHost = 64

func parseMetrics(c *Config, value string) (valid bool) {
	if value = strings.ToLower(value); slices.Contains(noes, value) {
		return true
	}
	m, ports := &c.Metrics, value
	m.IP = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	if strings.Contains(value, ":") {
		host, rest, err := net.SplitHostPort(value)
		if err == nil && host != "" && host != "localhost" {
			m.IP, err = netip.ParseAddr(host)
		}
		if err != nil || m.IP.Zone() != "" {
			return false
		}
		m.IP, ports = m.IP.Unmap(), rest
	}
	if m.First, m.Last, valid = portRange(ports); !strings.Contains(ports, "-") {
		m.Last = uint16(min(int(m.First)+ranksPerHost-1, math.MaxUint16))
	}
	return valid && m.First >= 1024 // "1" is no wish for that port
}

// parseAdvertise follows parsePorts.
func parseAdvertise(c *Config, value string) bool {
	if value == "" {
		return true
	}
	if ip, err := netip.ParseAddr(strings.Trim(value, "[]")); err == nil {
		c.Advertise = netip.AddrPortFrom(ip, 0)
	} else if c.Advertise, err = netip.ParseAddrPort(value); err != nil || c.FirstPort == 0 || c.Advertise.Port() == 0 {
		return false
	}
	ip, port := c.Advertise.Addr().Unmap(), c.Advertise.Port()
	c.Advertise = netip.AddrPortFrom(ip, port)
	return !ip.IsUnspecified() && !ip.IsMulticast() && ip.Zone() == "" && c.LastPort-c.FirstPort <= math.MaxUint16-port
}

func parseEncrypt(c *Config, value string) bool {
	value = strings.ToLower(value)
	c.Encrypt = slices.Contains(yeses, value) || value == "tls"
	return c.Encrypt || slices.Contains(noes, value)
}

func parseAnnounce(c *Config, value string) bool {
	var s Switch
	valid := s.parse(value) && s != Auto
	c.Announce = s == On
	return valid
}

func (s *Switch) parse(value string) bool {
	if value = strings.ToLower(value); slices.Contains(yeses, value) {
		*s = On
	} else if slices.Contains(noes, value) {
		*s = Off
	}
	return *s != Auto || value == "auto"
}

func parseDir(c *Config, value string) bool {
	if c.Dir, c.PrivateDir = value, value == ""; c.PrivateDir {
		// Not TMPDIR: launchers give each task its own, and ranks must meet here.
		c.Dir = fmt.Sprintf("/tmp/hetlink-%d", os.Geteuid())
	}
	return true
}

func parseTimeout(c *Config, value string) bool {
	value = strings.ToLower(strings.ReplaceAll(value, " ", ""))
	if _, err := strconv.ParseFloat(value, 64); err == nil {
		value += "s"
	}
	c.Timeout, _ = time.ParseDuration(value) // what is no time gives 0
	return 100*time.Millisecond <= c.Timeout && c.Timeout <= 24*time.Hour
}

func parseLog(c *Config, value string) bool {
	return c.Log.UnmarshalText([]byte(strings.Replace(strings.ToLower(value), "warning", "warn", 1))) == nil
}
