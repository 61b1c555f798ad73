package host

const standardMode = 0x1f80 // of MXCSR: every exception is masked
