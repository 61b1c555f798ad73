package config

import (
	"cmp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

const prefix = "HETLINK_"

// Unknown maps each variable that looks like a setting, and is none, to the nearest that is.
func Unknown() map[string]string {
	var known []string
	for _, s := range settings {
		if strings.HasPrefix(s.name, prefix) {
			known = append(known, s.name)
		}
	}
	nearest := map[string]string{}
	for _, name := range variables() {
		upper := strings.ToUpper(name)
		if strings.HasPrefix(upper, prefix) && !strings.HasPrefix(name, prefix+"TEST_") && !slices.Contains(known, name) {
			nearest[name] = slices.MinFunc(known, func(a, b string) int {
				return cmp.Compare(levenshtein.ComputeDistance(upper, a), levenshtein.ComputeDistance(upper, b))
			})
		}
	}
	return nearest
}
