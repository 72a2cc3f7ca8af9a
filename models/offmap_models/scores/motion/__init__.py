"""Score sources for how a rendered picture moves over many steps."""
