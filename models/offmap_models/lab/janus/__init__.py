"""JANUS: a tabular agent that learns, plans and is evaluated in four regimes of a slippery grid."""
