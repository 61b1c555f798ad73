package verify

import (
	"net/netip"
	"os"
	"regexp"
	"strings"
)

var (
	hostOfRank = regexp.MustCompile(`(rank \d+ \(\w+), on [^)]*\)`)
	// token is wider than an address, so that a version such as 5.15.153.1-generic is not taken for one.
	token = regexp.MustCompile(`[\w.:%-]+`)
)

// redact takes out what a public bug report should not say: the names of hosts, their addresses, and the user's home.
func redact(text string) string {
	if home, _ := os.UserHomeDir(); len(home) > 1 {
		text = strings.ReplaceAll(text, strings.TrimSuffix(home, "/")+"/", "~/")
	}
	return token.ReplaceAllStringFunc(hostOfRank.ReplaceAllString(text, "$1)"), func(word string) string {
		bare := strings.TrimRight(word, ".:-")
		address, err := netip.ParseAddr(bare)
		if withPort, notThat := netip.ParseAddrPort(bare); notThat == nil {
			address, err = withPort.Addr(), nil
		}
		if err != nil || address.IsLoopback() {
			return word
		}
		return "ADDRESS" + word[len(bare):]
	})
}
