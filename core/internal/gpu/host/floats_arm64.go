package host

const standardMode = 0 // of FPCR
