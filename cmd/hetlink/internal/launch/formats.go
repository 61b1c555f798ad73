package launch

import (
	"encoding/json"
	"fmt"
	"strings"

	"al.essio.dev/pkg/shellescape"
)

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
