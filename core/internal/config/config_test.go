package config

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/fault"
)

func load(t *testing.T, env map[string]string) (Config, error) {
	t.Setenv("NCCL_SOCKET_IFNAME", env["NCCL_SOCKET_IFNAME"])
	for _, s := range settings {
		t.Setenv(s.name, env[s.name])
	}
	return Load()
}

func TestDefaults(t *testing.T) {
	c, err := load(t, map[string]string{"NCCL_SOCKET_IFNAME": "eth"})
	require.NoError(t, err)
	require.Equal(t, Config{
		Lanes: []string{"ipc", "shm", "rdma", "tcp"}, Interfaces: "eth", Dir: c.Dir, PrivateDir: true, Timeout: 30 * time.Second, Log: slog.LevelWarn,
	}, c)
}

func TestValuesAsPeopleTypeThem(t *testing.T) {
	c, err := load(t, map[string]string{
		"HETLINK_LANES": ` "SHM, tcp" `, "HETLINK_IFNAME": "^lo", "NCCL_SOCKET_IFNAME": "eth", "HETLINK_PORTS": "4000 - 4010",
		"HETLINK_ISLAND": "'a b'", "HETLINK_DIR": "/run/x\r", "HETLINK_TIMEOUT": "1.5", "HETLINK_LOG": "Debug", "NCCL_HOSTID": "h",
	})
	require.NoError(t, err)
	require.Equal(t, Config{[]string{"shm", "tcp"}, "^lo", 4000, 4010, "a b", "h", "/run/x", false, 1500 * time.Millisecond, slog.LevelDebug}, c)
}

func TestBadValuesNameTheVariable(t *testing.T) {
	for name, values := range map[string][]string{
		"HETLINK_LANES":   {"tpc", ",", "rdma", "ipc", "ipc,tcp"},
		"HETLINK_PORTS":   {"70000", "9-1", "-1", "0-9", "http"},
		"HETLINK_TIMEOUT": {"0", "-3", "soon", "nan", "999h"},
		"HETLINK_LOG":     {"loud"},
	} {
		for _, value := range values {
			_, err := load(t, map[string]string{name: value})
			require.ErrorIs(t, err, fault.Argument, value)
			require.ErrorContains(t, err, name+`="`+value+`" is not valid: it takes`)
		}
	}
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
