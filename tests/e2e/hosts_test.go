package e2e

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// host is a network namespace with a name and a folder of its own. The hosts of
// one job share a user namespace, so none of this needs root or reaches a real network.
type host struct {
	j   *job
	pid string // of the process that holds it
	dir string
}

func needTools(t testing.TB, names ...string) {
	for _, name := range names {
		if _, err := exec.LookPath(name); err != nil {
			t.Skip("needs", name)
		}
	}
	if exec.Command("unshare", "--map-root-user", "--net", "true").Run() != nil {
		t.Skip("needs user and network namespaces")
	}
}

// newHosts returns hosts that are not yet connected.
func (j *job) newHosts(count int) (all []*host) {
	needTools(j, "nsenter", "ip", "tc", "nft")
	for i := range count {
		argv := []string{"unshare", "--map-root-user"}
		if i > 0 {
			argv = append(all[0].entry(), "unshare")
		}
		argv = append(argv, "--net", "--uts", "sh", "-ec", fmt.Sprintf("hostname host%d; ip link set lo up; echo; exec cat", i))
		holder := exec.Command(argv[0], argv[1:]...)
		input, _ := holder.StdinPipe()
		ready, _ := holder.StdoutPipe()
		holder.Stderr = os.Stderr
		require.NoError(j, holder.Start())
		j.Cleanup(func() { _, _ = input.Close(), holder.Wait() })
		_, err := bufio.NewReader(ready).ReadByte()
		require.NoError(j, err)
		h := &host{j, strconv.Itoa(holder.Process.Pid), harness.SocketDir(j)}
		h.sh(`nft add table inet wall; nft add chain inet wall in '{ type filter hook input priority 0; }'
			nft add chain inet wall out '{ type filter hook output priority 0; }'`)
		all = append(all, h)
	}
	return all
}

func (h *host) entry() []string {
	return []string{"nsenter", "--target", h.pid, "--user", "--preserve-credentials", "--net", "--uts"}
}

func (h *host) sh(format string, args ...any) {
	h.j.Helper()
	argv := append(h.entry(), "sh", "-ec", fmt.Sprintf(format, args...))
	out, err := exec.Command(argv[0], argv[1:]...).CombinedOutput()
	require.NoError(h.j, err, "%s", out)
}

// add starts a rank that may use every interface of the host.
func (h *host) add(kind harness.Kind, env ...string) *harness.Rank {
	h.j.Helper()
	h.j.options.Wrapper = h.entry()
	return h.j.add(kind, slices.Concat([]string{"HETLINK_IFNAME=", "HETLINK_DIR=" + h.dir}, env)...)
}

// The addresses of a cable's ends, by its number and theirs.
const ipv4, ipv6 = "10.0.%d.%d/24", "fd00:%d::%d/64 nodad"

// cable gives both hosts an interface eth<number>. Its rate is in Mbit/s, or 0 for any.
func cable(a, b *host, number, rate int, families ...string) {
	a.sh("ip link add eth%d type veth peer eth%[1]d netns %s", number, b.pid)
	for i, h := range []*host{a, b} {
		script := fmt.Sprintf("ip link set eth%d up", number)
		for _, family := range families {
			script += fmt.Sprintf("; ip address add "+family+" dev eth%[1]d", number, i+1)
		}
		if rate > 0 {
			script += fmt.Sprintf("; tc qdisc add dev eth%d root tbf rate %dmbit burst %dkb latency 20ms", number, rate, max(rate, 70))
		}
		h.sh("%s", script)
	}
}

func (h *host) filter(rule string) { h.sh("nft add rule inet wall in '%s'", rule) }

func (h *host) unfilter() { h.sh("nft flush table inet wall") }

// received returns the bytes that have come in on a cable.
func (h *host) received(number int) int {
	bytes, err := strconv.Atoi(regexp.MustCompile(fmt.Sprintf(`eth%d: *(\d+)`, number)).FindStringSubmatch(h.table("dev"))[1])
	require.NoError(h.j, err)
	return bytes
}

// connections counts those that are established over a cable's IPv4 addresses.
func (h *host) connections(number int) int {
	return len(regexp.MustCompile(fmt.Sprintf(`0.%02X000A:\w{4} 01 `, number)).FindAllString(h.table("tcp"), -1))
}

func (h *host) table(name string) string {
	table, err := os.ReadFile("/proc/" + h.pid + "/net/" + name)
	require.NoError(h.j, err)
	return string(table)
}
