package launch

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"al.essio.dev/pkg/shellescape"
)

func (p *Plan) fail(format string, args ...any) { p.err = cmp.Or(p.err, fmt.Errorf(format, args...)) }

func (p *Plan) warn(format string, args ...any) {
	p.Warnings = append(p.Warnings, fmt.Sprintf(format, args...))
}

// file must exist, because the loader only warns of a preload that does not.
func (p *Plan) file(name string) string {
	path := filepath.Join(p.Tree, name)
	if _, err := os.Stat(path); err != nil {
		p.fail("this hetlink is not whole, or was built without that route: %w", err)
	}
	return path
}

func (p *Plan) get(name string) string {
	if i := slices.IndexFunc(p.Variables, func(v Variable) bool { return v.Name == name }); i >= 0 {
		return p.Variables[i].Value
	}
	return p.Getenv(name)
}

func (p *Plan) set(name, value string) {
	p.Variables = append(slices.DeleteFunc(p.Variables, func(v Variable) bool { return v.Name == name }), Variable{name, value})
}

func split(list, separators string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return strings.ContainsRune(separators, r) })
}

// prepend puts an entry first in a list, once. The first separator joins them.
func (p *Plan) prepend(name, entry, separators string) {
	others := split(p.get(name), separators)
	if separators == ":" && p.get(name) != "" { // in a search path, an empty entry is the working directory
		others = strings.Split(p.get(name), ":")
	}
	p.set(name, strings.Join(slices.Insert(slices.DeleteFunc(others, func(other string) bool { return other == entry }), 0, entry), separators[:1]))
}

// preloads goes before the user's libraries, which may include NCCL. A sanitizer's runtime insists on being first.
func (p *Plan) preloads(library string) {
	if strings.Contains(library, " ") { // which LD_PRELOAD takes for a separator
		p.prepend("LD_LIBRARY_PATH", filepath.Dir(library), ":")
		library = filepath.Base(library)
	}
	before := split(p.get("LD_PRELOAD"), ": ")
	if p.prepend("LD_PRELOAD", library, ": "); len(before) > 0 && strings.Contains(filepath.Base(before[0]), "asan") {
		p.prepend("LD_PRELOAD", before[0], ": ")
	}
}

// insist sets a variable that holds one value, and under any other would leave hetlink out.
func (p *Plan) insist(name, value string) {
	if had := p.get(name); had != "" && had != value {
		p.warn("%s=%s would leave hetlink out, and becomes %s", name, had, value)
	}
	p.set(name, value)
}

// choose puts hetlink in a list of transports. One that excludes some, or allows all, cannot also demand one.
func (p *Plan) choose(name string) {
	if had := p.get(name); strings.HasPrefix(had, "^") || slices.Contains(split(had, ", "), "all") {
		p.insist(name, "hetlink")
		return
	}
	p.prepend(name, "hetlink", ", ")
	if others, found := strings.CutPrefix(p.get(name), "hetlink,"); found {
		p.warn("%s also names %s, which may be used in hetlink's place; unset it to rule that out", name, others)
	}
}

// Formats are the names that Format takes.
const Formats = "sh, slurm, mpirun, kubernetes"

// Format writes the variables down for a shell or a launcher.
func Format(format string, variables []Variable) (string, error) {
	var lines []string
	separator := "\n"
	for _, v := range variables {
		switch strings.ToLower(format) {
		case "sh", "slurm": // srun passes the environment on, and its --export cannot hold a comma
			lines = append(lines, "export "+v.Name+"="+shellescape.Quote(v.Value))
		case "mpirun":
			lines, separator = append(lines, "-x "+shellescape.Quote(v.Name+"="+v.Value)), " "
		case "kubernetes":
			quoted, _ := json.Marshal(strings.ReplaceAll(v.Value, "$", "$$")) // or it would expand $(NAME)
			lines = append(lines, fmt.Sprintf("- name: %s\n  value: %s", v.Name, quoted))
		default:
			return "", fmt.Errorf("there is no format %q: choose from %s", format, Formats)
		}
	}
	return strings.Join(lines, separator) + "\n", nil
}
