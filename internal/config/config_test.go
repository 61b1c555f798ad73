package config

import (
	"cmp"
	"flag"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/internal/fault"
)

func load(t *testing.T, env map[string]string) (Config, error) {
	for _, s := range settings {
		t.Setenv(s.name, env[s.name])
	}
	return Load()
}

func TestDefaults(t *testing.T) {
	c, err := load(t, map[string]string{"NCCL_SOCKET_IFNAME": "eth"})
	require.NoError(t, err)
	require.Equal(t, Config{
		Lanes: []string{"ipc", "shm", "rdma", "tcp"}, Interfaces: "eth", RDMA: RDMA{GIDIndex: -1, AckTimeout: 20, Retries: 7, ECE: true, Relaxed: true}, Dir: c.Dir, PrivateDir: true, Timeout: 30 * time.Second, Log: slog.LevelWarn,
	}, c)
}

func TestValuesAsPeopleTypeThem(t *testing.T) {
	c, err := load(t, map[string]string{
		"HETLINK_LANES": ` "SHM, tcp" `, "HETLINK_IFNAME": "^lo", "NCCL_SOCKET_IFNAME": "eth", "HETLINK_PORTS": "4000 - 4010",
		"HETLINK_ISLAND": "'a b'", "HETLINK_DIR": "/run/x\r", "HETLINK_TIMEOUT": "1.5", "HETLINK_LOG": "Debug", "NCCL_HOSTID": "h", "NCCL_NET": "Socket",
		"HETLINK_ADVERTISE": " [2001:DB8::1]:5000", "HETLINK_KEY_FILE": `"/run/key"`, "HETLINK_ENCRYPT": "Yes", "HETLINK_KERNEL": "Off", "HETLINK_PACK": "on", "HETLINK_ALGORITHM": "Ring",
		"NCCL_IB_HCA": "'=mlx5_0:1'", "NCCL_IB_GID_INDEX": " 3", "NCCL_IB_TC": "0x6a", "NCCL_IB_SL": "1", "NCCL_IB_TIMEOUT": "50", "NCCL_IB_DISABLE": "1",
		"NCCL_IB_RETRY_CNT": "3", "NCCL_IB_PKEY": "2", "NCCL_IB_QPS_PER_CONNECTION": "64", "NCCL_IB_ECE_ENABLE": "0", "NCCL_IB_PCI_RELAXED_ORDERING": "0", "NCCL_NET_GDR_LEVEL": "3",
	})
	require.NoError(t, err)
	require.Equal(t, Config{
		[]string{"shm", "tcp"}, "^lo", RDMA{true, "=mlx5_0:1", 3, 106, 1, 31, 3, 2, 12, false, false, "PHB"}, 4000, 4010, netip.MustParseAddrPort("[2001:db8::1]:5000"), "/run/key", true, Off,
		Off, // as it is encrypted
		"ring", "a b", "h", "", true, "/run/x", false, 1500 * time.Millisecond, Endpoint{}, slog.LevelDebug, false,
	}, c)
}

func TestBadValuesNameTheVariable(t *testing.T) {
	for name, values := range map[string][]string{
		"HETLINK_LANES":     {"tpc", ",", "ipc,rdma", "ipc", "ipc,tcp"},
		"HETLINK_PORTS":     {"70000", "9-1", "-1", "0-9", "http"},
		"HETLINK_TIMEOUT":   {"0", "-3", "soon", "nan", "999h"},
		"HETLINK_LOG":       {"loud"},
		"HETLINK_KERNEL":    {"maybe", "2"},
		"HETLINK_PACK":      {"maybe", "2"},
		"HETLINK_ALGORITHM": {"tree", "ring,library"},
		"HETLINK_ENCRYPT":   {"maybe", "2"},
		"HETLINK_METRICS":   {"1", "on", "a.example:9450", "9460-9450", "127.0.0.1", "70000", "[fe80::1%eth0]:9450"},
		"HETLINK_ADVERTISE": {"a.example", "0.0.0.0", "192.0.2.1:5000", "fe80::1%eth0", "192.0.2.1/24"},
	} {
		for _, value := range values {
			_, err := load(t, map[string]string{name: value})
			require.ErrorIs(t, err, fault.Argument, value)
			require.ErrorContains(t, err, name+`="`+value+`" is not valid: it takes`)
		}
	}
}

func TestNumbersAreReadAsNCCLReadsThem(t *testing.T) {
	for value, off := range map[string]bool{"true": false, "2": true, "1 # for now": true, "0x0": false, "-1": true} {
		c, err := load(t, map[string]string{"NCCL_IB_DISABLE": value, "NCCL_IB_GID_INDEX": "auto", "NCCL_IB_TIMEOUT": "256", "NCCL_IB_TC": "010"})
		require.NoError(t, err)
		require.Equal(t, RDMA{Off: off, GIDIndex: -1, Traffic: 8, AckTimeout: 20, Retries: 7, ECE: true, Relaxed: true}, c.RDMA, value)
	}
}

