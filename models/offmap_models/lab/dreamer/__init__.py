"""A Dreamer agent, and the benchmark that monitors it."""
