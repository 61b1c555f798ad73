package work

// Routing is one launch of the experts' kernel, and struct routing there. It does one of its four parts.
// Counts and places are uint32, and experts int64. An address of 0 leaves out what it stands for.
type Routing struct {
	Does, _ uint32
	Sort    Sort
	Measure Measure
	Scatter Scatter
	Sum     Sum
}

// What a Routing does.
const (
	Sorts = iota + 1
	Measures
	Scatters
	Sums
)

// Blocks returns how many can work on it.
func (r *Routing) Blocks() uint32 {
	const enough = 1024 // to fill any GPU
	return min(max(r.Sort.Columns, r.Scatter.Rows, r.Sum.Rows, 1), enough)
}

// View is one field of each row.
type View struct{ At, Stride uint64 }

// Nowhere is the place of what has none. Any place beyond the last row counts as this.
const Nowhere = ^uint32(0)

// MaxChoices bounds the experts that one token chooses.
const MaxChoices = 63

// What takes a place in a column.
const (
	EachToken  = iota // Places has one for each row and column
	EachExpert        // a row takes one for each expert that it chooses, and Places has one for each row and choice
	EachChoice        // it takes two if it chooses one twice. This only counts
)

// Sort gives rows places in columns, in their order. A column is a rank or a host if there is a Mask, which has a
// byte for each of the Ranks. Otherwise it is Width experts, and the first column starts at First.
type Sort struct {
	Experts, Mask View
	ColumnOf      uint64 // for each rank, unless that is a column itself
	Arrived       uint64 // the spans of an exchange that had room for Each rows of a Record from each rank
	Earlier       uint64 // counts by which each column starts behind the one before. Otherwise each has a Region of places

	Counts, Tally uint64 // for each column. The tally is added to
	Places        uint64
	Flags         uint64 // a mask of the columns, with 0xff for a token that chooses an expert out of range
	Ranges        uint64 // for each column and Each rows: their count, and how many came before
	Verdict       uint64 // a Complaint or 0, and then the Stamp
	Stamp         uint64

	Rows, Choices, Ranks, Columns, First, Width uint32
	All                                         uint32 // experts. Unless it is 0, the Experts and the Mask are checked
	Unit, Region, Each, Record, _               uint32
}

// Side is the sends or the receives of a Measure. Each peer's rows follow those of the one before, unless each has a Region.
type Side struct {
	Counts             uint64 // of rows, a Step apart. Without them, any number that fits the Region will do
	Start              uint64
	Step, Region, Rows uint32 // to receive more Rows in all is a Complaint
	_                  uint32
}

// Measure makes the Spans of an exchange, which has a Complaint in each if there is one in the Verdict.
type Measure struct {
	Out, In        Side
	Spans, Verdict uint64
	Filled         uint64 // gets the rows that will come
	Ranks, Record  uint32
}

// Tokens is the fields of so many rows.
type Tokens struct {
	Values, Scales, Experts, Weights, Mask View
	Origin                                 View // the row that a record was made of. Its top bit says FNUZ
	// A row's scales are a ScaleStep apart. Where they are written, each BlockRows rows start a ScaleBlock further on.
	ScaleStep, ScaleBlock uint64
	Rows, BlockRows       uint32
}

// The flags of a Scatter.
const (
	Quantizes      = 1 << iota // bfloat16 to FP8, with a scale for each Scaled values
	Rounds                     // those scales up to powers of two
	Converts                   // FP8 that has come, to this rank's family
	FNUZ                       // which is that one
	HasExponents               // each word of the scales is four exponents, and not a float32
	GivesExponents             // only a scale's exponent is written, four to a word
	Unpacks                    // experts count from First, and beyond Width of them they are -1 and have no weight
)

// Scaled is how many values share a scale that the kernel makes.
const Scaled = 128

// Scatter copies each of its Rows to Fanout Places. Without Sources or Places, a row's number stands for those.
type Scatter struct {
	From, To        Tokens
	Sources, Places uint64
	Filled          uint64 // the rows that count. Those beyond are unpacked as ones that choose no expert

	Rows, Fanout                  uint32
	Vectors, Scales, Choices      uint32 // in a row that is written. A vector is 16 bytes of its values
	Ranks, First, Width, Flags, _ uint32
}

// Sum adds up each of its Rows of bfloat16 from Fanout Places among so many Sources, times the Factors, and the biases. Weights are added up too.
type Sum struct {
	Values, Weights, ToValues, ToWeights       View
	Places, Factors, Bias, OtherBias           uint64
	Rows, Sources, Fanout, Vectors, Choices, _ uint32
}

// Complaint is what the experts' kernel has found wrong. Its top bit is set.
type Complaint uint64

// Its kinds.
const (
	BadExpert = iota
	BadLayout
	TooMany
)

// Parts returns a complaint's, where the value is an expert or a number of rows.
func (c Complaint) Parts() (kind int, token uint32, value int32) {
	return int(c >> 60 & 7), uint32(c>>32) & (1<<28 - 1), int32(c)
}