func TestEarlierFilesWinAndTheEnvironmentOverAll(t *testing.T) {
	home, was := t.TempDir(), systemDir
	systemDir = t.TempDir()
	defer func() { systemDir = was }()
	for path, text := range map[string]string{
		home + "/.nccl.conf":     "\ufeffNCCL_IB_SL=1\r\n#NCCL_IB_TC=9\r NCCL_IB_HCA = 'home'\nNCCL_IB_SL=2\nHETLINK_LOG=loud\nnonsense",
		home + "/named":          "NCCL_IB_SL=3",
		systemDir + "/nccl.conf": "NCCL_IB_SL=4\nNCCL_IB_TC=5\nNCCL_IB_HCA=system\nNCCL_SOCKET_IFNAME=^docker,lo\nNCCL_IB_TIMEOUT=20",
		home + "/.rccl.conf":     "NCCL_IB_TC=6\nNCCL_IB_GID_INDEX=7",
	} {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	}
	t.Setenv("HOME", home)
	t.Setenv("NCCL_IB_TIMEOUT", "21")
	c, err := Load()
	require.NoError(t, err)
	require.Equal(t, RDMA{Filter: "home", GIDIndex: 7, Traffic: 5, Level: 1, AckTimeout: 21, Retries: 7, ECE: true, Relaxed: true}, c.RDMA)
	require.Equal(t, "^docker,lo", c.Interfaces)

	t.Setenv("NCCL_CONF_FILE", home+"/named")
	c, err = Load()
	require.NoError(t, err)
	require.Equal(t, RDMA{Filter: "system", GIDIndex: -1, Traffic: 5, Level: 3, AckTimeout: 21, Retries: 7, ECE: true, Relaxed: true}, c.RDMA)
}

func TestWarningIsALogLevel(t *testing.T) {
	c, err := load(t, map[string]string{"HETLINK_LOG": "WARNING"})
	require.NoError(t, err)
	require.Equal(t, slog.LevelWarn, c.Log)
}

func TestUnknownNamesGetTheNearestSetting(t *testing.T) {
	want := map[string]string{
		"HETLINK_LANE": "HETLINK_LANES", "hetlink_timeout": "HETLINK_TIMEOUT", "HETLINK_SOCKET_IFNAME": "HETLINK_IFNAME",
		"HETLINK_TORCH_REPLACE": "HETLINK_TORCH_REPLACES",
	}
	for _, name := range []string{"HETLINK_LOG", "HETLINK_TORCH_REPLACES", "HETLINK_TEST_GPU", "HETLINKS"} {
		t.Setenv(name, "x")
	}
	for name := range want {
		t.Setenv(name, "x")
	}
	require.Equal(t, want, Unknown())
}

func TestAdvertisedPortsMustAllExist(t *testing.T) {
	for address, fits := range map[string]bool{"192.0.2.1:65526": true, "192.0.2.1:65527": false, "192.0.2.1:0": false, "192.0.2.1:x": false, "[::1]": true} {
		_, err := load(t, map[string]string{"HETLINK_PORTS": "4000-4009", "HETLINK_ADVERTISE": address})
		require.Equal(t, fits, err == nil, address)
	}
}

func TestKeyFiles(t *testing.T) {
	dir, secret := t.TempDir(), "sixteen bytes..."
	for name, text := range map[string]string{"good": secret + "\r\n", "short": secret[1:], "long": strings.Repeat(secret, 257)} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	require.NoError(t, syscall.Mkfifo(filepath.Join(dir, "fifo"), 0o600))
	key, err := Config{KeyFile: filepath.Join(dir, "good")}.Key()
	require.NoError(t, err)
	require.Equal(t, secret, string(key))
	for name, cause := range map[string]string{"short": "this has 15", "long": "longer", "fifo": "no regular file", ".": "no regular file", "none": "no such file"} {
		_, err := Config{KeyFile: filepath.Join(dir, name)}.Key()
		require.ErrorIs(t, err, fault.Argument)
		require.Regexp(t, "HETLINK_KEY_FILE=.* 16 to 4096 bytes.*"+cause, err)
	}
}

func TestMetricsStayOnLoopbackUnlessAnAddressIsGiven(t *testing.T) {
	loopback := netip.MustParseAddr("127.0.0.1")
	for value, want := range map[string]Endpoint{
		"": {}, "Off": {}, "0": {}, "9450": {loopback, 9450, 9450 + ranksPerHost - 1}, ":9450-9451": {loopback, 9450, 9451}, "localhost:65535": {loopback, 65535, 65535},
		"0.0.0.0:9450-9450": {netip.IPv4Unspecified(), 9450, 9450}, "[::1]:9450-9457": {netip.IPv6Loopback(), 9450, 9457},
	} {
		c, err := load(t, map[string]string{"HETLINK_METRICS": value})
		require.NoError(t, err, value)
		require.Equal(t, want, c.Metrics, value)
	}
}

// reference returns the manual's table of settings.
func reference() string {
	var b strings.Builder
	b.WriteString("| Variable | Meaning | Takes | Default |\n|---|---|---|---|\n")
	for _, s := range settings {
		fallback := strings.Replace("`"+s.fallback+"`", "``", "None", 1)
		fmt.Fprintf(&b, "| `%s` | %s | %s | %s |\n", s.name, s.help, s.accepts, cmp.Or(s.unset, fallback))
	}
	return b.String()
}

var update = flag.Bool("update", false, "rewrite the table in docs/settings.md")

func TestManualHasTheDeclaredSettings(t *testing.T) {
	const path = "../../docs/settings.md"
	manual, err := os.ReadFile(path)
	require.NoError(t, err)
	table := regexp.MustCompile(`(?m)(^\|.*\n)+`).FindString(string(manual))
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(strings.Replace(string(manual), table, reference(), 1)), 0o600))
		return
	}
	require.Equal(t, reference(), table, "run: go test ./internal/config -update")
}
